"""Whole searches with real training and a real run folder."""

import math
import shutil
import statistics

import pytest
import safetensors.torch

import tuner
from tests.support import NOISY, runs_of
from tuner.api import export_best
from tuner.cli.check import samples
from tuner.spec.search_file import load_search


@pytest.mark.parametrize(("mode", "sign"), [("max", 1), ("min", -1)])
def test_the_best_evaluation_wins_with_its_own_weights(project, mode, sign):
    runs = runs_of({"scores": [sign * 0.1, sign * 0.9, sign * 0.3]}, {"scores": [sign * 0.5] * 3})
    best = project.write(runs=runs, objective={"mode": mode}).inline().best()
    assert (best["number"], best["score"], best["final"]) == (0, sign * 0.9, {"score": 1000, "weight": 4})
    assert tuner.load_best(project.run).model.weight.item() == 4


def test_use_last(project):
    runs = runs_of({"scores": [0.1, 0.9, 0.3]}, {"scores": [0.6, 0.5, 0.4]})
    best = project.write(runs=runs, objective={"use": "last"}).inline().best()
    assert (best["number"], best["score"], tuner.load_best(project.run).model.weight.item()) == (1, 0.4, 6)


def test_a_bad_trial_ends_alone_and_never_wins(project):
    runs = runs_of(
        {"scores": [9, math.nan, 9]},
        {"x": 9, "fault": "raise"},
        {"fault": "silent"},
        {"x": 9, "fault": "nan"},
        {"fault": "memory"},
        {},
    )
    run = project.write(runs=runs, search={"retries": 0}).inline()
    trials = run.status()["trials"]
    assert [trial["state"] for trial in trials] == ["diverged", "failed", "failed", "diverged", "failed", "completed"]
    assert (trials[0]["scores"], trials[0]["score"], run.best()["number"]) == ([9, None], None, 5)
    assert 'raise ValueError(f"no good' in trials[1]["traceback"]
    assert "Did you mean 'scor'?" in trials[2]["reason"]
    assert trials[4]["reason"].startswith("out of memory")
    assert [file.parent.name for file in project.saved_files()] == ["0001", "0004", "0005"]  # failed near the top


def test_a_queue_retries_divergence_with_new_seeds_and_can_stop(project):
    status = (
        project.write(runs=runs_of({}, {"fault": "nan"}, {"x": 1}), search={"on_diverged": "stop"}).inline().status()
    )
    assert len({setup["seed"] for setup in project.notes("setups") if setup["trial"] == 1}) == 3
    assert (status["state"], len(status["trials"]), len(status["trials"][1]["restarts"])) == ("failed", 2, 2)


def test_a_plateau_really_ends_the_trial(project):
    rule = {"beta": 0, "ewma_delta": 0.01, "step_delta": 0.01, "after": "6 steps", "patience": 1}
    run = project.write(
        runs=runs_of({"scores": [1, 1, 2, 2, 3, 4]}), plateau=rule, loop={"length": "6 epochs"}
    ).inline()
    assert (run.best()["state"], run.best()["scores"], run.state.spent["steps"]) == ("plateaued", [1, 1, 2, 2], 8)


@pytest.mark.parametrize(
    ("final", "expected"), [("all", [True] * 3), ("best", [False, True, False]), ("none", [False] * 3)]
)
def test_which_trials_get_a_final_evaluation(project, final, expected):
    search = {"method": "auto", "trials": 3}
    run = project.write(runs=runs_of({"x": 2}, {"x": 3}, {"x": -9}), loop={"final": final}, search=search).inline()
    assert [trial["final"] is not None for trial in run.status()["trials"]] == expected
    assert [trial["state"] for trial in run.status()["trials"]] == ["completed", "completed", "pruned"]


def test_relative_paths_and_git_ignored_data_are_found(project):
    (project.folder / "data").mkdir()
    (project.folder / "data" / "train.csv").write_text("0.75")
    (project.folder / ".gitignore").write_text("data/\n")
    (project.folder / "reads.py").write_text(
        "from pathlib import Path\nfrom scripted import Scripted\n"
        "class Reads(Scripted):\n"
        "    def evaluate(self, trial):\n"
        "        beside = Path(__file__).parent / 'data' / 'train.csv'\n"
        "        return {'score': float(open('data/train.csv').read()) + float(beside.read_text())}\n"
    )
    assert project.write(task="reads.py:Reads", runs=[{}]).inline().best()["score"] == 1.5


@pytest.mark.slow
def test_a_moved_run_opens_without_its_project_or_ray(project, tmp_path):
    score = project.write(NOISY).inline().best()["score"]
    moved = shutil.move(project.run, tmp_path / "moved [1]")
    shutil.rmtree(project.folder)
    project.folder.mkdir()
    script = f"import sys, tuner; t = tuner.load_best({str(moved)!r})"
    script += "; print(t.evaluate(t.trial)['loss'], 'ray' in sys.modules)"
    assert project.call("python", "-c", script).stdout.split() == [str(score), "False"]
    assert project.json("best", moved)["checkpoint"].startswith(str(moved))


def test_an_export_and_a_run_both_serve_as_a_base(project):
    run = project.write(NOISY, base={"shape": (1, 2), "text": "1e-4", "ids": {3: "no"}}).inline()
    _, weights = export_best(run, project.folder / "best")
    task = tuner.load_best(run)
    assert safetensors.torch.load_file(weights)["model.0.weight"].equal(task.model[0].weight)
    for base in ("best/config.yaml", "runs/project"):
        project.write(NOISY | {"base": base, "space": {}})
        assert samples(load_search(project.file), 1)[0].config == task.config


def test_folds_cut_half_way_go_on_with_the_rest(project):
    project.write(runs=[{}], repeats={"folds": 3})
    assert project.crash_inline(lambda event: event["event"] == "evaluation" and event["repeat"] == 1)
    best = project.inline().best()
    assert [setup["fold"] for setup in project.notes("setups")] == [0, 1, 1, 2]
    assert len({repeat["seed"] for repeat in best["repeats"]}) == 3
    assert [repeat["scores"] for repeat in best["repeats"]] == [
        pytest.approx([0.51 + fold, 0.52 + fold, 0.53 + fold]) for fold in (0, 0.1, 0.2)
    ]
    assert (best["score"], best["spread"]) == pytest.approx((0.63, statistics.stdev([0.53, 0.63, 0.73])))
    assert (tuner.load_best(project.run).trial.fold, tuner.load_best(project.run, repeat=0).trial.fold) == (2, 0)
    assert len(tuner.load_ensemble(project.run)) == 3


@pytest.mark.parametrize("method", ["random", "auto"])
@pytest.mark.slow
def test_retention_holds_over_many_times_the_trials_that_fit(project, method):
    limit, peak = 3_000_000, []
    search = {"method": method, "trials": 60}
    project.write(
        space={"allocate|x": {"uniform": [0, 1]}},
        base={"ballast": 50_000},
        search=search,
        keep={"best": 2, "disk": "3 MB"},
        loop={"checkpoint_every": "2 epochs"},
    )
    run = project.inline(spy=lambda _: peak.append(sum(file.stat().st_size for file in project.saved_files())))
    assert limit / 5 < max(peak) <= limit
    assert {int(file.parent.name) for file in project.saved_files()} == {
        trial.number for trial in run.state.ranked()[:2]
    }
    assert len(project.saved_files()) == 2


def test_the_winner_outlives_any_disk_limit_and_a_leader_that_diverges(project):
    runs = runs_of({"x": 0.1}, {"x": 0.7}, {"scores": [5, 6, math.inf]}, {"x": 0.3})
    project.write(runs=runs, keep={"disk": "1 B"}).inline()
    assert [file.parent.name for file in project.saved_files()] == ["0001"]


def test_the_last_checkpoints_are_kept_if_asked(project):
    project.write(runs=[{}], keep={"checkpoints": 2}, loop={"checkpoint_every": "1 step"}).inline()
    assert [file.parent.name.rpartition("-")[2] for file in project.saved_files() if file.name == "state.pt"] == [
        "4",
        "5",
    ]


@pytest.mark.slow
def test_auto_pauses_for_real_and_resumes_exactly(project):
    changes = {"search": {"trials": 9, "verify": False}, "loop": {"length": "9 epochs", "seed": 5}}
    paused = project.write(NOISY | changes).inline()
    resumed = [
        trial
        for trial in paused.state.trials.values()
        if sum(attempt.kind == "train" for attempt in trial.attempts) > 1
    ]
    assert resumed
    steps = [step["step"] for step in project.notes("steps") if step["trial"] == resumed[0].number]
    assert steps == list(range(len(steps)))
    project.write(
        NOISY | changes, name="straight", search={"method": "queue"}, runs=runs_of(resumed[0].params)
    ).inline()
    assert (
        tuner.open_run(project.run.parent / "straight").best()["scores"][: len(resumed[0].scores)] == resumed[0].scores
    )


@pytest.mark.slow
def test_auto_does_not_pause_where_setup_costs_more_than_it_saves(project):
    (project.folder / "slow.py").write_text(
        "import time\nfrom scripted import Scripted\n"
        "class Slow(Scripted):\n    def setup(self, *arguments):\n"
        "        time.sleep(0.3)\n        super().setup(*arguments)\n"
    )
    run = project.write(
        task="slow.py:Slow", space={"allocate|x": {"uniform": [0, 1]}}, search={"method": "auto", "trials": 5}
    ).inline()
    assert len(project.notes("setups")) == 5
    assert run.state.counts["pruned"] > 0
