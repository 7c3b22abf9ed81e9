"""An evaluation without the objective is no score, and does not end the training."""

import pytest

pytestmark = pytest.mark.slow


def search(project, library, metric, scored_epochs=(), **trainer):
    pytest.importorskip(library)
    file = {
        "task": f"sparse_metrics.py:with_{library}",
        "objective": {"metric": metric, "mode": "min"},
        "search": {"method": "grid"},
        "base": {"scored_epochs": list(scored_epochs), "trainer": trainer},
    }
    return project.write(file)


@pytest.mark.parametrize(
    ("library", "metric", "scored_epochs", "trainer", "scores"),
    [
        ("lightning", "weight", [1, 3], {}, [0.6, 0.2]),
        ("lightning", "weight", [1], {"val_check_interval": 1}, [0.7, 0.6]),
        ("lightning", "constant", [0, 1, 3], {}, [0.5, 0.5, 0.5]),
        ("lightning", "weight_at_end", [], {"val_check_interval": 1}, [0.8, 0.6, 0.4, 0.2]),
        ("lightning", "test_weight", [], {}, [0.2]),
        ("transformers", "eval_b_weight", [2, 4], {"eval_strategy": "epoch"}, [0.6, 0.2]),
        ("transformers", "eval_a_weight", [2], {"eval_strategy": "epoch"}, [0.6]),
        ("transformers", "eval_b_loss", [], {}, [0.2]),
        ("transformers", "eval_b_loss", [], {"eval_strategy": "steps", "eval_steps": 100}, [0.2]),
        ("transformers", "test_loss", [], {"eval_strategy": "epoch"}, [0.2]),
    ],
)
def test_each_new_value_of_the_objective_is_one_score(project, library, metric, scored_epochs, trainer, scores):
    assert search(project, library, metric, scored_epochs, **trainer).inline().best()["scores"] == pytest.approx(scores)


@pytest.mark.parametrize(
    ("library", "trainer", "progress"),
    [
        ("lightning", {"val_check_interval": 1}, [(0.5, 1), (1, 2), (1.5, 3)]),
        ("transformers", {"eval_strategy": "steps", "eval_steps": 1}, [(0.5, 1), (1, 2), (1.5, 3)]),
    ],
)
def test_a_report_says_how_far_training_is(project, library, trainer, progress):
    metric = {"lightning": "cheap", "transformers": "eval_a_loss"}[library]
    reports = []
    search(project, library, metric, **trainer).inline(spy=lambda event: reports.append(event.get("metrics")))
    assert [(metrics["epoch"], metrics["global_step"]) for metrics in reports if metrics][:3] == progress


@pytest.mark.parametrize(("library", "name"), [("lightning", "cheap"), ("transformers", "eval_b_loss")])
def test_a_training_that_never_gives_the_objective_fails_with_the_names_it_gave(project, library, name):
    [trial] = search(project, library, "score").inline().status()["trials"]
    assert trial["state"] == "failed"
    assert name in trial["reason"].partition("never gave the metric 'score'. It gave")[2]


def test_a_command_leaves_the_same_evaluations_out(project):
    pytest.importorskip("lightning")
    file = {
        "command": "python sparse_metrics.py [1,3]",
        "objective": {"metric": "weight", "mode": "min"},
        "search": {"method": "grid"},
    }
    assert project.write(file).inline().best()["scores"] == pytest.approx([0.6, 0.2])
