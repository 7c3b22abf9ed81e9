"""Sharing cards on real Ray, with fake GPUs, a stand-in for NVML, and trials that contend for both."""

import os
import signal

import pytest

from tests.fake_nvml import GB, FakeCards
from tests.support import ray_cluster, wait_for
from tuner.core.states import TrialState
from tuner.views.results import open_run

TRIALS = 200


def state_of(project):
    return open_run(project.run).state


@pytest.mark.slow
def test_two_nodes_fill_and_no_result_changes_through_kills_and_a_lack_of_memory(project, tmp_path, monkeypatch):
    gates = tmp_path / "gates"
    gates.mkdir()
    FakeCards(tmp_path / "cards", count=2, total=16 * GB, neighbour=2 * GB).install(monkeypatch)
    base = {"x": 0.5, "gates": str(gates), "size": GB, "greedy_size": 13.5 * GB, "busy": 0.6, "reports": 15}
    search = {
        "task": "contending.py:train",
        "base": base,
        "space": {"allocate|x": {"uniform": [0, 1]}},
        "objective": {"metric": "score", "mode": "max"},
        "search": {"method": "random", "trials": TRIALS, "halving": False},
        "plateau": False,
        "resources": {"gpu": "shared"},
    }
    project.write(search)

    def workers_on(card):
        return list(dict.fromkeys(note["pid"] for note in project.notes("started") if note["card"] == card))

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with ray_cluster(num_cpus=2, num_gpus=1) as cluster:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
        cluster.add_node(num_cpus=2, num_gpus=1, object_store_memory=10**8)
        driver = project.start_on(cluster)
        wait_for(lambda: len(workers_on(0)) == len(workers_on(1)) == 2)
        # The meter learns of a trial from its reports, so an overlap that the kills cut short could go unseen.
        wait_for(lambda: any(record.total.trials == 2 for record in state_of(project).cards.values()))

        os.kill(workers_on(0)[0], signal.SIGKILL)  # the holder of one card
        os.kill(workers_on(1)[1], signal.SIGKILL)  # and the guest on the other
        wait_for(lambda: len(workers_on(0)) == len(workers_on(1)) == 3)

        (gates / "greedy").touch()
        greedy = wait_for(lambda: project.notes("greedy"))[0]["x"]
        wait_for(lambda: any(t.score == greedy and t.state.is_finished for t in state_of(project).all_trials()))

        driver.kill()
        driver.wait()
        (gates / "hurry").touch()
        project.tune(cluster)

    state = state_of(project)
    trials = state.all_trials()
    assert len(trials) == TRIALS
    assert all(trial.state is TrialState.COMPLETED and trial.score == state.config(trial)["x"] for trial in trials)
    assert len({(note["node"], note["card"]) for note in project.notes("started")}) == 2
    assert [note["x"] for note in project.notes("started")].count(greedy) >= 2
    assert max(record.total.trials for record in state.cards.values()) == 2
    assert {change.card for change in state.packings if change.trials == 2} == set(state.cards)
    assert any(trial.spent("seconds") < trial.current.at.seconds for trial in trials)
