"""Translates one parameter of a W&B sweep into a distribution of ours."""

from __future__ import annotations

import math
from decimal import Decimal
from typing import Any

from tuner.errors import suggest
from tuner.spec.files.scalars import is_number, without_quotes
from tuner.spec.space.distribution_syntax import MAX_EXPONENT, parse_distribution

MAX_GRID_VALUES = 100_000
_BOUNDS = ("min", "max")
# The keys that each of W&B's distributions takes.
KEYS = {
    "constant": ("value",),
    "categorical": ("values",),
    "categorical_w_probabilities": ("values", "probabilities"),
    "int_uniform": _BOUNDS,
    "uniform": _BOUNDS,
    "q_uniform": (*_BOUNDS, "q"),
    "log_uniform": _BOUNDS,
    "log_uniform_values": _BOUNDS,
    "q_log_uniform": (*_BOUNDS, "q"),
    "q_log_uniform_values": (*_BOUNDS, "q"),
    "inv_log_uniform": _BOUNDS,
    "inv_log_uniform_values": _BOUNDS,
    "normal": ("mu", "sigma"),
    "q_normal": ("mu", "sigma", "q"),
    "log_normal": ("mu", "sigma"),
    "q_log_normal": ("mu", "sigma", "q"),
    "beta": ("a", "b"),
    "q_beta": ("a", "b", "q"),
}
_DEFAULTS = {"q": 1, "mu": 0, "sigma": 1, "a": 1, "b": 1}
_PRIORS = {"normal": "normal", "log_normal": "lognormal", "beta": "beta"}


def kind_of(parameter: dict[str, Any]) -> str:
    """Returns a parameter's distribution, which W&B infers from its keys where it is not named."""
    named = parameter.get("distribution")
    if named is not None and str(named) not in KEYS:
        raise ValueError(f"{named!r} is not one of W&B's distributions. {suggest(str(named), KEYS)}")
    if "probabilities" in parameter and named in (None, "categorical"):
        return "categorical_w_probabilities"
    if named is not None:
        return str(named)
    if "values" in parameter:
        return "categorical"
    if "value" in parameter:
        return "constant"
    if not any(key in parameter for key in _BOUNDS):
        raise ValueError("expected `value`, `values`, `min` and `max`, `distribution` or `parameters`. Add one.")
    if all(type(without_quotes(parameter.get(key))) is int for key in _BOUNDS):
        return "int_uniform"
    return "uniform"


def _arguments(kind: str, parameter: dict[str, Any]) -> list[Any]:
    arguments = []
    for key in KEYS[kind]:
        if key not in parameter and key not in _DEFAULTS:
            raise ValueError(f"{kind} needs `{key}`. Add it.")
        value = parameter.get(key, _DEFAULTS.get(key))
        if key not in ("value", "values", "probabilities"):
            value = without_quotes(value)
            if not is_number(value):
                raise ValueError(f"`{key}` must be a number, got {value!r:.80}.")
        arguments.append(value)
    return arguments


def _as_passed(value: Any) -> Any:
    """Returns a value as W&B's server passes it on, in JSON that writes 1e6 and 2.0 as integers."""
    if isinstance(value, dict):
        return {key: _as_passed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_passed(item) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e21:  # from there on it has an exponent
        return int(Decimal(repr(value)))
    return value


def _exponential(kind: str, exponent: float) -> float:
    if abs(exponent) > MAX_EXPONENT:
        raise ValueError(f"{kind} takes natural logs, and e^{exponent} is out of range. Use {kind}_values.")
    return math.exp(exponent)


def _translate_range(kind: str, low: float, high: float, step: float | None = None) -> dict[str, Any]:
    if low > high:
        raise ValueError(f"min ({low}) is above max ({high}). Swap them.")
    if kind == "int_uniform":
        return {"int": [low, high]}
    ours = "uniform"
    if "log" in kind:
        ours = "loguniform"
    if kind == "inv_log_uniform":  # its bounds are those of ln(1 / x)
        bounds = [_exponential(kind, -high), _exponential(kind, -low)]
    elif kind.endswith("log_uniform"):
        bounds = [_exponential(kind, low), _exponential(kind, high)]
    elif ours == "loguniform" and low <= 0:
        raise ValueError(f"{kind} takes values above 0, got min: {low}. For exponents, drop `_values`.")
    else:
        bounds = [low, high]
    if step is None:
        return {ours: bounds}
    if step > 0:
        bounds = _nearest_multiples(bounds[0], bounds[1], step, has_zero=ours == "uniform")
    return {f"q{ours}": [*bounds, step]}


def _nearest_multiples(low: float, high: float, step: float, *, has_zero: bool) -> list[float]:
    """Returns the least and the greatest multiple that W&B rounds a draw to. They may lie outside the bounds."""
    exact_step = Decimal(repr(step))
    # A bound that is halfway between two multiples is never drawn itself, so it rounds inwards.
    first = math.floor(Decimal(repr(low)) / exact_step + Decimal("0.5"))
    last = math.ceil(Decimal(repr(high)) / exact_step - Decimal("0.5"))
    if not has_zero:
        first = max(first, 1)
    return [_as_passed(float(count * exact_step)) for count in (first, max(first, last))]


def _translate_grid(low: float, high: float, step: float) -> dict[str, Any]:
    """Returns what W&B's grid tries for `q_uniform`, which is `numpy.arange(min, max, q)`."""
    count = max(math.ceil((high - low) / step), 1)
    if count > MAX_GRID_VALUES:
        raise ValueError(f"a grid would try {count} values of this parameter. Raise `q`, or use method: random.")
    values = [Decimal(repr(low)) + index * Decimal(repr(step)) for index in range(count)]
    return {"choice": [_as_passed(float(value)) for value in values]}


def _translate_prior(kind: str, first: float, second: float, step: float | None = None) -> dict[str, Any]:
    ours = _PRIORS[kind.removeprefix("q_")]
    if step is None:
        return {ours: [first, second]}
    return {ours: [first, second], "step": step}


def translate_parameter(kind: str, parameter: dict[str, Any], *, is_grid: bool = False) -> dict[str, Any]:
    """Returns the value of the `allocate|` entry that stands for a parameter of this distribution.

    Raises:
        ValueError: With what is wrong and how to fix it.

    Example:
        >>> translate_parameter("q_uniform", {"min": 0, "max": 64, "q": 8})
        {'quniform': [0, 64, 8]}
    """
    arguments = _arguments(kind, parameter)
    if kind == "constant":
        return {"value": _as_passed(arguments[0])}
    if kind.startswith("categorical"):
        if not isinstance(arguments[0], list) or not arguments[0]:
            raise ValueError(f"`values` is a list of at least one value, like [16, 32]; got {arguments[0]!r:.80}.")
        ours = dict(zip(("choice", "weights"), _as_passed(arguments), strict=False))
    elif "uniform" in kind:
        ours = _translate_range(kind, *arguments)
    else:
        ours = _translate_prior(kind, *arguments)
    parse_distribution(ours)
    if is_grid and kind == "q_uniform":
        return _translate_grid(*arguments)
    return ours
