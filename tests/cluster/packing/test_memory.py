"""Predicting a config's memory."""

import math
import random

import pytest

from tuner.cluster.packing.memory import MemoryModel

GB = 10**9


def draw(chance):
    params = {
        "batch": chance.choice([16, 32, 64, 128]),
        "lr": 10 ** chance.uniform(-5, -1),
        "decay": chance.choice([0, 0.1]),
    }
    params["model"] = chance.choice(["small", "large"])
    return params, (1 + params["batch"] / 16) * (3 if params["model"] == "large" else 1) * GB


@pytest.mark.parametrize("seed", range(3))
def test_after_a_dozen_trials_the_need_covers_nearly_every_config_with_a_modest_margin(seed):
    chance = random.Random(seed)
    model = MemoryModel()
    for trial in range(12):
        model.observe(trial, *draw(chance))
    margins = sorted(model.need(99, params) / peak for params, peak in (draw(chance) for _ in range(40)))
    assert margins[0] > 0.95 and margins[4] > 1 and margins[-1] < 1.6


def test_nothing_is_assumed_of_the_first_trial_and_little_of_an_unlike_second():
    model = MemoryModel()
    assert model.need(0, {"batch": 32}) == math.inf
    model.observe(0, {"batch": 32}, GB)
    assert model.need(1, {"batch": 32}) < 1.2 * GB < 8 * GB < model.need(1, {"batch": 256})


def test_a_trial_that_has_run_needs_its_own_peak_and_one_without_values_needs_what_most_did():
    model = MemoryModel()
    for trial, peak in [(0, 4), (0, 1), (1, 2), (2, 3)]:
        model.observe(trial, {}, peak * GB)
    assert model.need(0, {}) == pytest.approx(4.4 * GB)
    assert 4 * GB < model.need(3, {}) < 7 * GB
