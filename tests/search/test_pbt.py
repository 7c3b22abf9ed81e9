"""Population-based training: its decisions in simulation, and what forks of real tasks and functions train with."""

import math
from itertools import pairwise
from pathlib import Path

import pytest

from tests.search.simulated import search_file, simulate
from tuner.cli.train import Options, train
from tuner.engine.simulation import SimulatedExecutor, play
from tuner.errors import InputError
from tuner.spec.search_file import load_search
from tuner.views.model.outcome import outcome_sentences
from tuner.views.model.run import RunView
from tuner.views.model.time_left import forecast
from tuner.views.results import open_run

PBT = {"method": "pbt", "trials": None, "population": 8, "exploit_every": "2 epochs"}
CLIMBING = {
    "task": "climbing.py:train",
    "base": {"rate": 0.1, "noise": 0.01, "width": 2, "start": 0.0},
    "space": {
        "allocate|rate": {"loguniform": [0.01, 0.5]},
        "allocate|noise": {"loguniform": [0.001, 0.01]},
        "allocate|width": [1, 2, 3],
        "allocate|start": {"uniform": [-0.1, 0.1]},
    },
    "objective": {"metric": "score", "mode": "max"},
    "search": {"method": "pbt", "population": 3},
    "keep": {"best": 1},
}
EVOLVING = {
    "base": {"lr": 0.1, "momentum": 0.5, "dropout": 0.1, "noise": 0.1, "width": 8, "scale": 0.5, "activation": "ReLU"},
    "space": {
        "allocate|lr": {"loguniform": [0.003, 0.1]},
        "allocate|momentum": {"uniform": [0.1, 0.9]},
        "allocate|dropout": {"uniform": [0.01, 0.2]},
        "allocate|width": [8, 16],
        "allocate|scale": {"uniform": [0.3, 0.4]},
        "allocate|activation": ["ReLU", "Tanh"],
    },
    "objective": {"metric": "loss", "mode": "min"},
    "search": {"method": "pbt", "population": 3},
}


def played(folder, score, workers, seconds=None, search=None, **changes):
    file = search_file(folder, search=PBT | (search or {}), loop={"length": "20 epochs"}, **changes)
    spec = load_search(file, open_task=False)
    return play(spec, SimulatedExecutor(spec, score, workers, seconds))


def peak(number, config, epoch):
    return epoch - abs(config["x"] - 0.7)


def moving_peak(number, config, epoch):
    return epoch - abs(config["x"] - epoch / 20)


def forks_of(state):
    return [trial for trial in state.trials.values() if trial.current.ancestors]


def assert_forks_used_their_values(state, **keys):
    assert forks_of(state)
    for fork in forks_of(state):
        for evaluation in fork.current.evaluations[fork.current.inherited :]:
            used = {metric: evaluation.metrics[metric] for metric in keys}
            assert used == pytest.approx({metric: fork.params[key] for metric, key in keys.items()})


def assert_replays(run, folder):
    train(str(run.store.root), [], Options(output=folder))
    again, first = open_run(folder).best(), run.best()
    assert len(first["schedule"]) > 1
    assert again["scores"][: len(first["scores"])] == first["scores"]
    assert (again["score"], again["schedule"]) == (first["score"], first["schedule"])
    models = [file for file in folder.glob("trials/**/*") if file.suffix in (".pt", ".json", ".ckpt", ".tar")]
    assert [file for file in models if "work" not in file.parts] == [Path(again["checkpoint"])]


@pytest.mark.parametrize("workers", [1, 3, 8])
def test_a_population_trains_to_its_end_and_moves_towards_better_values(tmp_path, workers):
    state = played(tmp_path, peak, workers)
    finished = [trial for trial in state.trials.values() if trial.state == "completed"]
    assert (len(finished), state.ending.reason) == (8, "the population has trained to its end")
    assert state.spent["epochs"] == pytest.approx(160, rel=0.15)
    first, last = (
        sum(abs(trial.params["x"] - 0.7) for trial in eight) for eight in (list(state.trials.values())[:8], finished)
    )
    assert last < first / 2
    for fork in forks_of(state):
        parent = state.trials[fork.origin.parent]
        assert fork.params != parent.params
        assert fork.scores[: fork.current.inherited] == parent.scores[: fork.current.inherited]


def test_no_worker_waits_for_a_slow_trial(tmp_path):
    state = played(tmp_path, peak, 4, seconds=lambda config: 1 + 9 * config["y"])
    attempts = [attempt for trial in state.trials.values() for attempt in trial.attempts]
    ends = sorted(trial.attempts[-1].until for trial in state.trials.values() if trial.state == "completed")
    for slot in range(4):
        own = [
            attempt for attempt in attempts if attempt.slot == slot and attempt.since < ends[-4]
        ]  # while there is work
        own.sort(key=lambda attempt: (attempt.since, attempt.until))
        assert len(own) > 5
        assert all(later.since == earlier.until for earlier, later in pairwise(own))


def test_a_trial_that_diverges_is_replaced_but_not_for_ever(tmp_path):
    state = played(tmp_path, lambda number, config, epoch: math.nan if config["x"] > 0.6 else epoch + config["x"], 2)
    assert state.counts["diverged"] > 0
    assert state.counts["completed"] >= 7
    for epochs in (0, 5):
        state = played(
            tmp_path, lambda number, config, epoch, last=epochs: math.nan if epoch > last else config["x"], 2
        )
        assert len(state.trials) < 50


def test_forks_keep_to_the_constraints_their_branch_and_their_length(tmp_path):
    branches = {"choice": [{"allocate|y": {"uniform": [0, 0.2]}}, {"allocate|y": {"uniform": [0.8, 1]}}]}
    space = {"allocate|y": 0.5, "nested|kind": branches, "allocate|loop.length": ["16 epochs", "20 epochs"]}
    state = played(tmp_path, peak, 2, space=space, constraints=["x < 0.6"])
    assert len(forks_of(state)) > 8
    for fork in forks_of(state):
        parent = state.trials[fork.origin.parent]
        assert fork.params["x"] < 0.6
        assert abs(fork.params["y"] - parent.params["y"]) <= 0.2
        assert fork.params["loop.length"] == parent.params["loop.length"]


def test_the_winner_has_a_schedule_and_a_mean_that_spans_its_ancestors(tmp_path):
    changes = {"search": PBT, "loop": {"length": "20 epochs"}, "objective": {"use": {"mean_of_last": 15}}}
    result = simulate(tmp_path, moving_peak, 1, task="unused.py:train", **changes)
    best = result["best"]
    assert best["score"] == pytest.approx(sum(best["scores"][-15:]) / 15)
    assert [stage["params"] for stage in best["schedule"]] == [result["trials"][n]["params"] for n in best["lineage"]]
    assert len(best["schedule"]) > 1
    for epoch, score in enumerate(best["scores"], 1):
        params = [stage["params"] for stage in best["schedule"] if stage["at"] < epoch][-1]
        assert score == moving_peak(None, params, epoch)


def test_a_listed_run_passes_on_its_keys_outside_the_space_and_has_the_bases_values_in_the_schedule(tmp_path):
    changes = {"search": PBT, "loop": {"length": "20 epochs"}, "base": {"z": 0}, "runs": [{"allocate|z": 9}]}
    best = simulate(tmp_path, lambda number, config, epoch: config["z"] + epoch * config["x"], 1, **changes)["best"]
    assert best["schedule"][0] == {"at": 0, "params": {"z": 9, "x": 0.5, "y": 0.5}}
    assert (best["params"]["z"], best["params"]["x"] > 0.5) == (9, True)


def test_it_is_said_if_no_mutation_has_had_any_effect(tmp_path):
    def says_so(state):
        return any("seem to have no effect" in sentence for sentence in outcome_sentences(state))

    assert says_so(played(tmp_path, lambda number, config, epoch: -number if epoch < 3 else epoch, 2))
    assert not says_so(played(tmp_path, peak, 2))


def test_the_time_left_is_that_of_the_members_training(tmp_path):
    state = played(tmp_path, peak, 2, search={"timeout": "30 s"})
    state.ending = None
    state.drivers[-1].settings["search"]["timeout"] = None
    assert forecast(state, state.seconds).seconds_left == pytest.approx(160 / 2 - 30, rel=0.1)


def test_limits_hold(tmp_path):
    assert len(played(tmp_path, peak, 2, search={"trials": 11}).trials) == 11
    state = played(tmp_path, peak, 2, search={"budget": "50 epochs"})
    assert (state.spent["epochs"], state.ending.reason) == (50, "reached the budget of 50 epochs")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"search": PBT | {"halving": True}}, "search.halving: `method: pbt` replaces"),
        ({"search": PBT | {"confirm": True}}, "search.confirm: `method: pbt` finds a schedule"),
        ({"search": PBT | {"trials": 8}}, "search.trials: each fork is a trial"),
        ({"search": PBT | {"population": 1}}, "search.population"),
        ({"search": PBT, "repeats": {"seeds": 2}}, "repeats: `method: pbt` forks one model"),
        ({"search": PBT, "loop": {"length": "2 epochs"}}, "search.exploit_every: training ends at 2 epochs"),
    ],
)
def test_what_it_cannot_honour_is_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        load_search(search_file(tmp_path, **changes), open_task=False)


@pytest.mark.slow
def test_a_function_trains_with_its_new_values_after_kills_and_its_schedule_replays(project, tmp_path):
    project.write(CLIMBING, search={"seed": 1})  # on which a fork wins
    for kind, count in (("probed", 1), ("checkpoint", 2), ("state", 3), ("evaluation", 4)):
        left = iter(range(count - 1, -1, -1))
        assert project.crash_inline(lambda event, kind=kind, left=left: event["event"] == kind and not next(left))
    run = project.inline()
    assert (run.state.counts["completed"], run.warnings) == (3, [])
    assert not any(trial.restarts for trial in run.state.trials.values())
    assert_forks_used_their_values(run.state, rate="rate", noise="noise")
    view = RunView(run)
    assert view.population.fixed == dict.fromkeys(["width", "start"], view.population.fixed["width"])
    assert f"width is not mutated: {view.population.fixed['width']}." in view.outcome
    assert len(list(project.run.glob("trials/*/checkpoint-*/state.json"))) == 1
    assert_replays(run, tmp_path / "again")


@pytest.mark.slow
def test_what_differs_between_any_two_setups_is_left_alone(project):
    run = project.write(CLIMBING, task="climbing.py:unseeded").inline()
    assert list(RunView(run).population.fixed) == ["noise", "width", "start"]  # it reads only the second
    assert forks_of(run.state)
    for fork in forks_of(run.state):
        biases = [evaluation.metrics["bias"] for evaluation in fork.current.evaluations]
        assert biases == pytest.approx(biases[:1] * len(biases))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Evolving", "train"])
def test_optimizers_and_schedulers_keep_a_forks_values_and_the_model_keeps_its_shape(project, tmp_path, name):
    keys = {"lr": "lr", "momentum": "momentum", "dropout": "dropout"}
    changes = {}
    if name == "Evolving":
        keys |= {"noise": "noise", "late": "lr", "copy": "momentum"}
        loop = {"length": "5 steps", "evaluate_every": "1 step"}
        changes = {"loop": loop, "space": {"allocate|noise": {"uniform": [0.1, 0.2]}}, "search": {"verify": False}}
    run = project.write(EVOLVING, task=f"evolving.py:{name}", **changes).inline()
    assert (run.state.counts["completed"], run.warnings) == (3, [])
    assert list(RunView(run).population.fixed) == ["width", "scale", "activation"]
    assert_forks_used_their_values(run.state, **keys)
    for fork in forks_of(run.state):
        changed = {
            key for key, value in run.state.trials[fork.origin.parent].params.items() if fork.params[key] != value
        }
        assert changed <= set(keys.values())
    assert_replays(run, tmp_path / "again")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": "climbing.py:reads_none"}, "this code reads none"),
        ({"task": "climbing.py:saves_none"}, "reached its end with no checkpoint"),
        ({"task": "climbing.py:has_no_loop"}, "its checkpoints do not come from a loop"),
        ({"task": "climbing.py:skips_a_pass"}, "does not start at the pass after its checkpoint"),
        ({"space": {"allocate|rate": 0.1, "allocate|noise": 0.1}}, "has no key to mutate (width: a checkpoint would"),
    ],
)
def test_code_that_cannot_be_forked_stops_the_search_at_its_first_trial(project, changes, message):
    state = project.write(CLIMBING, **changes).inline().state
    assert (state.ending.state, len(state.trials)) == ("failed", 1)
    assert message in state.ending.reason


@pytest.mark.slow
@pytest.mark.parametrize(("library", "trials"), [("lightning", 6), ("transformers", 7)])
def test_a_fork_under_a_callback_trains_with_its_own_values(project, tmp_path, library, trials):
    space = {
        "allocate|lr": {"loguniform": [0.01, 0.1]},
        "allocate|decay": {"uniform": [0.01, 0.1]},
        "allocate|noise": {"uniform": [0.01, 0.1]},
        "allocate|width": [2, 3],
        "allocate|batch": [1, 2],
    }
    search = {"objective": {"metric": "eval_loss", "mode": "min"}, "search": EVOLVING["search"] | {"trials": trials}}
    run = project.write(search, task=f"evolving_frameworks.py:with_{library}", space=space).inline()
    assert (run.state.counts["completed"], run.warnings) == (3, [])
    assert all(len(fork.scores) > fork.current.inherited for fork in forks_of(run.state))
    fixed = RunView(run).population.fixed
    assert {key: why.partition(",")[0] for key, why in fixed.items()} == {
        "width": "it shapes the model or its optimizer",
        "batch": "it changes the count of steps",
    }
    assert_forks_used_their_values(run.state, lr="lr", decay="decay", noise="noise")
    assert_replays(run, tmp_path / "again")


@pytest.mark.slow
def test_an_alias_does_not_bring_a_parents_value_back_and_late_forks_have_their_whole_curve(project):
    fixed = {"allocate|noise": 0, "allocate|width": 1, "allocate|start": 0}
    search = {"population": 6}
    state = project.write(CLIMBING, task="climbing.py:keeps_an_alias", space=fixed, search=search).inline().state
    assert_forks_used_their_values(state, rate="rate")
    assert {len(trial.scores) for trial in state.trials.values() if trial.state == "completed"} == {6}


@pytest.mark.slow
def test_a_key_is_mutated_only_for_as_long_as_training_reads_it(project):
    run = project.write(CLIMBING, task="climbing.py:warms_up", search={"population": 4}).inline()
    assert run.state.counts["completed"] == 4
    assert_forks_used_their_values(run.state, rate="rate")
    fixed = RunView(run).population.fixed
    assert {key: why.partition(",")[0] for key, why in fixed.items()} == {
        "rate": "after epoch 4",
        "width": "after epoch 1",
        "start": "after epoch 1",
    }
    mutated = {
        (fork.current.inherited > 3, fork.params["rate"] != run.state.trials[fork.origin.parent].params["rate"])
        for fork in forks_of(run.state)
    }
    assert mutated == {(False, True), (True, False)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "space", "reasons"),
    [
        (
            "scheduled",
            {"total": [30, 40], "end": [30, 40], "warm": [5, 9], "batch": [2, 4]},
            {
                "total": "`schedulers.lr`",
                "end": "`schedulers.closure`",
                "warm": "`schedulers.warm`",
                "batch": "`steps`",
            },
        ),
        (
            "Batched",
            {"batch": [1, 2], "gain": [0.5, 1.0], "unused": [0.5, 1.0]},
            {"batch": "the length or the shape", "unused": "exactly the same"},
        ),
    ],
)
def test_a_key_that_reshapes_a_schedule_is_fixed(project, name, space, reasons):
    search = {key: EVOLVING[key] for key in ("objective", "search")} | {"loop": {"length": "3 epochs"}}
    space = {f"allocate|{key}": values for key, values in (space | {"lr": {"uniform": [0.01, 0.1]}}).items()}
    run = project.write(search, task=f"evolving.py:{name}", space=space).inline()
    fixed = RunView(run).population.fixed
    assert (run.state.counts["completed"], fixed.keys()) == (3, reasons.keys())
    for key, reason in reasons.items():
        assert reason in fixed[key]
    assert_forks_used_their_values(run.state, lr="lr")


@pytest.mark.slow
@pytest.mark.parametrize(("rates", "fixed"), [({"loguniform": [0.01, 0.1]}, []), ([0.01, 0.1], ["lr"])])
def test_what_training_derives_from_a_key_follows_a_fork_or_else_fixes_the_key(project, rates, fixed):
    search = {"objective": EVOLVING["objective"], "search": EVOLVING["search"] | {"verify": False}}
    space = {"allocate|lr": rates, "allocate|momentum": {"uniform": [0.1, 0.9]}}
    loop = {"length": "6 steps", "evaluate_every": "1 step"}
    run = project.write(search, task="evolving.py:Unfreezing", space=space, loop=loop).inline()
    assert list(RunView(run).population.fixed) == fixed
    late_forks = [fork for fork in forks_of(run.state) if fork.current.inherited > 2]
    assert late_forks
    for fork in late_forks:
        assert (fork.params["lr"] == run.state.trials[fork.origin.parent].params["lr"]) == bool(fixed)
        assert fork.current.evaluations[-1].metrics["error"] < 1e-9


@pytest.mark.slow
def test_on_ray_the_population_is_larger_than_the_pool(project, cluster):
    search = {"population": 4, "concurrency": 2}
    project.write(CLIMBING, task="climbing.py:awaits_the_probe", base={"run": str(project.run)}, search=search)
    project.tune(cluster)
    run = open_run(project.run)
    assert run.state.counts["completed"] == 4
    assert_forks_used_their_values(run.state, rate="rate", noise="noise")
    best = run.best()
    assert (best["schedule"][0]["at"], best["schedule"][-1]["params"]) == (0, best["params"])
