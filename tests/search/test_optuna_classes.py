"""`search.sampler` and `search.pruner`: any of Optuna's, or a user's own."""

import math
import random
import re

import numpy as np
import optuna
import pytest

import tuner
from tests.support import COUNTING, ROOT, runs_of
from tuner.api import load
from tuner.methods.optuna.classes import named_sampler

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
ONE_EPOCH = {"length": "1 epoch"}
X = {"allocate|x": {"uniform": [0, 1]}}
PLAIN = {
    "allocate|y": {"loguniform": [1e-3, 10]},
    "allocate|x": {"uniform": [-1, 2]},
    "allocate|depth": {"int": [1, 6]},
    "allocate|kind": ["flat", "deep"],
}
slow = pytest.mark.slow


def plain_score(config):
    return -((config["x"] - 0.3) ** 2) - abs(math.log10(config["y"])) + config["depth"] / 10 + len(config["kind"])


def plain_objective(trial):
    trial.suggest_float("y", 1e-3, 10, log=True)
    trial.suggest_float("x", -1, 2)
    trial.suggest_int("depth", 1, 6)
    trial.suggest_categorical("kind", ["flat", "deep"])
    return plain_score(trial.params)


def named(kind, **arguments):
    return {"class": f"optuna.{'samplers' if kind.endswith('Sampler') else 'pruners'}.{kind}", **arguments}


@pytest.mark.parametrize(
    ("kind", "arguments", "method", "count"),
    [
        ("TPESampler", {}, None, 16),
        ("TPESampler", {}, "tpe", 16),
        ("CmaEsSampler", {"popsize": 6, "warn_independent_sampling": False}, None, 24),
        ("NSGAIISampler", {"population_size": 4}, None, 16),
        ("NSGAIISampler", {"population_size": 3, "mutation_prob": 0.05}, None, 16),  # which clones parents
        pytest.param("QMCSampler", {"scramble": True, "warn_independent_sampling": False}, None, 9, marks=slow),
        pytest.param("GPSampler", {"n_startup_trials": 4}, None, 6, marks=slow),
        pytest.param("GPSampler", {}, "gp", 12, marks=slow),
    ],
)
def test_one_worker_gets_the_suggestions_of_study_optimize(play, kind, arguments, method, count):
    study = optuna.create_study(direction="maximize", sampler=getattr(optuna.samplers, kind)(seed=5, **arguments))
    study.optimize(plain_objective, count)
    search = {"method": method} if method else {"sampler": named(kind, **arguments)}
    search |= {"trials": count, "seed": 5}
    result = play(lambda _, config, __: plain_score(config), 1, PLAIN, search=search, loop=ONE_EPOCH)
    assert [trial["params"] for trial in result["trials"]] == [trial.params for trial in study.trials]


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [("MedianPruner", {"n_startup_trials": 2, "n_warmup_steps": 1}), ("HyperbandPruner", {"max_resource": 9})],
)
def test_a_pruner_stops_the_trials_that_it_would_in_a_study(play, kind, arguments):
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        for step in range(9):
            trial.report(x * (step + 1), step)
            if step < 8 and trial.should_prune():
                raise optuna.TrialPruned
        return x * 9

    sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=3)
    pruner = getattr(optuna.pruners, kind)(**arguments)
    study = optuna.create_study(study_name="same", direction="maximize", sampler=sampler, pruner=pruner)
    study.optimize(objective, 14)
    search = {"sampler": named("TPESampler", n_startup_trials=3), "pruner": named(kind, **arguments), "trials": 14}
    changes = {"name": "same", "search": search, "loop": {"length": "9 epochs"}, "plateau": False}
    trials = play(lambda _, config, epoch: config["x"] * epoch, 1, **changes)["trials"]
    assert {trial["state"] for trial in trials} == {"completed", "pruned"}
    assert [trial["scores"] for trial in trials] == [list(trial.intermediate_values.values()) for trial in study.trials]


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    "sampler", [named("BruteForceSampler"), named("GridSampler", search_space={"x": [0.1, 0.3], "depth": [1, 2, 3]})]
)
def test_an_exhaustive_sampler_tries_each_allowed_config_once_and_stops(play, sampler, workers):
    space = {"allocate|x": [0.1, 0.3], "allocate|depth": {"int": [1, 3 if "Brute" in sampler["class"] else 9]}}
    changes = {"runs": runs_of({"x": 0.1, "depth": 2}), "constraints": ["x * depth < 0.8"], "loop": ONE_EPOCH}
    result = play(workers=workers, space=space, search={"sampler": sampler, "trials": 50}, **changes)
    tried = sorted((trial["config"]["x"], trial["config"]["depth"]) for trial in result["trials"])
    again = [(0.1, 2)] if tried.count((0.1, 2)) == 2 and "Grid" in sampler["class"] else []  # as after `enqueue_trial`
    assert tried == sorted([(0.1, 1), (0.1, 2), (0.1, 3), (0.3, 1), (0.3, 2), *again])
    assert "study was stopped" in result["reason"]


def test_a_sampler_learns_from_an_infinite_score(play):
    def score(x):
        return x if x < 0.3 else -math.inf

    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(lambda trial: score(trial.suggest_float("x", 0, 1)), 16)
    search = {"sampler": named("TPESampler"), "trials": 16}
    result = play(lambda _, config, __: score(config["x"]), 1, X, search=search, loop=ONE_EPOCH)
    assert [trial["params"] for trial in result["trials"]] == [trial.params for trial in study.trials]


@pytest.mark.parametrize("method", ["tpe", "gp"])
def test_the_random_trials_of_tpe_and_gp_follow_a_choices_weights(play, method):
    space = X | {"allocate|kind": {"choice": ["flat", "deep"], "weights": [1, 999]}}
    result = play(workers=1, space=space, search={"method": method, "trials": 9}, loop=ONE_EPOCH)
    assert {trial["params"]["kind"] for trial in result["trials"]} == {"deep"}


def test_branches_constraints_conditions_and_further_objectives_hold_together(play):
    branches = [
        {"allocate|kind": "flat", "allocate|x": {"normal": [0.2, 0.1], "low": 0, "high": 0.4}},
        {"allocate|kind": [[1], [2]], "allocate|x": {"quniform": [0.5, 1, 0.1]}, "allocate|depth": {"logint": [1, 9]}},
    ]
    result = play(
        lambda _, config, epoch: {"score": config["x"] * epoch, "size": config["y"]},
        space={"allocate|y": {"uniform": [0, 1]}, "nested|model": {"choice": branches}},
        constraints=["x < y"],
        objective={"also": {"metric": "size", "mode": "min"}, "subject_to": "size < 0.9"},
        search={"sampler": named("TPESampler"), "pruner": named("SuccessiveHalvingPruner"), "trials": 20},
        loop={"length": "4 epochs"},
    )
    configs = [trial["config"] for trial in result["trials"]]
    assert len(configs) == 20 and all(config["x"] < config["y"] for config in configs)
    assert {config["kind"] == "flat" for config in configs} == {True, False}
    assert all((config["x"] <= 0.4) == (config["kind"] == "flat") for config in configs)
    assert {trial["state"] for trial in result["trials"]} == {"completed", "pruned"}
    assert result["front"] and result["best"]["config"]["y"] < 0.9


@slow
def test_a_sampler_sees_the_same_study_after_a_restart(project):
    search = {
        "method": "auto",
        "sampler": "optuna_classes.py:Spy",
        "pruner": named("ThresholdPruner", lower=0.025),
        "trials": 7,
    }
    runs = runs_of({"x": 0.01}, {"x": 0.9, "fault": "raise", "fault_step": 1}, {"x": 5})
    changes = {
        "space": X,
        "runs": runs,
        "constraints": ["x > 0.8 or x < 0.3"],
        "objective": {"subject_to": "score < 9"},
    }
    project.write(COUNTING, search=search, **changes)
    assert project.crash_inline(lambda event: event["event"] == "evaluation" and event["trial"] == 5)
    before = project.notes("seen")
    run = project.inline()
    after = project.notes("seen")[len(before)]
    earlier = before[-1]["trials"]
    finished = [trial for trial in earlier if trial[1] != "RUNNING"]  # the others broke the constraint just then
    assert [after["trials"][trial[0]] for trial in finished] == finished
    assert after["asked"] == before[-1]["asked"] + 1
    assert [trial[1] for trial in earlier[:3]] == ["PRUNED", "FAIL", "FAIL"]
    assert any(trial[1] == "PRUNED" and 0.3 < trial[3]["x"] < 0.8 for trial in earlier)
    _, state, values, params, curve, attributes = after["trials"][len(earlier)]
    assert (state, values, params) == ("COMPLETE", [run.state.trials[5].score], run.state.trials[5].params)
    assert list(curve) == ["0", "1", "2"] and attributes["mark"] == 10 * len(earlier)
    assert attributes["told"] == "COMPLETE" and attributes["constraints:score < 9"] < 0
    assert len({trial.params["x"] for trial in run.state.trials.values()}) == 7


@slow
@pytest.mark.parametrize(
    ("search", "count"),
    [({"method": "tpe"}, 12), ({"sampler": named("NSGAIISampler", population_size=2, mutation_prob=0.5)}, 5)],
)
def test_a_resumed_search_draws_what_an_undisturbed_one_does(project, search, count):
    search = {"method": "auto", "trials": count, "halving": False, "verify": False} | search
    project.write(COUNTING, space=X, search=search, loop=ONE_EPOCH)
    undisturbed = tuner.simulate(project.file, lambda _, config, __: config["x"] + 0.01, workers=1)["trials"]
    assert project.crash_inline(lambda event: event["event"] == "evaluation" and event["trial"] == 1)
    project.inline(("search.trials", count - 1))
    resumed = project.inline().state.trials.values()
    assert [trial.params for trial in resumed] == [trial["params"] for trial in undisturbed]


@slow
def test_a_sampler_that_seeds_itself_never_repeats_its_first_draws(project):
    space = {f"allocate|{key}": {"uniform": [0, 1]} for key in "xyz"}
    search = {"method": "auto", "sampler": {"class": "optuna_classes.py:SeedsItself"}, "trials": 2, "verify": False}
    project.write(COUNTING, base={"y": 0, "z": 0}, space=space, search=search, loop=ONE_EPOCH)
    undisturbed = [trial["params"] for trial in tuner.simulate(project.file, lambda *_: 1.0, workers=1)["trials"]]
    project.inline(("search.trials", 1))
    project.inline()
    run = project.inline(("search.trials", 3), ("search.seed", 1))
    *drawn, changed = (trial.params for trial in run.state.trials.values())
    assert drawn == undisturbed
    assert not any(changed[key] == earlier[key] for key in "xyz" for earlier in drawn)


def test_generators_that_are_not_on_record_get_new_seeds(project):
    (project.folder / "mine.py").write_text(
        "import random, numpy, optuna\n"
        "random.seed(0), numpy.random.seed(0)\n"
        "class Mine(optuna.samplers.BruteForceSampler):\n"
        "    def __init__(self, seed):\n"
        "        self.seed = seed\n"
    )
    search = {"method": "auto", "sampler": {"class": "mine.py:Mine", "seed": 3}, "trials": 2}
    spec = load(project.write(COUNTING, space=X, search=search).file, ())
    first, resumed = ({named_sampler(spec, trials).seed, random.random(), np.random.random()} for trials in (0, 1))
    assert 3 in first and not first & resumed


def test_a_choice_may_list_both_1_and_1_point_0(play):
    space = {"allocate|x": [1, 1.0, 1], "allocate|kind": {"choice": [[2], [2.0]], "weights": [1, 2]}}
    for method in ("grid", "tpe"):
        trials = play(workers=1, space=space, search={"method": method, "trials": 9}, loop=ONE_EPOCH)["trials"]
        tried = sorted(f"{trial['config']['x']} {trial['config']['kind']}" for trial in trials)
        assert tried == ["1 [2.0]", "1 [2]", "1.0 [2.0]", "1.0 [2]"]


@slow
def test_1_and_1_point_0_stay_apart_in_a_resumed_grid_and_in_its_study(project):
    project.write(COUNTING, space={"allocate|x": [1.0, 1]}, search={"method": "grid", "verify": False}, loop=ONE_EPOCH)
    project.inline(("search.trials", 1))
    run = project.inline()
    assert [repr(trial.params["x"]) for trial in run.state.trials.values()] == ["1.0", "1"]
    assert len({trial.params["x"] for trial in run.study().trials}) == 2


@slow
def test_tpe_learns_only_from_the_trials_that_the_space_still_holds(project, monkeypatch):
    shown = []
    infer = optuna.samplers.TPESampler.infer_relative_search_space
    monkeypatch.setattr(
        optuna.samplers.TPESampler,
        "infer_relative_search_space",
        lambda sampler, study, trial: shown.append(study.trials) or infer(sampler, study, trial),
    )
    search = {"method": "tpe", "trials": 1, "confirm": {"top": 1, "seeds": 1}}  # whose retraining takes a number
    project.write(COUNTING, space=X, runs=runs_of({"x": 0.9}), search=search, loop=ONE_EPOCH).inline()
    project.write(COUNTING, space={"allocate|x": {"uniform": [0, 2]}}, search=search | {"confirm": False, "trials": 3})
    project.inline(("loop.length", "1 epoch"), ("runs", runs_of({"x": 0.9}, {"x": 7})))
    assert [(trial.state.name, trial.number) for trial in shown[-1]] == [("COMPLETE", 0), ("RUNNING", 3)]


def test_a_sampler_sees_running_trials(project):
    project.write(space=X, search={"method": "auto", "sampler": "optuna_classes.py:Spy", "trials": 3})
    tuner.simulate(project.file, lambda *_: 1.0, workers=3)
    assert [trial[1] for trial in project.notes("seen")[-1]["trials"]] == ["RUNNING", "RUNNING"]


@pytest.mark.parametrize(
    ("key", "written", "message"),
    [
        (
            "sampler",
            {"fault": "raises"},
            r'(?s)Faulty raised RuntimeError.*optuna_classes.py", line \d+, in sample_ind',
        ),
        ("pruner", {"class": "optuna_classes.py:FaultyPruner"}, r"(?s)ZeroDivisionError.*in prune"),
    ],
)
@slow
def test_a_faulty_class_stops_the_search_and_loses_nothing(project, monkeypatch, key, written, message):
    monkeypatch.setattr("tuner.engine.driver.Driver._write_report", lambda _: None)
    search = {"method": "optuna", "trials": 3, key: {"class": "optuna_classes.py:Faulty"} | written}
    project.write(COUNTING, space=X, search=search | {"verify": False})
    with pytest.raises(tuner.SearchFailed, match=message):
        tuner.run(project.file, address="inline")
    before = project.status()["trials"][:2]
    assert [trial["state"] for trial in before] == ["completed"] * 2
    after = project.inline((f"search.{key}", None)).status()
    assert after["state"] == "completed" and len(after["trials"]) == 3
    assert [trial["scores"] for trial in after["trials"][:2]] == [trial["scores"] for trial in before]


@pytest.mark.parametrize("fault", ["independent", "relative"])
def test_a_value_outside_the_space_stops_the_search(project, fault):
    sampler = {"class": "optuna_classes.py:Faulty", "fault": fault}
    project.write(space=X, search={"method": "auto", "sampler": sampler, "trials": 4}, loop=ONE_EPOCH)
    result = tuner.simulate(project.file, lambda *_: 1.0, workers=1)
    assert (result["state"], len(result["trials"])) == ("failed", 2)
    assert "Faulty suggested 7.0 for x, which is outside Float" in result["reason"]


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({"sampler": "optuna.samplers.TpeSampler"}, r"search.yaml:\d+: search.sampler: .*Did you mean 'TPESampler'"),
        ({"sampler": named("RandomSampler", sed=1)}, "unexpected keyword argument 'sed'. It takes seed"),
        ({"sampler": "absent.py:Mine"}, "absent.py does not exist"),
        ({"sampler": "absent.Mine"}, "No module named 'absent'"),
        ({"sampler": named("MedianPruner")}, "is not an Optuna sampler"),
        ({"sampler": {"sigma0": 1}}, "expected a class and its arguments"),
        ({"sampler": named("TPESampler"), "method": "gp"}, "takes the place of `method: gp`"),
        ({"pruner": named("PercentilePruner", percentile=200)}, "Percentile must be between 0 and 100"),
        ({"pruner": named("MedianPruner"), "halving": True}, "takes the place of `halving`"),
    ],
)
def test_a_bad_class_is_refused_before_anything_starts(project, search, message):
    project.write(COUNTING, space=X, search={"method": "auto", "trials": 2} | search)
    with pytest.raises(tuner.InputError, match=message):
        load(project.file, ())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_argument_may_be_a_class_or_a_function(project):
    sampler = named("TPESampler", constraints_func="optuna_classes.py:at_most_half")
    pruner = named("PatientPruner", wrapped_pruner=named("NopPruner"), patience=1)
    project.write(space=X, search={"method": "auto", "sampler": sampler, "pruner": pruner, "trials": 6})
    result = tuner.simulate(project.file, lambda _, config, epoch: config["x"])
    assert result["best"]["score"] <= 0.5 < max(trial["score"] for trial in result["trials"])


def test_the_manuals_sampler_closes_in(play, tmp_path):
    page = (ROOT / "docs" / "methods.md").read_text().partition("## A sampler of your own")[2]
    code = re.search(r"(?s)```python\n(.*?)```", page)[1]
    (tmp_path / "mine.py").write_text(code)
    search = tuner.spec.files.reader.parse_text(re.search(r"(?s)```yaml\n(.*?)```", page)[1], tmp_path / "a.yaml").data
    trials = play(workers=1, loop=ONE_EPOCH, **search)["trials"]
    assert len(code.splitlines()) <= 20
    assert all(abs(trial["params"]["x"] - 0.3) < 0.3 for trial in trials[20:])


@slow
def test_any_run_is_a_study(project):
    branches = [{"allocate|fault": None}, {"allocate|fault": "raise", "allocate|fault_step": {"int": [1, 2]}}]
    space = {"allocate|x": {"loguniform": [0.1, 1]}, "nested|kind": {"choice": branches}}
    search = {"method": "random", "trials": 9, "halving": True}
    run = project.write(COUNTING, space=space, runs=runs_of({"x": 2, "sleep": 1e-9}), search=search).inline()
    study = run.study()
    assert (study.best_trial.number, study.best_value) == (run.best()["number"], run.best()["score"])
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED", "FAIL"}
    for trial, own in zip(study.trials, run.state.trials.values(), strict=True):
        assert trial.params["x"] == own.params["x"] and trial.params.get("fault_step") == own.params.get("fault_step")
        assert list(trial.intermediate_values.values()) == own.scores
    assert [trial.params["sleep"] for trial in study.trials[:2]] == [1e-9, 0]
    optuna.create_study(direction="maximize").add_trials(study.trials)  # which validates each


@pytest.mark.parametrize("folder", sorted((ROOT / "tests" / "fixtures").glob("format-*")), ids=lambda path: path.name)
def test_a_run_of_any_format_is_a_study(folder):
    run = tuner.open_run(folder / "runs" / "project")
    trials = run.study().trials
    for number, own in run.state.trials.items():
        assert own.params.items() <= trials[number].params.items()
        assert trials[number].values is None or own.state == "pruned" or trials[number].values[0] == own.score


@slow
def test_one_worker_on_ray_gets_the_suggestions_of_study_optimize(project, cluster):
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=2))
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1), 7)
    search = {"method": "auto", "sampler": named("TPESampler", n_startup_trials=2), "trials": 7, "concurrency": 1}
    project.write(COUNTING, space=X, search=search, loop=ONE_EPOCH).tune(cluster)
    assert [trial["params"] for trial in project.status()["trials"]] == [trial.params for trial in study.trials]


@slow
def test_a_slow_sampler_keeps_no_other_worker_waiting(project, cluster):
    search = {"method": "auto", "sampler": "optuna_classes.py:WaitsForTheOthers", "trials": 3, "concurrency": 2}
    search["pruner"] = named("NopPruner")  # so that every report needs an answer
    changes = {"task": "objectives.py:outlasts_the_sampler", "loop": {"length": "9 epochs"}, "resources": {"cpu": 0.5}}
    project.write(COUNTING, space=X, runs=runs_of({"x": 0.5}), search=search, **changes).tune(cluster)
    assert [trial["state"] for trial in project.status()["trials"]] == ["completed"] * 3
