"""The callbacks and the examples, with the real libraries."""

import math
import shutil
import sys
from unittest import mock

import pytest
from safetensors.numpy import load_file

import tuner
from tests.support import ROOT

pytestmark = pytest.mark.slow


def one_training(project, library, **base):
    pytest.importorskip(library)
    objective = {"metric": "score", "mode": "max"}
    if library == "transformers":
        objective = {"metric": "eval_loss", "mode": "min"}
    search = {"task": f"frameworks.py:with_{library}", "objective": objective, "search": {"method": "grid"}}
    return project.write(search, base={"validates": True, "trainer": {}} | base)


IN_EPOCHS = {"val_check_interval": 1, "max_epochs": 2}
BY_EPOCH = {"eval_strategy": "epoch"}
BY_STEPS = {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 3}
BEST_AT_END = {"load_best_model_at_end": True, "save_total_limit": 1}


@pytest.mark.parametrize(
    ("library", "base", "stops_after", "repeated_steps"),
    [
        ("lightning", {}, [2, 4], 0),
        ("lightning", {"validates": False}, [2], 0),
        ("lightning", {"trainer": IN_EPOCHS}, [1, 3, 4, 6], 0),
        ("lightning", {"trainer": {"val_check_interval": 2, "max_steps": 10}}, [1, 2, 5], 0),
        ("lightning", {"trainer": IN_EPOCHS, "loader": {"num_workers": 1, "persistent_workers": True}}, [6], 0),
        ("lightning", {"trainer": {"max_epochs": 2}, "trainings": 2}, [1, 3], 8),
        ("lightning", {"overfits": True}, [1, 2, 3], 0),
        ("transformers", {"trainer": BY_EPOCH | {"eval_on_start": True}, "is_random": True}, [2, 4], 0),
        ("transformers", {"trainer": BY_STEPS | BEST_AT_END}, [1, 3], 0),
        ("transformers", {"trainer": BY_STEPS | BEST_AT_END, "overfits": True}, [1, 2], 0),
        ("transformers", {"trainer": BY_EPOCH | {"num_train_epochs": 2}, "trainings": 2}, [1, 3], 8),
    ],
)
def test_a_resumed_training_gives_the_scores_and_the_model_of_an_undisturbed_one(
    project, library, base, stops_after, repeated_steps
):
    one_training(project, library, **base)
    undisturbed = project.inline(("name", "undisturbed")).best()["scores"]
    steps = len(project.notes("steps"))
    for reports in stops_after:
        assert project.crash_inline(
            lambda event, n=reports: event["event"] == "checkpoint" and event["at"]["epochs"] == n
        )
    best = project.inline().best()
    assert best["scores"] == undisturbed
    first_model, second_model = project.notes("models")
    assert first_model == second_model
    assert len(project.notes("steps")) == 2 * steps + repeated_steps
    assert best["checkpoint"]
    assert not list(project.folder.glob("output/*"))


@pytest.mark.parametrize(
    ("library", "base", "steps"),
    [
        ("lightning", {"trainer": IN_EPOCHS | {"accumulate_grad_batches": 2}}, [1, 2, 3, 4]),
        ("transformers", {"trainer": BY_STEPS | {"eval_steps": 2}, "is_random": True}, [4, 8, 12, 16]),
    ],
)
def test_a_checkpoint_from_which_a_resume_would_differ_is_no_place_to_resume(project, library, base, steps):
    events = []
    one_training(project, library, **base).inline(spy=events.append)
    assert [event["at"]["steps"] for event in events if event["event"] == "checkpoint"] == steps


def test_a_score_that_the_function_computes_itself_goes_with_the_trained_model(project):
    run = one_training(project, "transformers", scores_itself=True).inline()
    weights = load_file(tuner.load_best(run) / "model.safetensors")
    assert run.best()["score"] == pytest.approx(weights["layer.weight"].sum())


def test_a_trainer_that_evaluates_only_afterwards_gives_one_score_and_its_model(project):
    run = one_training(project, "transformers").inline()
    assert len(run.best()["scores"]) == 1
    folder = tuner.load_best(run)
    assert [load_file(folder / "model.safetensors")["layer.weight"].tolist()] == project.notes("models")
    assert (folder / "note.txt").read_text() == "16"


@pytest.mark.parametrize(("library", "trainer"), [("lightning", {"max_epochs": 1}), ("transformers", {})])
def test_the_best_of_several_folds_is_not_taken_for_the_score(project, library, trainer):
    [trial] = one_training(project, library, trainings=2, folds=True, trainer=trainer).inline().status()["trials"]
    assert trial["state"] == "failed"
    assert "Return the mean of their scores" in trial["reason"]


def test_the_files_of_later_callbacks_are_in_the_checkpoint(project):
    run = one_training(project, "transformers", trainer=BY_EPOCH | {"num_train_epochs": 1}).inline()
    assert (tuner.load_best(run) / "note.txt").read_text() == "4"


@pytest.mark.parametrize("library", ["lightning", "transformers"])
def test_outside_a_search_a_callback_changes_nothing(project, monkeypatch, library):
    pytest.importorskip(library)
    monkeypatch.chdir(project.folder)
    monkeypatch.syspath_prepend(project.folder)
    for name in ("frameworks", "functions"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    try:
        getattr(__import__("frameworks"), f"with_{library}")({"validates": True, "trainer": {}})
    finally:
        del sys.modules["frameworks"], sys.modules["functions"]
    assert len(project.notes("steps")) == 16
    assert (project.folder / "output" / "checkpoint-16").exists() == (library == "transformers")


def run_example(project, name, *overrides):
    project.file = shutil.copytree(ROOT / "search_spaces" / name, project.folder / name) / "search.yaml"
    # On a busy machine, a setup would take too long for a pause to be worth it.
    with mock.patch("tuner.methods.schedulers.promotion.NEGLIGIBLE_SETUP_SECONDS", math.inf):
        return project.inline(("storage", str(project.run.parent)), *overrides)


def was_resumed(run):
    return any(len(trial.attempts) > 1 for trial in run.state.trials.values())


def test_the_function_example(project):
    run = run_example(project, "function", ("search.trials", 8))
    assert run.best()["score"] > 0.9
    assert was_resumed(run)


def test_the_scikit_learn_example(project):
    joblib = pytest.importorskip("joblib")
    run = run_example(project, "sklearn", ("search.trials", 6))
    assert run.best()["score"] > 0.9
    assert joblib.load(tuner.load_best(run) / "model.joblib")[-1].get_params()["C"] == run.best()["params"]["C"]


def test_the_xgboost_example(project):
    xgboost = pytest.importorskip("xgboost")
    run = run_example(project, "xgboost", ("search.trials", 6))
    best = run.best()
    booster = xgboost.Booster(model_file=tuner.load_best(run) / "model.ubj")
    assert booster.num_boosted_rounds() == 10 * (best["scores"].index(best["score"]) + 1)
    assert best["score"] < 0.15
    assert was_resumed(run)


def test_the_lightning_example(project):
    torch = pytest.importorskip("torch")
    pytest.importorskip("lightning")
    run = run_example(project, "lightning", ("search.trials", 5), ("base.epochs", 4), ("loop.length", "4 epochs"))
    saved = torch.load(tuner.load_best(run) / "checkpoint.ckpt")
    assert saved["hyper_parameters"] == run.best()["params"]
    assert run.best()["score"] > 0.8
    assert was_resumed(run)


def test_the_transformers_example_reports_from_its_script(project):
    transformers = pytest.importorskip("transformers")
    run = run_example(project, "transformers", ("search.trials", 1), ("loop.length", "2 epochs"))
    assert len(run.best()["scores"]) == 2
    model = transformers.ViTForImageClassification.from_pretrained(tuner.load_best(run))
    assert model.config.num_hidden_layers == run.best()["params"]["layers"]
