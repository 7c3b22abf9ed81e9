"""Parses the value of an `allocate|` entry into a distribution."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from statistics import NormalDist
from typing import Any

from tuner.errors import suggest
from tuner.record.values import fingerprint
from tuner.spec.files.scalars import is_number, without_quotes
from tuner.spec.files.spelling import RANGES, is_foreign_distribution
from tuner.spec.space.distributions import Beta, Choice, Distribution, Prior, Range, multiple

ARGUMENTS = {
    "uniform": ("low", "high"),
    "loguniform": ("low", "high"),
    "int": ("low", "high"),
    "logint": ("low", "high"),
    "quniform": ("low", "high", "q"),
    "qloguniform": ("low", "high", "q"),
    "normal": ("mean", "sd"),
    "lognormal": ("mean", "sd"),
    "beta": ("a", "b"),
}
PRIORS = ("normal", "lognormal", "beta")
PRIOR_OPTIONS = ("low", "high", "step")
KINDS = ("value", "choice", *ARGUMENTS)
TAIL = 4.5  # standard deviations at which a prior without bounds ends
MAX_EXPONENT = 600  # e to a much higher power overflows a float


def _make_range(low: float, high: float, log: bool, step: float | None, prior: Prior | None = None) -> Range:
    """Returns a range whose bounds are moved inwards to multiples of its step."""
    if low > high:
        raise ValueError(f"low ({low}) is above high ({high}). Swap them.")
    if step is None:
        return Range(low, high, log, None, prior)
    if step <= 0:
        raise ValueError(f"the step must be above 0, got {step}. Raise it.")
    if step == int(step):
        step = int(step)
    first = math.ceil(Decimal(repr(low)) / Decimal(repr(step)))
    last = math.floor(Decimal(repr(high)) / Decimal(repr(step)))
    if first > last:
        problem = f"no multiple of {step} lies between {low:g} and {high:g}."
        raise ValueError(f"{problem} Widen the bounds or shrink the step.")
    return Range(multiple(first, step), multiple(last, step), log, step, prior)


def _parse_prior(kind: str, mean: float, sd: float, options: dict[str, Any]) -> Range:
    if sd <= 0:
        raise ValueError(f"the standard deviation must be above 0, got {sd}. Write {{{kind}: [mean, sd]}}.")

    log = kind == "lognormal"
    tail_low = mean - TAIL * sd
    tail_high = mean + TAIL * sd
    if log:
        if abs(mean) + TAIL * sd > MAX_EXPONENT:
            problem = f"lognormal takes the mean and sd of the natural log, and e^{mean} is out of range."
            raise ValueError(f"{problem} Lower them.")
        if options.get("low", 0) < 0 or options.get("high", 1) <= 0:
            raise ValueError("low and high are values, not logarithms, so they must be above 0.")
        tail_low = math.exp(tail_low)
        tail_high = math.exp(tail_high)

    low = options.get("low", tail_low)
    high = options.get("high", tail_high)
    if low >= tail_high or high <= tail_low:
        problem = f"the prior lies between {tail_low:.3g} and {tail_high:.3g}, outside low and high."
        raise ValueError(f"{problem} Move one of them.")
    if log and low == 0:
        low = tail_low
    return _make_range(low, high, log, options.get("step"), NormalDist(mean, sd))


def _parse_beta(a: float, b: float, options: dict[str, Any]) -> Range:
    if min(a, b) <= 0:
        raise ValueError(f"both numbers of beta must be above 0, got [{a}, {b}]. Raise them.")
    low = options.get("low", 0)
    high = options.get("high", 1)
    if low < 0 or high > 1:
        raise ValueError("a beta distribution lies between 0 and 1. Keep low and high within that.")
    return _make_range(low, high, False, options.get("step"), Beta(a, b))


def _check_log_bounds(kind: str, low: float, high: float) -> None:
    if min(low, high) > 0:
        return
    fix = "Raise low, or use a uniform range."
    if min(low, high) < 0 and max(abs(low), abs(high)) < 100:
        fix = (
            f"If these are exponents, write [{10.0**low:g}, {10.0**high:g}] for powers of 10, "
            f"or [{math.exp(low):.3g}, {math.exp(high):.3g}] for powers of e."
        )
    raise ValueError(f"the bounds of {kind} are values above 0, not exponents; got [{low}, {high}]. {fix}")


def _parse_arguments(kind: str, written: Any) -> dict[str, float]:
    """Returns a numeric distribution's arguments by name."""
    names = ARGUMENTS[kind]
    if isinstance(written, list | tuple) and len(written) == len(names):
        numbers = [without_quotes(argument) for argument in written]
        if all(map(is_number, numbers)):
            return dict(zip(names, numbers, strict=True))
    raise ValueError(f"{kind} takes {len(names)} numbers, got {written!r}. Write {{{kind}: [{', '.join(names)}]}}.")


def _parse_range(kind: str, written: Any, options: dict[str, Any]) -> Range:
    arguments = _parse_arguments(kind, written)
    if kind in PRIORS:
        options = {name: without_quotes(value) for name, value in options.items()}
        for name, value in options.items():
            if not is_number(value):
                raise ValueError(f"{name} must be a number, got {value!r}.")
        if kind == "beta":
            return _parse_beta(arguments["a"], arguments["b"], options)
        return _parse_prior(kind, arguments["mean"], arguments["sd"], options)

    low = arguments["low"]
    high = arguments["high"]
    step = arguments.get("q")
    log = "log" in kind
    if log:
        _check_log_bounds(kind, low, high)
    if kind in ("int", "logint"):
        if low != int(low) or high != int(high):
            raise ValueError(f"{kind} takes whole numbers, got [{low}, {high}]. Round them, or use a uniform range.")
        step = 1
    return _make_range(low, high, log, step)


def names_a_distribution(value: Any) -> bool:
    """Returns whether a value is a mapping with a key such as `choice` or `uniform`."""
    return isinstance(value, dict) and any(key == "choice" or key in ARGUMENTS for key in value)


def _belongs_in_a_branch(option: Any) -> bool:
    """Returns whether an option of a choice is a range or a group of entries, rather than a plain value."""
    if not isinstance(option, dict):
        return False
    if len(option) == 1 and names_a_distribution(option):
        return True
    return any(str(key).startswith(("allocate|", "nested|")) for key in option)


def _weighted_choice(options: Sequence[Any], weights: Any) -> Choice:
    """Returns the options that have any weight. One that is listed twice gets the sum of its weights."""
    if not isinstance(weights, list | tuple) or len(weights) != len(options):
        raise ValueError(f"expected a list of {len(options)} weights, one for each value; got {weights!r}.")
    if not all(is_number(weight) and weight >= 0 for weight in weights) or not any(weights):
        raise ValueError(f"weights are numbers from 0 up, and not all 0; got {weights!r}.")
    distinct = {}
    totals: dict[str, float] = defaultdict(float)
    for option, weight in zip(options, weights, strict=True):
        if weight:
            key = fingerprint(option, is_exact=True)
            distinct[key] = option
            totals[key] += weight
    return Choice(tuple(distinct.values()), tuple(totals.values()))


def _parse_choice(options: Any, weights: Any = None) -> Choice:
    if not isinstance(options, list | tuple) or not options:
        raise ValueError(f"a choice is a list of at least one value, got {options!r}. Write {{choice: [a, b]}}.")
    if any(map(_belongs_in_a_branch, options)):
        raise ValueError("a choice holds plain values. For a choice between ranges or entries, use nested|LABEL.")
    if weights is not None:
        return _weighted_choice(options, weights)
    distinct = {fingerprint(option, is_exact=True): option for option in options}
    return Choice(tuple(distinct.values()))


def _kind_of(written: dict[Any, Any]) -> str:
    """Returns the one key of a mapping that names its distribution."""
    kinds = [key for key in written if key in KINDS]
    if len(kinds) > 1:
        raise ValueError(f"this names both {kinds[0]} and {kinds[1]}. Keep one.")
    if kinds:
        return kinds[0]
    first = str(next(iter(written), ""))
    if is_foreign_distribution(written):
        raise ValueError(f"this is how another tool spells a distribution. Write {RANGES}, with values as bounds.")
    fix = f"{suggest(first, KINDS)} For a constant mapping, write {{value: ...}}."
    raise ValueError(f"{first!r} is not a distribution. {fix}")


def _check_options(kind: str, options: dict[Any, Any]) -> None:
    for key in options:
        if (kind, key) == ("choice", "weights"):
            continue
        if kind not in PRIORS:
            raise ValueError(f"{kind} does not take {key!r}. Remove it; for a step, use quniform or qloguniform.")
        if key not in PRIOR_OPTIONS:
            raise ValueError(f"{kind} does not take {key!r}. {suggest(str(key), PRIOR_OPTIONS)}")


def parse_distribution(written: Any) -> Distribution:
    """Parses the value of an `allocate|` entry. A constant becomes a choice of one.

    Raises:
        ValueError: With what is wrong and how to fix it.

    Example:
        >>> parse_distribution({"int": [1, 5]}).value_at(0.5)
        3
    """
    if isinstance(written, list):
        return _parse_choice(written)
    if not isinstance(written, dict):
        return Choice((written,))
    kind = _kind_of(written)
    options = {key: value for key, value in written.items() if key != kind}
    _check_options(kind, options)
    if kind == "value":
        return Choice((written[kind],))
    if kind == "choice":
        return _parse_choice(written[kind], options.get("weights"))
    return _parse_range(kind, written[kind], options)
