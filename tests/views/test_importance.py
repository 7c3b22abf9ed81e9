import math
import random

import pytest

from tests.support import runs_of
from tests.views.conftest import UNIT, unit_space
from tuner.views.analysis.final_scores import final_scores
from tuner.views.analysis.parameters import parameters_of

BRANCHES = {"choice": [{"allocate|kind": "plain"}, {"allocate|kind": "deep", "allocate|depth": UNIT}]}


def luck(*key):
    return random.Random(repr(key)).gauss(0, 1)


@pytest.mark.parametrize("seed", range(3))
def test_parameters_that_are_never_read_get_nothing(simulated, seed):
    run = simulated(lambda _, config, epoch: (config["x"] - 0.3) ** 2 + 1 / epoch, unit_space("abxc"), 20, seed=seed)
    assert run.state.counts["pruned"] > 5
    assert next(iter(run.importance())) == "x" and run.importance()["x"] > 0.95


def test_shares_are_those_of_the_function_however_unevenly_it_was_sampled(simulated):
    def loss(number, config, epoch):
        return -(3 * config["x"] + 2 * config["y"] + config["z"] + 0.05 * luck(number)) * (1 - math.exp(-epoch / 5))

    expected = {"x": 9 / 14, "y": 4 / 14, "z": 1 / 14, "idle": 0}
    assert simulated(loss, unit_space(expected)).importance() == pytest.approx(expected, abs=0.07)


def test_two_parameters_that_matter_only_together_are_found(simulated):
    run = simulated(
        lambda _, c, epoch: (c["x"] - 0.5) * (c["y"] - 0.5) + 1 / epoch, unit_space("axyb"), 50, method="random"
    )
    assert run.importance() == pytest.approx({"x": 0.5, "y": 0.5, "a": 0, "b": 0}, abs=0.1)


def test_branches_count_and_so_does_a_parameter_within_one(simulated):
    space = {**unit_space("x"), "nested|model": BRANCHES}
    by_kind = simulated(lambda _, c, epoch: 1 / epoch + 0.15 * (c["kind"] == "plain") + 0.03 * c["x"], space)
    assert by_kind.importance()["kind"] > 0.9
    by_depth = simulated(lambda _, c, epoch: 1 / epoch + c["depth"], space, method="random")
    assert by_depth.importance()["depth"] > 0.4 and by_depth.importance()["x"] < 0.02


def test_losses_that_explode_or_diverge_are_put_down_to_their_cause(simulated):
    def loss(number, config, epoch):
        if config["x"] > 0.9:
            return math.nan
        return 1 / epoch + math.exp(60 * (config["x"] - 0.6) + luck(number))

    assert simulated(loss, unit_space("abx"), 40, method="random").importance()["x"] > 0.8


@pytest.mark.parametrize(
    ("score", "trials", "why"),
    [
        (lambda number, _, epoch: luck(number) + 1 / epoch, 40, "The rest is noise"),
        (lambda *_: 1, 10, "they all scored the same"),
        (lambda _, config, epoch: config["a"], 5, "that takes 8"),
    ],
)
def test_it_says_when_it_cannot_tell(simulated, caplog, score, trials, why):
    assert simulated(score, unit_space("abcd"), trials).importance() == {}
    assert why in caplog.text


def test_listed_runs_count_unless_two_of_their_values_always_change_together(simulated, caplog):
    def shares(*ys):
        runs = runs_of(*({"x": index / 10, "y": y} for index, y in enumerate(ys)))
        return simulated(
            lambda _, config, epoch: config["x"], unit_space("xy"), 10, runs=runs, method="random"
        ).importance()

    assert shares(0.3, 0.9, 0.1, 0.6, 0.2, 0.8, 0.5, 0, 0.7, 0.4)["x"] > 0.95
    assert shares(*(index / 20 for index in range(10))) == {}
    assert "x and y always changed together" in caplog.text


def test_a_trial_that_was_stopped_early_is_carried_forward_to_its_true_score(simulated):
    state = simulated(
        lambda _, config, epoch: (1 + config["x"]) * (1 + 3 / epoch), unit_space("x"), 40, method="random"
    ).state
    estimates = {number: -score.value for number, score in final_scores(state).items()}
    assert state.counts["pruned"] > 10
    assert estimates == pytest.approx({n: 1.25 * (1 + trial.params["x"]) for n, trial in state.trials.items()})


def test_trials_keep_their_values_when_the_space_changes_under_them(simulated):
    def score(_, config, epoch):
        return config["x"] + config["depth"]

    state = simulated(score, {**unit_space("x"), "nested|model": BRANCHES}, method="random").state
    wider = {
        "allocate|x": {"uniform": [0, 9]},
        "nested|model": {"choice": [{"allocate|kind": "new"}, *BRANCHES["choice"]]},
    }
    state.drivers += simulated(score, wider, 1).state.drivers
    x, kind, depth = parameters_of(state)
    for number, trial in state.trials.items():
        assert (x.values[number], kind.text(kind.values[number])) == (trial.params["x"], trial.params["kind"])
        assert depth.values.get(number) == trial.params.get("depth")
