import math

import numpy as np
import pytest
from scipy import stats

from tuner.spec.importers.sweeps.parameters import KEYS, kind_of, translate_parameter
from tuner.spec.space.distribution_syntax import parse_distribution

QUANTILES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
# Each distribution, with its quantiles by W&B's definition.
CASES = {
    "constant": ({"value": 3}, [3] * 5),
    "categorical": ({"values": [1, 2, 3, 4, 5]}, [1, 2, 3, 4, 5]),
    "categorical_w_probabilities": ({"values": [1, 2], "probabilities": [0.8, 0.2]}, [1, 1, 1, 1, 2]),
    "int_uniform": ({"min": 1, "max": 5}, [1, 2, 3, 4, 5]),
    "uniform": ({"min": 0, "max": 2}, 2 * QUANTILES),
    "q_uniform": ({"min": 0, "max": 8, "q": 2}, [0, 2, 4, 6, 8]),
    "log_uniform": ({"min": -5, "max": 0}, np.exp(-5 + 5 * QUANTILES)),
    "log_uniform_values": ({"min": 1e-5, "max": 1}, 10 ** (-5 + 5 * QUANTILES)),
    "q_log_uniform": ({"min": 4, "max": 9}, np.exp(4 + 5 * QUANTILES)),
    "q_log_uniform_values": ({"min": 1000, "max": 1e5, "q": 2}, 10 ** (3 + 2 * QUANTILES)),
    "inv_log_uniform": ({"min": 1, "max": 3}, 1 / np.exp(3 - 2 * QUANTILES)),
    "inv_log_uniform_values": ({"min": 0.01, "max": 1}, 1 / 10 ** (2 - 2 * QUANTILES)),
    "normal": ({"mu": 1}, stats.norm(1, 1).ppf(QUANTILES)),
    "q_normal": ({"sigma": 10, "q": 5}, [-15, -5, 0, 5, 15]),
    "log_normal": ({"mu": -3, "sigma": 2}, stats.lognorm(2, scale=math.exp(-3)).ppf(QUANTILES)),
    "q_log_normal": ({"mu": 3, "sigma": 0.5}, np.round(stats.lognorm(0.5, scale=math.exp(3)).ppf(QUANTILES))),
    "beta": ({"a": 2, "b": 5}, stats.beta(2, 5).ppf(QUANTILES)),
    "q_beta": ({"a": 2, "b": 5, "q": 0.1}, np.round(stats.beta(2, 5).ppf(QUANTILES), 1)),
}


def distribution_of(parameter):
    return parse_distribution(translate_parameter(kind_of(parameter), parameter))


@pytest.mark.parametrize("kind", KEYS)
def test_every_distribution_has_wandbs_quantiles(kind):
    parameter, expected = CASES[kind]
    distribution = distribution_of({"distribution": kind, **parameter})
    values = [distribution.value_at(distribution.random_position(draw)) for draw in QUANTILES]
    assert values == pytest.approx(list(expected), rel=0.01)


@pytest.mark.parametrize(
    ("parameter", "kind"),
    [
        ({"min": 1, "max": 5}, "int_uniform"),
        ({"min": 0, "max": 1.0}, "uniform"),
        ({"min": "1e-4", "max": 1}, "uniform"),
        ({"values": [1], "probabilities": [1]}, "categorical_w_probabilities"),
        ({"value": None}, "constant"),
    ],
)
def test_the_distribution_is_inferred_as_wandb_does(parameter, kind):
    assert kind_of(parameter) == kind


def test_bounds_that_are_rounded_logarithms_reach_their_ends():
    distribution = distribution_of({"distribution": "q_log_uniform", "min": 3.466, "max": 5.545, "q": 8})
    assert (distribution.low, distribution.high) == (32, 256)


@pytest.mark.parametrize(
    ("parameter", "expected"),
    [
        ({"distribution": "loguniform"}, "Did you mean 'log_uniform'"),
        ({"min": 1}, "needs `max`"),
        ({"min": 2, "max": 1}, "Swap"),
        ({"min": "low", "max": 1}, "`min` must be a number"),
        ({"values": 3}, "is a list"),
        ({"distribution": "log_uniform_values", "min": -5, "max": 1}, "drop `_values`"),
        ({"distribution": "log_uniform", "min": 32, "max": 1024}, "Use log_uniform_values"),
        ({"lr": {"values": [1]}}, "`parameters`"),
    ],
)
def test_errors(parameter, expected):
    with pytest.raises(ValueError, match=expected):
        distribution_of(parameter)
