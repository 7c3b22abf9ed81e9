import math
import statistics
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.spec.space.distribution_syntax import parse_distribution


def spread(written, count=6000):
    distribution = parse_distribution(written)
    return [distribution.value_at((index + 0.5) / count) for index in range(count)]


def test_integers_include_both_ends_equally():
    assert Counter(spread({"int": [2, 4]})) == {2: 2000, 3: 2000, 4: 2000}


def test_quantised_values_are_multiples_within_the_bounds():
    assert set(spread({"quniform": [30, 41, 4]})) == {32, 36, 40}
    assert set(spread({"quniform": [0.1, 0.35, 0.1]})) == {0.1, 0.2, 0.3}
    assert set(spread({"qloguniform": [1, 20, 8]})) == {8, 16}


@pytest.mark.parametrize(
    ("written", "kind"),
    [
        ({"quniform": [0, 10, 2.0]}, int),
        ({"normal": [5, 2], "step": 1}, int),
        ({"logint": [1, 1e3]}, int),
        ({"uniform": [0, 1]}, float),
        ({"quniform": [0, 2, 0.5]}, float),
    ],
)
def test_a_whole_step_gives_an_int(written, kind):
    assert set(map(type, spread(written, 50))) == {kind}


def test_log_ranges_and_priors_have_their_shape():
    assert statistics.median(spread({"loguniform": [1e-4, 1]})) == pytest.approx(1e-2, rel=1e-3)
    logs = [math.log(value) for value in spread({"lognormal": [-6, 2]})]
    assert (statistics.fmean(logs), statistics.stdev(logs)) == pytest.approx((-6, 2), abs=0.01)


def test_a_prior_is_truncated_not_clipped():
    values = spread({"normal": [0, 1], "low": 0})
    assert min(values) > 0
    assert statistics.fmean(values) == pytest.approx(math.sqrt(2 / math.pi), abs=0.001)


def test_a_beta_prior_has_its_shape():
    values = spread({"beta": [2, 6]})
    assert (statistics.fmean(values), statistics.variance(values)) == pytest.approx((0.25, 12 / 576), abs=1e-3)
    assert set(spread({"beta": [1, 1], "step": 0.5})) == {0, 0.5, 1}


def test_weights_set_how_often_an_option_is_drawn():
    choice = parse_distribution({"choice": ["a", "b", "never", "a"], "weights": [1, 1, 0, 2]})
    drawn = [choice.value_at(choice.random_position((index + 0.5) / 100)) for index in range(100)]
    assert Counter(drawn) == {"a": 75, "b": 25}
    assert choice.size == 2


@given(
    st.sampled_from(["uniform", "loguniform", "int", "logint", "quniform", "qloguniform"]),
    st.integers(1, 500),
    st.integers(7, 500),
    st.floats(0, 1),
)
def test_values_stay_in_bounds_and_map_back(kind, low, width, position):
    distribution = parse_distribution({kind: [low, low + width, 7][: 3 if kind[0] == "q" else 2]})
    value = distribution.value_at(position)
    assert low <= value <= low + width
    assert distribution.value_at(distribution.position_of(value)) == pytest.approx(value)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({"loguniform": [-11, -2]}, r"\[1e-11, 0.01\] for powers of 10, or \[1.67e-05, 0.135\]"),
        ({"uniform": [2, 1]}, "Swap"),
        ({"unifrom": [0, 1]}, "Did you mean 'uniform'"),
        ({"uniform": [0, "x"]}, "takes 2 numbers"),
        ({"uniform": [0, math.inf]}, "takes 2 numbers"),
        ({"uniform": [0, 1], "step": 0.1}, "quniform"),
        ({"int": [0.5, 3]}, "whole numbers"),
        ({"quniform": [1, 3, 5]}, "no multiple of 5"),
        ({"normal": [0, 0]}, "above 0"),
        ({"normal": [0, 1], "low": 50}, "outside low and high"),
        ({"beta": [0, 1]}, "above 0"),
        ({"choice": [1, 2], "weights": [1]}, "2 weights"),
        ({"choice": [1, 2], "weights": [0, 0]}, "not all 0"),
        ({"choice": []}, "at least one"),
        ({"choice": [{"uniform": [0, 1]}]}, "nested"),
    ],
)
def test_refusals(written, expected):
    with pytest.raises(ValueError, match=expected):
        parse_distribution(written)
