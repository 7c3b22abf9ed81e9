"""No single fault costs a trial its progress, or the search its winner."""

import random

import pytest

import tuner
from tests.support import NOISY, outcomes, runs_of, tune_run_with
from tuner.core.states import Cause
from tuner.planning.faults import after_lost_worker
from tuner.record.run import Run

FLAKY = NOISY | {"task": "flaky.py:Flaky"}
ONE_TRIAL = {"search": {"trials": 1}, "loop": {"checkpoint_every": "4 steps"}}


@pytest.fixture(autouse=True)
def without_delays(monkeypatch):
    monkeypatch.setattr("tuner.planning.faults.RETRY_DELAYS", (0, 0, 0))


def plant(project, kind, count=1):
    for index in range(count):
        (project.folder / f".fault-{kind}-{index}").touch()


def undisturbed(project):
    expected = outcomes(project.inline(("name", "alone")).status())
    (project.folder / ".steps").unlink()
    return expected


def steps_of(project):
    return [step["step"] for step in project.notes("steps")]


@pytest.mark.parametrize("kind", ["stale", "reset", "from a loader", "wrapped"])
@pytest.mark.slow
def test_a_transient_error_is_retried_from_the_checkpoint(project, kind):
    expected = undisturbed(project.write(FLAKY, base={"fault_step": 22}, **ONE_TRIAL))
    plant(project, kind, 3)
    assert outcomes(project.inline().status()) == expected
    assert steps_of(project) == [*range(22), 20, 21, 20, 21, 20, 21, 22, 23]


@pytest.mark.parametrize(("kind", "count"), [("stale", 4), ("bug", 1)])
def test_a_failed_leader_keeps_its_checkpoint_and_a_retry_resumes_from_it(project, kind, count):
    expected = undisturbed(project.write(FLAKY, base={"fault_step": 22}, keep={"disk": "1 B"}, **ONE_TRIAL))
    plant(project, kind, count)
    assert project.inline().status()["trials"][0]["state"] == "failed"
    (project.folder / ".steps").unlink()
    assert outcomes(project.inline(retry_failed=True).status()) == expected
    assert steps_of(project) == [20, 21, 22, 23]


def test_a_checkpoint_that_fails_its_retry_too_is_given_up(project):
    expected = undisturbed(project.write(FLAKY, base={"fault_step": 22}, **ONE_TRIAL))
    plant(project, "bug", 2)
    project.inline()
    project.inline(retry_failed=True)
    (project.folder / ".steps").unlink()
    assert outcomes(project.inline(retry_failed=True).status()) == expected
    assert steps_of(project) == [*range(24)]


def test_failed_trials_neither_displace_finished_ones_nor_pile_up(project):
    failing = [{"x": x, "fault": "raise"} for x in (0.2, 0.9, 0.8, 0.1)]
    project.write(runs=runs_of({"x": 0.5}, *failing), keep={"best": 1}).inline()
    assert [file.parent.name for file in project.saved_files()] == ["0000", "0002"]


def test_preemptions_are_not_held_against_the_trial(project):
    trial = project.write(runs=[{}]).inline().trial(0)
    trial.faults[Cause.LOST_WORKER] = 3
    preempted = "The actor died because its node has died. Node Id: 12\n\tthe actor's node was preempted: "
    assert after_lost_worker(trial, Cause.LOST_WORKER, preempted).state == "paused"
    assert after_lost_worker(trial, Cause.LOST_WORKER, "its worker process has died").state == "failed"


@pytest.mark.parametrize("final", ["all", "best"])
def test_a_final_evaluation_sees_the_counters_of_its_weights_and_outlives_a_transient_error(project, final):
    plant(project, "final-stale")
    best = project.write(FLAKY, search={"trials": 1}, loop={"final": final}, objective={"mode": "max"}).inline().best()
    epochs = best["scores"].index(best["score"]) + 1
    assert epochs < 4
    assert best["final"] == {"loss": best["score"]}
    seen = [(final["steps"], final["epochs"], final["examples"]) for final in project.notes("finals")]
    assert seen == [(6 * epochs, epochs, 41 * epochs)] * 2


@pytest.mark.parametrize(("kind", "limit"), [("segfault", None), ("hang", "3 s")])
def test_a_crash_in_the_final_evaluation_leaves_the_score_and_the_weights(project, cluster, kind, limit):
    expected = undisturbed(project.write(FLAKY, search={"trials": 1, "trial_timeout": limit}))
    plant(project, kind, 10)
    with_one_retry = tune_run_with("tuner.planning.faults", MAX_LOST_WORKERS=1)  # each takes a new worker
    assert "its score stands" in project.call(*with_one_retry, "search.yaml", "--address", cluster.address).stderr
    assert outcomes(project.status()) == expected
    task = tuner.load_best(project.run)
    assert task.evaluate(task.trial)["loss"] == tuner.open_run(project.run).best()["score"]


@pytest.mark.slow
def test_a_budget_leaves_the_trials_that_it_cut_paused_and_a_larger_one_resumes_them(project):
    search = {"method": "auto", "budget": "30 epochs"}
    runs = runs_of(*({"x": 1 - number / 100} for number in range(40)))  # later arrivals lift earlier ones at a rung
    project.write(runs=runs, search=search, loop={"length": "9 epochs"})
    before = project.inline().status()["trials"]
    cut = [trial["number"] for trial in before if trial["state"] == "paused"]
    assert cut
    assert "pruned" not in [trial["state"] for trial in before]
    after = project.inline(("search.budget", "90 epochs")).status()["trials"]
    assert any(len(after[number]["scores"]) > len(before[number]["scores"]) for number in cut)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_the_leaders_weights_are_in_storage_after_every_event(project, seed):
    rng = random.Random(seed)
    runs = [
        {
            "scores": [rng.choice([rng.random()] * 7 + [float("nan")]) for _ in range(3)],
            "fault": rng.choice([None, None, "raise"]),
            "fault_step": rng.choice([1, 3, 5]),
        }
        for _ in range(12)
    ]
    project.write(
        runs=runs_of(*runs),
        search={"method": rng.choice(["auto", "queue"]), "trials": 12, "retries": 0},
        objective={"mode": rng.choice(["min", "max"]), "use": rng.choice(["best", "last"])},
        keep={"best": 1, "disk": rng.choice(["1 B", "1 GB"])},
        loop={"checkpoint_every": "2 steps"},
    )
    leaders = set()

    def check_the_leader(_):
        run = Run(project.run)
        if leader := run.state.winner():
            weights = run.weights(leader)
            assert (project.run / weights.path).stat().st_size == weights.size
            leaders.add(weights.path)

    project.inline(spy=check_the_leader)
    project.inline(spy=check_the_leader, retry_failed=True)
    assert len(leaders) > 1


def test_earlier_weights_stay_until_the_better_ones_are_really_in_storage(project, monkeypatch):
    from tuner.runners.task.saving import StateSaver

    write = StateSaver.save

    def lose_the_second_trials(*arguments, **options):
        file = write(*arguments, **options)
        if file.path.startswith("trials/0001/"):
            (project.run / file.path).unlink()
        return file

    monkeypatch.setattr(StateSaver, "save", lose_the_second_trials)
    project.write(runs=runs_of({"x": 0.1}, {"x": 0.9}), keep={"best": 1}, loop={"final": "none"}).inline()
    assert [file.parent.name for file in project.saved_files()] == ["0000"]
    monkeypatch.undo()
    assert project.inline().best()["number"] == 1
    assert [file.parent.name for file in project.saved_files()] == ["0001"]
