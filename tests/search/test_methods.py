"""One contract for every method, played in simulated time."""

import math
import statistics
from collections import Counter, defaultdict

import pytest

import tuner
from tests.search.conftest import rising
from tests.support import runs_of

SAMPLING = ["auto", "tpe", "gp", "random"]


@pytest.mark.parametrize("method", [*SAMPLING, "grid"])
@pytest.mark.slow
def test_branches_and_constraints_hold(play, method):
    branches = [
        {"allocate|kind": "flat", "allocate|x": {"quniform": [0, 0.4, 0.1]}},
        {"allocate|kind": "deep", "allocate|x": {"quniform": [0.6, 1, 0.2]}, "allocate|depth": {"int": [1, 3]}},
    ]
    space = {"allocate|y": [0.2, 0.7, 0.9], "nested|model": {"choice": branches}}
    trials = play(space=space, constraints=["x < y"], search={"method": method, "trials": 18})["trials"]
    assert len({repr(trial["config"]) for trial in trials}) == len(trials) == 18
    assert {trial["config"]["kind"] for trial in trials} == {"flat", "deep"}
    for trial in trials:
        config = trial["config"]
        assert config["x"] < config["y"]
        if config["kind"] == "flat":
            assert config["x"] in (0, 0.1, 0.2, 0.3, 0.4) and config["depth"] == -1 and "depth" not in trial["params"]
        else:
            assert config["x"] in (0.6, 0.8) and config["depth"] in (1, 2, 3)


@pytest.mark.parametrize("method", [*SAMPLING, "grid"])
def test_four_possible_configs_give_four_trials(play, method):
    space = {"allocate|x": [0, 1], "allocate|y": [0, 1]}
    result = play(space=space, runs=runs_of({"x": 1.0, "y": 1}), search={"method": method, "trials": 8})
    assert sorted((trial["config"]["x"], trial["config"]["y"]) for trial in result["trials"]) == [
        (0, 0),
        (0, 1),
        (1, 0),
        (1, 1),
    ]
    assert "exhausted" in result["reason"]


@pytest.mark.parametrize("method", ["auto", "tpe", "gp"])
@pytest.mark.parametrize("mode", ["max", "min"])
@pytest.mark.slow
def test_samplers_close_in_and_leave_a_crashing_region(play, method, mode):
    def score(number, config, evaluation):
        return math.nan if config["x"] > 0.5 else (1 if mode == "max" else -1) * rising(number, config, evaluation)

    result = play(
        score, 1, objective={"mode": mode}, search={"method": method, "trials": 24}, loop={"length": "3 epochs"}
    )
    later = result["trials"][10:]
    assert sum(trial["state"] == "diverged" for trial in later) <= 3
    assert abs(result["best"]["config"]["x"] - 0.3) < 0.02


def test_the_sampler_learns_the_best_score_not_the_last(play):
    def score(number, config, evaluation):
        return config["x"] if evaluation == 1 else -config["x"]

    trials = play(score, 1, search={"method": "tpe", "trials": 30, "halving": False}, loop={"length": "2 epochs"})[
        "trials"
    ]
    assert statistics.median(trial["config"]["x"] for trial in trials[15:]) > 0.8


@pytest.mark.parametrize("method", SAMPLING)
def test_a_prior_shapes_the_proposals(play, method):
    space = {"allocate|x": {"normal": [0.3, 0.01], "low": -100, "high": 100}}
    trials = play(space=space, search={"method": method, "trials": 14}, loop={"length": "3 epochs"})["trials"]
    assert all(abs(trial["config"]["x"] - 0.3) < 0.04 for trial in trials)


@pytest.mark.parametrize("method", ["auto", "random"])
def test_each_evaluation_is_paid_for_once_and_in_order(play, method):
    calls = defaultdict(list)

    def score(number, config, evaluation):
        calls[number].append(evaluation)
        return rising(number, config, evaluation)

    result = play(score, search={"method": method, "budget": "300 epochs"})
    assert all(evaluations == list(range(1, len(evaluations) + 1)) for evaluations in calls.values())
    assert 300 - 27 < sum(map(len, calls.values())) <= 300
    assert Counter(trial["state"] for trial in result["trials"])["pruned"] > 10
    assert result["reason"] == "reached the budget of 300 epochs"


def test_halving_stops_those_outside_the_top_third(play):
    result = play(
        workers=1,
        runs=runs_of({"x": 0.4}, {"x": 0.9}, {"x": 0.3}, {"x": 0.35}),
        search={"method": "queue", "halving": {"first": "1 epoch"}},
    )
    assert [len(trial["scores"]) for trial in result["trials"]] == [27, 1, 27, 3]


def test_a_grid_goes_in_order_and_stops_nothing_early(play):
    result = play(
        lambda *_: 0.5, space={"allocate|x": [2, 1], "allocate|y": {"int": [0, 1]}}, search={"method": "grid"}
    )
    assert [(*trial["params"].values(), len(trial["scores"])) for trial in result["trials"]] == [
        (2, 0, 27),
        (2, 1, 27),
        (1, 0, 27),
        (1, 1, 27),
    ]


def test_target_and_timeout(play):
    result = play(workers=1, runs=runs_of({"x": 0.3}), search={"method": "random", "target": 0.5, "trials": 9})
    assert [trial["scores"] for trial in result["trials"]] == [[0.25, 0.4, 0.5]]
    result = play(workers=2, search={"method": "random", "timeout": "40 s", "halving": False}, plateau=False)
    assert [len(trial["scores"]) for trial in result["trials"]] == [27, 27, 13, 13]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("limit", "length"),
    [
        ({"trials": 1}, 27),
        ({"trials": 10}, 27),
        ({"trials": 20}, 3),
        ({"budget": "60 epochs"}, 27),
        ({"budget": "200 epochs"}, 20),
        ({"timeout": "90 s"}, 27),
    ],
)
@pytest.mark.slow
def test_auto_trains_the_leader_to_its_end(play, seed, limit, length):
    result = play(search={"seed": seed, **limit}, loop={"length": f"{length} epochs"}, plateau=False)
    assert (result["best"]["state"], len(result["best"]["scores"])) == ("completed", length)


@pytest.mark.slow
def test_auto_beats_random_search_on_the_same_budget(play):
    space = {"allocate|x": {"uniform": [0, 1]}, "allocate|y": {"uniform": [0, 1]}}

    def regret(method):
        results = [
            play(space=space, search={"method": method, "budget": "400 epochs", "seed": seed}) for seed in range(3)
        ]
        return statistics.fmean(0.9 - result["best"]["score"] for result in results)

    assert regret("auto") < regret("random") / 2


def test_a_hopeless_config_stops_before_its_later_folds(play):
    search = {"method": "queue", "halving": True}
    result = play(
        workers=1, runs=runs_of({"x": 0.3}, {"x": 0.9}), search=search, repeats={"folds": 3}, loop={"length": "1 epoch"}
    )
    assert [(trial["state"], len(trial["scores"])) for trial in result["trials"]] == [("completed", 3), ("pruned", 1)]


def test_the_same_seed_gives_the_same_search(play):
    first, again, other = (play(search={"trials": 20, "seed": seed}) for seed in (1, 1, 2))
    assert first == again != other


def test_errors_of_the_score_propagate_and_mixed_units_are_refused(play):
    with pytest.raises(ZeroDivisionError):
        play(lambda *_: 1 / 0, search={"trials": 3})
    with pytest.raises(tuner.InputError, match=r"search\.budget: a simulation has no data to convert steps"):
        play(search={"budget": "100 steps"})


@pytest.mark.parametrize("limit", ["budget", "timeout"])
def test_seconds_are_what_an_evaluation_takes(play, limit):
    result = play(
        workers=1,
        seconds=lambda config: config["x"],
        runs=runs_of({"x": 0.5}, {"x": 2}),
        loop={"length": "8 epochs", "evaluate_every": "2 epochs"},
        search={"method": "queue", limit: "6 s"},
    )
    assert [len(trial["scores"]) for trial in result["trials"]] == [4, 2]


@pytest.mark.parametrize("seconds", [0, -1, math.nan, math.inf, None, "1"])
def test_seconds_must_be_a_positive_number(play, seconds):
    with pytest.raises(tuner.InputError, match=r"seconds\(config\) must return a number above 0"):
        play(seconds=lambda config: seconds, search={"trials": 2})
