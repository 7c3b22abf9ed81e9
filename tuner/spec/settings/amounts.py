"""Parses numbers with a unit: `20 epochs`, `90 s`, `5 GB`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tuner.core.progress import Progress
from tuner.errors import suggest
from tuner.spec.files.scalars import is_number, parse_scalar

# Each spelling, with the counter that it measures and its size in that counter.
_UNITS = {
    **dict.fromkeys(["epochs", "epoch"], ("epochs", 1)),
    **dict.fromkeys(["steps", "step"], ("steps", 1)),
    **dict.fromkeys(["examples", "example"], ("examples", 1)),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], ("seconds", 1)),
    **dict.fromkeys(["min", "mins", "minute", "minutes"], ("seconds", 60)),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], ("seconds", 3600)),
    **dict.fromkeys(["d", "day", "days"], ("seconds", 86400)),
}
_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_BYTES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
_WRITTEN = re.compile(r"\s*(?P<number>[\d_.]+(?:e[-+]?\d+)?)\s*(?P<unit>[a-z]+)\s*")
ROUNDING = 1e-9  # a counter this close below an amount has reached it


@dataclass(frozen=True)
class Amount:
    """An amount of training. `unit` names a trial's counter: epochs, steps, examples or seconds.

    Example:
        >>> parse_amount("2 min").share({"seconds": 30})
        0.25
    """

    value: float
    unit: str

    def __str__(self) -> str:
        unit = self.unit
        if unit == "seconds":
            unit = "s"
        elif self.value == 1:
            unit = unit.removesuffix("s")
        return f"{self.value:.15g} {unit}"

    @property
    def is_unlimited(self) -> bool:
        return self.value == math.inf

    def share(self, at: Progress) -> float:
        """Returns the fraction of this amount that the counters have reached."""
        if self.value == 0:
            return math.inf
        return at[self.unit] / self.value

    def has_passed(self, at: Progress) -> bool:
        """Returns whether the counters have reached this amount."""
        return at[self.unit] >= self.value - ROUNDING

    def times_passed(self, at: Progress) -> int:
        """Returns how many whole times this amount fits into the counters."""
        return int(at[self.unit] / self.value + ROUNDING)

    def is_crossed(self, before: Progress, now: Progress) -> bool:
        """Returns whether the counters have passed another multiple of this amount between two positions."""
        return self.times_passed(now) > self.times_passed(before)


UNLIMITED = Amount(math.inf, "epochs")  # the length of a training that goes on until it returns


def _split(text: str, units: Mapping[str, Any], examples: str) -> tuple[float, str]:
    """Returns the number and the unit's spelling. `examples` goes into the ValueError for any other text."""
    match = _WRITTEN.fullmatch(text.lower())
    if not match or not is_number(number := parse_scalar(match["number"])):
        message = f"expected a positive number with a unit, got {text!r}. Write it like {examples}, without commas."
        if "${" in text:
            message += " Its ${...} names no key of the base."
        raise ValueError(message)
    unit = match["unit"]
    if unit not in units:
        raise ValueError(f"{unit!r} is not a unit. {suggest(unit, units)} Write it like {examples}.")
    return float(number), unit


@lru_cache(maxsize=256)
def _parse_text(text: str) -> Amount:
    number, spelling = _split(text, _UNITS, "`20 epochs`, `500 steps`, `70000 examples` or `10 min`")
    unit, factor = _UNITS[spelling]
    if unit in ("steps", "examples") and not number.is_integer():
        raise ValueError(f"{unit} are whole numbers, got {text!r}. Round it.")
    return Amount(number * factor, unit)


def parse_amount(text: Any, *, allow_zero: bool = False) -> Amount:
    """Parses text such as `20 epochs` or `10 min`. An Amount is returned as it is.

    Raises:
        ValueError: If the text is not an amount, or is zero without `allow_zero`.
    """
    amount = text
    if not isinstance(amount, Amount):
        amount = _parse_text(str(text))
    if amount.value == 0 and not allow_zero:
        raise ValueError(f"expected more than zero, got {text!r}. Raise it.")
    return amount


def parse_length(text: Any) -> Amount:
    """Parses `loop.length`, where None stands for a training that goes on until it returns."""
    if text is None:
        return UNLIMITED
    return parse_amount(text)


def parse_time(text: Any) -> Amount:
    """Parses an amount that has to be a time, such as `90 s`. Any other text raises ValueError."""
    amount = parse_amount(text)
    if amount.unit != "seconds":
        raise ValueError(f"expected a time, got {text!r}. Write it like `90 s`, `10 min` or `2 h`.")
    return amount


def parse_bytes(text: Any) -> int:
    """Parses a size, such as `20 GB` or `512 MiB`. Any other text raises ValueError."""
    number, unit = _split(str(text), _BYTES, "`500 MB` or `20 GB`")
    return int(number * _BYTES[unit])
