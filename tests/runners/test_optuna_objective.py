"""`optuna:`, an unchanged Optuna objective. What a plain study does with it is the expected result."""

import csv
import io
import json
import re

import optuna
import pytest
from click.testing import CliRunner

import tuner
from tests.support import ROOT, runs_of
from tests.tasks import objectives
from tuner.cli.main import app
from tuner.methods.optuna.frozen import distribution_of
from tuner.spec.search_file import load_search

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")


def search_of(name, trials, mode="max", **search):
    return {"optuna": f"objectives.py:{name}", "objective": {"mode": mode}, "search": {"trials": trials, **search}}


def summary(study):
    fields = ("number", "state", "values", "params", "distributions", "intermediate_values", "user_attrs")
    return [[getattr(trial, field) for field in fields] for trial in study.trials]


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.slow
def test_a_search_is_the_study_that_optimize_gives_and_shows_in_every_view(project):
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.enqueue_trial({"x": 0.9, "optimizer": "sgd"})
    study.optimize(objectives.branching, 20)
    project.write(search_of("branching", 20), runs=runs_of({"x": 0.9, "optimizer": "sgd"})).inline()
    run = tuner.open_run(project.run)
    assert summary(run.study()) == summary(study)
    assert run.state.counts["pruned"] > 2

    best = json.loads(command("best", project.run, "--json"))
    assert (best["params"], best["config"], best["score"]) == (study.best_params, study.best_params, study.best_value)
    rows = {int(row["number"]): row for row in csv.DictReader(io.StringIO(command("status", project.run, "--csv")))}
    assert [rows[trial.number]["momentum"] != "" for trial in study.trials] == [
        "momentum" in trial.params for trial in study.trials
    ]
    assert "layers" in command("status", project.run)
    assert next(iter(run.importance())) == "x"
    command("report", project.run)
    assert "width_2" in (project.run / "report.html").read_text()
    assert optuna.visualization.plot_slice(run.study(), ["x"]).data

    command("train", project.run, "--output", project.folder / "again")
    again = tuner.open_run(project.folder / "again").best()
    assert (again["params"], again["score"]) == (study.best_params, study.best_value)
    command("train", project.run, "x=0.3", "--output", project.folder / "changed")
    assert tuner.open_run(project.folder / "changed").best()["params"] == study.best_params | {"x": 0.3}
    assert "Completed" in command("train", project.file)
    assert "defines its space as it runs" in command("check", project.file)


@pytest.mark.slow
def test_the_trials_are_those_of_optimize_although_the_driver_dies(project):
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.enqueue_trial({"layers": 2})
    study.optimize(objectives.branching, 4)
    project.write(search_of("branching", 4, confirm={"top": 1, "seeds": 1}), runs=runs_of({"layers": 2}))
    assert project.crash_inline(lambda event: event["event"] == "evaluation" and event["trial"] == 2)
    state = project.inline().state
    assert [trial.params for trial in state.trials.values()] == [trial.params for trial in study.trials]
    assert [len(trial.scores) for trial in state.trials.values()] == [4] * 4
    for retraining in state.retrainings.values():
        assert retraining.score == state.trials[retraining.origin.confirms].score
    assert state.retrainings


@pytest.mark.slow
def test_several_values_constraints_and_choices_that_are_objects(project):
    sampler = {"class": "optuna.samplers.NSGAIISampler", "population_size": 3, "seed": 1}
    study = optuna.create_study(
        directions=["maximize"] * 2, sampler=optuna.samplers.NSGAIISampler(population_size=3, seed=1)
    )
    with pytest.warns(UserWarning, match="Choices for a categorical"):
        study.optimize(objectives.two_values, 8)
        run = project.write(search_of("two_values", 8, ["max", "max"], sampler=sampler)).inline()
    assert [trial.values for trial in run.study().trials] == [trial.values for trial in study.trials]
    assert {trial["number"] for trial in run.front()} == {trial.number for trial in study.best_trials}
    assert len(study.best_trials) < 8
    assert {trial.params["kind"] for trial in run.state.trials.values()} == {"abs", "round"}


@pytest.mark.slow
def test_an_objective_reads_and_stops_its_study(project):
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objectives.looks_around, 9)
    run = project.write(search_of("looks_around", 9)).inline()
    assert summary(run.study()) == summary(study) and run.study().user_attrs == {"calls": 3}
    assert len(project.inline().state.trials) == 3
    assert len(project.inline(("search.trials", 4)).state.trials) == 4


def test_what_goes_wrong_fails_only_its_trial_and_says_why(project):
    run = project.write(search_of("misbehaves", 7)).inline()
    trials = list(run.state.trials.values())
    assert [trial.state for trial in trials] == ["completed", *["failed"] * 3, "completed", "pruned", "failed"]
    assert "Adding trials from inside an objective is not supported" in trials[1].reason
    assert "in another process is not supported" in trials[2].reason
    assert "returned None, which is not a number" in trials[3].reason
    assert "does not support dynamic value space" in trials[6].reason
    assert run.best()["number"] in (0, 4)


@pytest.mark.slow
def test_tensorboard_gets_the_values_that_come_after_a_trials_first_news(project):
    from tuner.views.trackers.tensorboard_files import TensorBoardFiles

    trackers = []

    def follow(event):
        if not trackers:
            trackers.append(TensorBoardFiles(tuner.open_run(project.run), True))
        trackers[0].catch_up(is_last=False)

    project.write(search_of("suggests_late", 1)).inline(spy=follow)
    (file,) = project.run.glob("**/events.out.tfevents.*")
    assert b"afterthought" in file.read_bytes()


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
def test_choices_that_look_alike_stay_apart(project):
    run = project.write(search_of("alike", 9, method="grid")).inline()
    assert {trial.score for trial in run.state.trials.values()} == {-50, -10, -5, -1, 1, 5, 10, 50}
    assert run.best()["params"]["sign"].endswith("<lambda> #0") and run.best()["params"]["flag"] is False


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Choices for a categorical")
def test_tuples_and_mappings_survive_json_and_yaml(project):
    sampler = {"class": "optuna.samplers.TPESampler", "n_startup_trials": 1}
    runs = runs_of({"widths": [10, 10], "weights": {0: 5}, "x": 0.5}, {"widths": [7]})
    project.write(search_of("containers", 4, sampler=sampler), runs=runs)
    run = project.inline()
    first, wrong, *others = run.state.trials.values()
    assert (first.score, first.params["widths"]) == (25.5, (10, 10))
    assert "Correct the value that `runs`" in wrong.reason
    assert [trial.state for trial in others] == ["completed"] * 2
    for name, event in first.suggested.items():  # as TPE reads those of a running trial
        seen = distribution_of(event.dimension)
        assert seen.to_external_repr(seen.to_internal_repr(json.loads(json.dumps(event.value)))) == first.params[name]
    assert type(run.study().trials[0].distributions["widths"]) is optuna.distributions.CategoricalDistribution


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:invalid value encountered")
def test_an_infinite_value_is_a_value_and_a_key_that_is_never_asked_for_is_named(project):
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    study.enqueue_trial({"x": 0.2, "xx": 1})
    study.optimize(objectives.penalized, 16)
    run = project.write(search_of("penalized", 16, "min"), runs=runs_of({"x": 0.2, "xx": 1})).inline()
    assert summary(run.study()) == summary(study)
    assert float("inf") in {trial.value for trial in study.trials} & {
        trial.intermediate_values[0] for trial in study.trials
    }
    assert run.state.trials[0].params == {"x": 0.2}
    status = " ".join(command("status", project.run).split())
    assert "never asked for 'xx', which trial 0 was given. Did you mean 'x'?" in status
    assert "2 reports" in status and "3 reports" not in status


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
@pytest.mark.parametrize(("name", "scores"), [("finite", [0, 1, 2, 3]), ("with_equal_choices", [1, 15, 25])])
def test_a_grid_goes_through_every_branch_once_and_ends(project, name, scores):
    run = project.write(search_of(name, None, method="grid")).inline()
    assert sorted(trial.score for trial in run.state.trials.values()) == scores


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"space": {"allocate|x": [1, 2]}}, "space: an Optuna objective defines its space as it runs"),
        ({"task": "counting.py:train"}, "task: `optuna` takes its place"),
        ({"optuna": "objectives.py:finit"}, "optuna: .* defines no 'finit'. Did you mean 'finite'"),
        ({"optuna": "objectives.py:Net"}, r"Net is a class.* Add `objective = Net\(...\)`"),
        ({"optuna": "unguarded.py:objective"}, r"unguarded.py:2: optuna: this would run on every worker"),
        ({"search": {"learn_from": "runs/old"}}, "learn_from: this is not supported with an Optuna objective"),
    ],
)
def test_what_cannot_apply_is_refused(project, changes, message):
    (project.folder / "unguarded.py").write_text("def objective(trial): ...\nstudy.optimize(objective)\n")
    with pytest.raises(tuner.InputError, match=message):
        load_search(project.write(search_of("finite", 3), **changes).file)


@pytest.mark.slow
def test_a_pruning_callback_of_optuna_integration_prunes(project):
    search = search_of("boosted", 2, "min", pruner={"class": "optuna.pruners.MedianPruner", "n_startup_trials": 1})
    run = project.write(search, runs=runs_of({"lr": 0.5}, {"lr": 0.01})).inline()
    assert [(trial.state, len(trial.scores)) for trial in run.state.trials.values()] == [
        ("completed", 5),
        ("pruned", 1),
    ]
    assert run.state.trials[1].reason == "Trial was pruned at iteration 0"


@pytest.mark.slow
def test_the_manuals_objective_runs(project):
    page = (ROOT / "docs" / "from-optuna.md").read_text()
    (project.folder / "train.py").write_text(re.search(r"(?s)```python\n(.*?)```", page)[1])
    project.file.write_text(re.search(r"(?s)```yaml\n(.*?)```", page)[1])
    run = project.inline(("search.trials", 3), ("name", "project"))
    assert run.study().best_params == run.best()["params"] and run.best()["score"] > 0.6


@pytest.mark.slow
def test_on_ray_a_trial_keeps_its_values_when_its_worker_dies(project, cluster):
    project.write(search_of("dies_once", 4, concurrency=2), resources={"cpu": 0.5}).tune(cluster)
    trials = project.status()["trials"]
    assert [trial["score"] for trial in trials] == [trial["params"]["x"] + trial["params"]["y"] for trial in trials]
    calls = [[trial["number"], trial["params"]["x"]] for trial in trials]
    assert sorted(project.notes("calls")) == [calls[0], *calls]
