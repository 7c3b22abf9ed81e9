import math

import pytest

from tuner.core.progress import Progress
from tuner.methods.plateau import PlateauDetector
from tuner.spec.settings.blocks import Plateau

CLASSIC = {"beta": 0.75, "ewma_delta": 0.0005, "step_delta": 0.002, "after": "70000 examples", "patience": 1}


def ends_at(scores, **rule):
    detector = PlateauDetector(Plateau(**rule))
    for count, score in enumerate(scores, 1):
        if detector.ends_trial(score, Progress(examples=20_000 * count, fraction=count / len(scores))):
            return count
    return None


def test_the_average_is_compared_before_it_is_updated():
    # Before each evaluation the average is -, 0, 0.5, 0.75, 0.875. The gap first falls below 0.2 at the fifth.
    assert ends_at([0, 1, 1, 1, 1, 1], beta=0.5, ewma_delta=0.2, step_delta=0.1, patience=1) == 5


def test_both_deltas_are_strict():
    assert ends_at([0, 0.25, 0.5], beta=0, ewma_delta=0.25, step_delta=1, patience=1) is None
    assert ends_at([0, 0.25, 0.5], beta=0, ewma_delta=1, step_delta=0.25, patience=1) is None


def test_a_score_that_swings_around_its_average_is_not_flat():
    # The third is exactly the average of 0.5, but half a unit from the second.
    assert ends_at([0, 1, 0.5, 0.5], beta=0.5, ewma_delta=0.1, step_delta=0.1, patience=1) == 4


def test_patience_counts_flat_evaluations_in_a_row():
    assert ends_at([1, 1, 2, 2, 2, 2], beta=0, ewma_delta=0.1, step_delta=0.1, patience=2) == 5


def test_the_classic_setting_waits_for_70000_examples():
    assert ends_at([0.9] * 10, **CLASSIC) == 4


@pytest.mark.parametrize("scale", [100, 1e-4, -1])
def test_the_default_acts_alike_at_any_scale(scale):
    curve = [0.9 - 0.8 * math.exp(-epoch / 2) for epoch in range(60)]
    assert 15 < ends_at([scale * score for score in curve]) == ends_at(curve) < 35


@pytest.mark.parametrize(
    "curve",
    [
        [0.5 + 0.0001 * epoch for epoch in range(100)],
        [0.1] * 18 + [0.1 + 0.02 * epoch for epoch in range(1, 23)],
        [0.1 + 1e-6 * epoch**4 for epoch in range(30)],
        [1000 * 0.7**epoch for epoch in range(60)],
    ],
    ids=["climbs slowly", "warms up flat", "warms up slowly", "falls by orders of magnitude"],
)
def test_the_default_spares_a_trial_that(curve):
    assert ends_at(curve) is None


def test_the_default_ends_a_trial_that_never_moves():
    assert ends_at([0.1] * 40) == 23


@pytest.mark.parametrize(("sign", "floor"), [(1, 0.0), (-1, 0.0), (1, 1e-9)])
def test_a_score_that_settles_at_zero_is_flat(sign, floor):
    falling = [sign * score for score in (1, 0.5, 0.1, *[floor] * 47)]
    raised = [score + sign * 5 for score in falling]
    assert ends_at(falling) == ends_at(raised) == 24
