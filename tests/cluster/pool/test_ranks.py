"""Trials of two ranks. Ranks are slow to start, so the tests read one search."""

import sys

import pytest

from tests.support import NOISY, Project, hash_under, runs_of
from tests.views.trackers.test_comet import experiments_in, payloads

pytestmark = pytest.mark.slow

TASK = """
import sys
from pathlib import Path

import torch
from downloading import download, share_a_file
from keeps import OwnMemory
from noisy import Noisy
from notes import note


class Ranked(OwnMemory):
    def setup(self, config, trial):
        print(f"setting up trial {trial.number}")
        note("hashes", hash=hash("word"))
        super().setup(config, trial)
        if config["is_fused"]:
            self.optimizer.param_groups[0]["fused"] = True
        data = trial.cached("data", download)
        share_a_file(trial.number)
        note("files", trial=trial.number, data=data.read_text(), shared=Path("scale").read_text())
        if config["closes_stdout"]:
            sys.stdout.close()

    def loss(self, batch):
        # Without dropout and a memory, nothing depends on how a batch is divided.
        terms = OwnMemory.loss(self, batch) if self.config["dropout"] else Noisy.loss(self, batch)
        is_last_rank = self.trial.rank == self.trial.world_size - 1
        if self.config["is_fused"] and self.training and self.trial.steps == 4 and is_last_rank:
            terms["loss"] = terms["loss"] + torch.inf  # whose gradient is finite, so the others see no sign of it
        return terms
"""
SEARCH = NOISY | {
    "task": "ranked.py:Ranked",
    "base": NOISY["base"] | {"closes_stdout": False, "is_fused": False},
    "search": {"method": "queue", "verify": False, "concurrency": 1},
    # 41 examples in batches of 8 leave one rank nothing of the last, and 13 do not divide by 2.
    "loop": {"length": "4 epochs", "checkpoint_every": "2 steps", "accumulate": 2, "clip_norm": 0.5, "seed": 1},
}
RUNS = runs_of(
    {"dropout": 0}, {"closes_stdout": True}, {"die_at": 7}, {"raise_at": 3}, {"dropout": 0, "is_fused": True}
)
DIVISIBLE, CLOSES_STDOUT, KILLED, RAISES, FUSED = range(5)


@pytest.fixture(scope="module")
def searched(tmp_path_factory, shared_cluster):
    project = Project(tmp_path_factory.mktemp("ranks") / "project")
    (project.folder / "ranked.py").write_text(TASK)
    project.write(SEARCH, runs=RUNS, resources={"workers": 2}, tracking={"comet": {"offline": True}})
    program = f"import ray, tuner; ray.init({shared_cluster.address!r}); tuner.run('search.yaml')"
    try:
        project.call(sys.executable, "-c", program, env={"PYTHONHASHSEED": "5"})
    finally:
        project.end_processes()
    return project


@pytest.fixture
def trials(searched):
    return searched.status()["trials"]


def test_two_ranks_match_one_process(trials, project):
    (project.folder / "ranked.py").write_text(TASK)
    alone = project.write(SEARCH, runs=[RUNS[DIVISIBLE], RUNS[FUSED]]).inline().status()["trials"]
    for number, expected in zip((DIVISIBLE, FUSED), alone, strict=True):
        assert trials[number]["scores"] == pytest.approx(expected["scores"], abs=1e-5)
        assert trials[number]["final"] == pytest.approx(expected["final"], abs=1e-5)


def test_after_a_rank_is_killed_each_resumes_with_its_own_random_state_and_memory(searched, trials):
    assert trials[KILLED]["scores"] == trials[CLOSES_STDOUT]["scores"]
    assert trials[KILLED]["final"] == trials[CLOSES_STDOUT]["final"]
    assert len({step["pid"] for step in searched.notes("steps") if (step["trial"], step["rank"]) == (KILLED, 1)}) == 2


def test_a_cached_value_keeps_its_files_and_ranks_share_a_folder(searched):
    seen = searched.notes("files")
    assert {note["data"] for note in seen} == {"10"}
    assert sorted(note["pid"] for note in searched.notes("downloads")) == sorted({note["pid"] for note in seen})
    assert [note["shared"] for note in seen if note["trial"] == RAISES] == [str(RAISES)] * 2
    assert not (searched.folder / "data").exists()


def test_each_trial_is_one_comet_experiment_with_each_score_once(searched, trials):
    sent = [
        [point["metricValue"] for point in payloads(messages, "metric") if point["metricName"] == "loss"]
        for messages in experiments_in(searched.run)
    ]
    assert sorted(sent) == sorted(trial["scores"] for trial in trials)


def test_ranks_fail_together(trials):
    assert trials[RAISES]["reason"] == "ValueError: only this rank"


def test_a_closed_stream_on_every_rank_costs_no_trial(searched, trials):
    assert [trials[number]["state"] for number in (CLOSES_STDOUT, KILLED)] == ["completed"] * 2
    # Once before the kill and once after it.
    assert (searched.run / "trials/0002/output.log").read_text().count("setting up trial 2") >= 2


def test_ranks_hash_with_seed_zero_on_a_ray_that_the_caller_joined(searched):
    assert len({note["pid"] for note in searched.notes("hashes")}) >= 2
    assert {note["hash"] for note in searched.notes("hashes")} == {hash_under("0")}
