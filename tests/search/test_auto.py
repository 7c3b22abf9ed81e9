"""What `auto` does beyond the contract of all methods: the base, ties, near-copies and crashes."""

import math
import statistics
from itertools import combinations

import pytest

from tests.support import runs_of

UNIT = {"uniform": [0, 1]}
PLANE = {"allocate|x": UNIT, "allocate|y": UNIT}


def learned(evaluation):
    return evaluation / (evaluation + 3)


def test_the_first_trial_is_the_base_exactly_as_written(play):
    space = {"allocate|x": {"loguniform": [1e-4, 1]}, "allocate|depth": {"int": [1, 9]}, "allocate|kind": ["a", "b"]}
    base = {"x": 0.003, "y": 0.5, "kind": "b", "depth": 4}
    first = play(space=space, base=base, search={"trials": 2})["trials"][0]
    assert first["config"] == base
    assert first["params"] == {"x": 0.003, "depth": 4, "kind": "b"}


@pytest.mark.parametrize(("runs", "first"), [([{"x": 0.1}], [0.1, 0.5]), ([{}, {"x": 0.1}], [0.5, 0.1])])
def test_the_base_follows_the_listed_runs_and_runs_once(play, runs, first):
    values = [trial["config"]["x"] for trial in play(runs=runs_of(*runs), search={"trials": 5})["trials"]]
    assert values[:2] == first
    assert values.count(0.5) == 1


@pytest.mark.parametrize(
    "changes",
    [
        {"space": {"allocate|x": {"uniform": [0.6, 1]}}},
        {"space": {"allocate|x": {"quniform": [0, 1, 0.2]}}},
        {"space": {"allocate|x": [0.1, 0.2, 0.9]}},
        {"constraints": ["x != y"]},
    ],
)
def test_a_base_that_the_file_rules_out_is_not_tried(play, changes):
    assert all(trial["config"]["x"] != 0.5 for trial in play(search={"trials": 3}, **changes)["trials"])


def test_a_base_just_outside_the_space_is_moved_into_it(play):
    space = {**PLANE, "allocate|depth": {"int": [2, 9]}}
    assert play(space=space, search={"trials": 2})["trials"][0]["params"] == {"x": 0.5, "y": 0.5, "depth": 2}


def test_a_good_base_among_many_keys_is_improved_on(play):
    keys = [f"k{index}" for index in range(12)]
    optimum = dict.fromkeys(keys, 0.3) | {"k0": 0.5, "k1": 0.1}

    def distance(number, config, evaluation):
        return math.dist([config[key] for key in keys], optimum.values())

    search = {"base": dict.fromkeys(keys, 0.3), "space": {f"allocate|{key}": UNIT for key in keys}}
    settings = {"objective": {"mode": "min"}, "loop": {"length": "1 epoch"}}
    results = [play(distance, search={"trials": 40, "seed": seed}, **search, **settings) for seed in range(3)]
    assert statistics.median(result["best"]["score"] for result in results) < 0.85 * results[0]["trials"][0]["score"]


@pytest.mark.parametrize("limit", [{"trials": 20}, {"budget": "250 epochs"}])
@pytest.mark.parametrize("tied_until", [2, 5])
@pytest.mark.parametrize("warm_up", [0, 0.01])
def test_nobody_is_pruned_on_a_tie(play, limit, tied_until, warm_up):
    def score(number, config, evaluation):
        return warm_up * evaluation if evaluation <= tied_until else 0.1 + config["x"] * learned(evaluation)

    result = play(score, search=limit, loop={"length": "20 epochs"})
    assert all(len(trial["scores"]) > tied_until for trial in result["trials"] if trial["state"] == "pruned")
    assert result["best"]["config"]["x"] > 0.85


@pytest.mark.slow
def test_configs_that_train_alike_are_not_all_trained_to_the_end(play):
    def score(number, config, evaluation):
        return round(config["x"] * 4) * learned(evaluation)  # y has no effect

    trials = play(score, space=PLANE, search={"budget": "300 epochs"}, plateau=False)["trials"]
    assert len(trials) > 30


@pytest.mark.parametrize("seed", range(3))
def test_the_search_goes_right_up_to_a_region_that_crashes(play, seed):
    def score(number, config, evaluation):
        return math.nan if config["x"] > 0.62 else config["x"] - 0.1 * (config["y"] - 0.4) ** 2

    result = play(score, 2, PLANE, base={"x": 0.1}, search={"trials": 40, "seed": seed}, loop={"length": "1 epoch"})
    assert result["best"]["config"]["x"] > 0.59
    crashed = [trial["config"]["x"] for trial in result["trials"][20:] if trial["state"] == "diverged"]
    assert statistics.median(crashed) < 0.67  # late crashes probe the boundary, and do not go deep into the region


@pytest.mark.parametrize("seed", range(3))
def test_crashes_of_wide_models_do_not_drive_the_search_to_narrow_ones(play, seed):
    def score(number, config, evaluation):
        if config["width"] > 700:
            return math.nan
        return (math.log2(config["width"]) / 10 - 0.03 * (math.log10(config["lr"]) + 3) ** 2) * (1 - 0.5**evaluation)

    space = {"allocate|width": {"logint": [16, 4096]}, "allocate|lr": {"loguniform": [1e-5, 0.1]}}
    settings = {"base": {"width": 64, "lr": 1e-3}, "loop": {"length": "9 epochs"}}
    result = play(score, 2, space, search={"trials": 40, "seed": seed}, **settings)
    widths = [trial["config"]["width"] for trial in result["trials"][8:]]
    assert sum(width <= 32 for width in widths) <= 5
    assert sum(width > 700 for width in widths) < len(widths) / 2
    assert result["best"]["config"]["width"] > 600


@pytest.mark.parametrize("changes", [{}, {"objective": {"also": [{"metric": "size", "mode": "min"}]}}])
def test_no_config_is_a_near_copy_of_another_even_where_the_best_is_in_a_corner(play, changes):
    def score(number, config, evaluation):
        return {"score": (config["x"] + config["y"] + config["depth"]) * learned(evaluation), "size": 1 + config["x"]}

    space = {**PLANE, "allocate|depth": {"int": [1, 3]}}
    result = play(score, space=space, search={"trials": 30}, loop={"length": "3 epochs"}, **changes)
    configs = [trial["params"] for trial in result["trials"]]
    assert min(max(abs(one[key] - other[key]) for key in one) for one, other in combinations(configs, 2)) > 0.08
    assert sum(result["best"]["params"].values()) > 4.8


def test_a_trial_that_passed_on_a_retry_is_not_a_crash(play):
    retried = set()

    def score(number, config, evaluation):
        if config["x"] > 0.6 and number not in retried:
            retried.add(number)
            return math.nan
        return -abs(config["x"] - 0.85)

    result = play(score, 1, search={"trials": 20, "retries": 1}, loop={"length": "1 epoch"})
    assert result["best"]["config"]["x"] == pytest.approx(0.85, abs=0.01)
    assert sum(trial["config"]["x"] > 0.6 for trial in result["trials"][10:]) >= 7


def test_trials_of_one_evaluation_use_the_whole_budget(play):
    assert len(play(search={"budget": "20 epochs"}, loop={"length": "1 epoch"})["trials"]) == 20


def test_a_search_without_a_base_has_no_baseline_to_start_from(play):
    space = {**PLANE, "allocate|kind": ["a", "b"]}
    trials = play(space=space, base=None, task="absent.py:train", search={"trials": 10})["trials"]
    assert len({trial["config"]["x"] for trial in trials}) == 10


def test_a_tuned_loop_setting_need_not_be_in_the_file(play):
    space = {**PLANE, "allocate|loop.accumulate": [2, 4]}
    first = play(space=space, search={"trials": 2})["trials"][0]
    assert (first["config"]["x"], first["config"]["y"]) == (0.5, 0.5)
