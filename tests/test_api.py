"""`tuner.run` with a dict, and what can be done with the run of a function."""

import functools
import json
import os
import threading

import numpy as np
import pytest
import yaml

import tuner
from tests.runners.function.test_functions import FUNCTION, one_trial
from tests.support import ROOT, outcomes
from tuner.api import export_best

SEARCH = {
    "space": {"allocate|x": np.array([1, 2, 3])},
    "objective": {"metric": "error", "mode": "min"},
    "search": {"method": "grid"},
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def distance(config, target=2):
    return abs(config["x"] - target)


@pytest.mark.parametrize(
    ("task", "name"),
    [(distance, "distance"), (functools.partial(distance, target=2.1), "distance"), (lambda c: distance(c), "lambda")],
)
def test_a_dict_takes_a_function_itself(tmp_path, task, name):
    (tmp_path / "notes.txt").write_text("not code")
    search = SEARCH | {"task": task}
    run = tuner.run(search, address="inline")
    assert run.best()["config"] == {"x": 2}
    assert run.short_location == f"runs/{name}"
    assert search.keys() == {"task", *SEARCH}
    [archive] = (tmp_path / "runs" / name / "code").iterdir()  # the pickle has gone
    assert b"notes.txt" not in archive.read_bytes()
    assert outcomes(tuner.run(search, address="inline").status()) == outcomes(run.status())


def test_a_dict_may_name_a_file_relative_to_the_working_directory(tmp_path):
    (tmp_path / "fit.py").write_text("def fit(config):\n    return config['x']\n")
    assert tuner.run(SEARCH | {"task": "fit.py:fit"}, "objective.mode=max", address="inline").best()["score"] == 3


def test_an_edited_function_is_warned_of(capsys):
    tuner.run(SEARCH | {"task": distance, "name": "same"}, address="inline")
    edited = functools.wraps(distance)(lambda config: 0)
    del edited.__wrapped__
    tuner.run(SEARCH | {"task": edited, "name": "same"}, address="inline")
    assert "these results are from the old code" in capsys.readouterr().err


def holding(lock):
    return lambda config: lock


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": holding(threading.Lock())}, "<dict>: task: lambda cannot be sent to the workers"),
        ({"task": lambda: 0}, "cannot be called with a config"),
        ({"task": distance, "base": {"x": 1, "model": object()}}, "<dict>: base.model: .* is not plain data"),
        ({"task": distance, "serch": {}}, "<dict>: serch: unknown key. Did you mean 'search'?"),
    ],
)
def test_a_bad_dict_is_refused_before_anything_starts(tmp_path, changes, message):
    with pytest.raises(tuner.InputError, match=message):
        tuner.run(SEARCH | changes, address="inline")
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("as_file", [False, True])
def test_the_export_and_load_best_give_the_best_reports_checkpoint(project, tmp_path, as_file):
    run = one_trial(project, "saving", {"scores": {"value": [1, 5, 2]}, "epochs": 3, "as_file": as_file}).inline()
    export_best(run, tmp_path / "best")
    state = "state.json" if as_file else "inner/state.json"
    for folder in (tmp_path / "best", tuner.load_best(run), *tuner.load_ensemble(run)):
        assert json.loads((folder / state).read_text())["epoch"] == 2
    assert yaml.safe_load((tmp_path / "best" / "config.yaml").read_text())["epochs"] == 3


@pytest.mark.slow
def test_the_commands_work_on_a_function_without_checkpoints(project):
    one_trial(project, "plain", {"epochs": 2})
    output = project.call("tune-run", "search.yaml", "--address", "inline").stdout
    assert "2 reports" in output
    assert "--export" not in output
    assert "None" not in project.call("tuner", "best", project.run).stdout
    assert "left no checkpoint" in project.call("tuner", "best", project.run, "--export", "best", code=1).stderr
    assert "Completed: score 0.19" in project.call("tuner", "train", "search.yaml").stdout
    assert "Completed: score 0.19" in project.call("tuner", "train", project.run).stdout


def test_functions_on_ray_pause_and_survive_a_dead_worker_without_torch(project, cluster):
    project.write(FUNCTION, space={"allocate|dies_at": 2}, search={"trials": 8, "concurrency": 2})
    (project.folder / "torch.py").write_text("raise ImportError('torch is not installed')")
    project.tune(cluster, env={"PYTHONPATH": os.pathsep.join([str(project.folder), str(ROOT)])})
    best = project.json("best", project.run)
    assert best["scores"] == pytest.approx([best["params"]["x"] * (1 - 0.9**epoch) for epoch in range(1, 13)])
    assert (project.folder / ".died").exists()
    trials = tuner.open_run(project.run).state.trials.values()
    assert not any(evaluation.metrics["torch"] for trial in trials for evaluation in trial.repeats[0].evaluations)
    assert sum(len(trial.attempts) for trial in trials) > len(trials) + 1
    assert sum(file.is_file() for file in project.run.glob("trials/*/checkpoint-*")) <= 3


@pytest.mark.slow
def test_train_runs_a_command_once(project):
    (project.folder / "echo.py").write_text("import sys\nprint('score:', sys.argv[1].partition('=')[2])\n")
    project.write(
        {"command": "python echo.py ${args}", **SEARCH, "space": {"allocate|x": [7]}}, objective={"metric": "score"}
    )
    assert "Completed: score 7" in project.call("tuner", "train", "search.yaml").stdout
