"""Runs that earlier releases wrote. The releases are 020ac2e for format 1, and ec99058 for format 2."""

import json
import runpy
import shutil
import warnings

import pytest

import tuner
from tests.support import ROOT
from tuner.record.run import FORMAT, Run

FIXTURES = ROOT / "tests" / "fixtures"


def copy_fixture(project, name):
    """Copies a released run into the project, checks its trials, and returns its status."""
    fixture = FIXTURES / name
    shutil.copytree(fixture, project.folder, dirs_exist_ok=True)
    expected, status = json.loads((fixture / "status.json").read_text()), project.status()
    assert status["damage"] == []
    assert [
        {key: trial[key] for key in known} for trial, known in zip(status["trials"], expected["trials"], strict=True)
    ] == expected["trials"]
    return status


def open_fixture(project, name):
    """Copies a released run of a task, checks that its winner loads and scores the same, and returns its status."""
    status = copy_fixture(project, name)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        task = tuner.load_best(project.run)
    assert task.evaluate(task.trial)["loss"] == pytest.approx(tuner.open_run(project.run).best()["score"], rel=1e-5)
    project.call("tuner", "report", project.run)
    return status


@pytest.mark.slow
def test_a_released_run_with_shared_tensors_retrainings_and_trade_offs_opens_and_goes_on(project):
    assert len(open_fixture(project, "format-2-follow-ups")["retrainings"]) == 2
    run = tuner.open_run(project.run)
    assert run.best()["confirmed"]["mean"] == pytest.approx(0.053619, abs=1e-6)
    assert [trial["number"] for trial in run.front()] == [0, 3]
    assert len(project.inline(("search.trials", 5)).status()["trials"]) == 6


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.slow
def test_a_run_of_each_released_format_opens_and_goes_on(project, version):
    status = open_fixture(project, f"format-{version}")
    assert "paused" in [trial["state"] for trial in status["trials"]]
    assert Run(project.run).format == version
    after = project.inline(("search.budget", "20 epochs")).status()
    assert Run(project.run).format == FORMAT
    assert [trial["state"] for trial in after["trials"]] == ["completed"] * 5
    steps = [json.loads(line) for file in project.folder.rglob(".steps") for line in file.read_text().splitlines()]
    assert min(step["step"] for step in steps if step["trial"] == 2) > 0


@pytest.mark.slow
def test_a_released_run_of_a_command_exports_its_model_and_goes_on(project):
    copy_fixture(project, "format-2-command")
    assert float((tuner.load_best(project.run) / "model.txt").read_text()) == pytest.approx(0.1 + 1 / 3)
    run = project.inline(("search.trials", 3), ("keep.disk", "1 B"))
    assert [trial["state"] for trial in run.status()["trials"]] == ["completed"] * 3
    project.call("tuner", "best", project.run, "--export", "best")
    assert float((project.folder / "best" / "model.txt").read_text()) == run.best()["score"]
    assert (project.run / "trials" / "0000" / "files" / "model.txt").exists()


def test_a_released_population_keeps_its_lineage_and_goes_on(project):
    copy_fixture(project, "format-3-population")
    before = tuner.open_run(project.run).state.trials
    assert any(trial.origin.parent is not None for trial in before.values())
    run = project.inline(("search.budget", "100 epochs"))
    assert run.status()["reason"] == "the population has trained to its end"
    model = json.loads((tuner.load_best(run) / "model.json").read_text())
    assert model["loss"] == run.best()["score"]
    assert set(model["rates"]) == {stage["params"]["lr"] for stage in run.best()["schedule"]}


@pytest.mark.slow
def test_a_released_run_of_an_optuna_objective_goes_on_as_its_study_would(project):
    import optuna

    copy_fixture(project, "format-3-optuna")
    resumed = project.inline(("search.trials", 5)).study()
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=1))
    study.optimize(runpy.run_path(str(project.folder / "train.py"))["objective"], n_trials=5)
    assert [(trial.params, trial.user_attrs, trial.value) for trial in resumed.trials] == [
        (trial.params, trial.user_attrs, trial.value) for trial in study.trials
    ]


@pytest.mark.slow
def test_a_released_run_of_a_function_resumes_from_its_checkpoint(project):
    copy_fixture(project, "format-2-function")
    assert json.loads((tuner.load_best(project.run) / "model.json").read_text())["loss"] == 0.45
    run = project.inline(("search.budget", "20 epochs"))
    model = json.loads((tuner.load_best(run) / "model.json").read_text())
    assert model == {"epoch": 4, "loss": 0.35, "began_after": 2}
