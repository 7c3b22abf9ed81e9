"""Numbers with a unit: `20 epochs`, `90 s`, `5 GB`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tuner.errors import suggest

_SPELLINGS = [
    ("epochs epoch", "epochs", 1),
    ("steps step", "steps", 1),
    ("examples example", "examples", 1),
    ("s sec secs second seconds", "seconds", 1),
    ("min mins minute minutes", "seconds", 60),
    ("h hr hrs hour hours", "seconds", 3600),
    ("d day days", "seconds", 86400),
]
_UNITS = {word: (unit, factor) for words, unit, factor in _SPELLINGS for word in words.split()}
_BYTES = {"b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_WRITTEN = re.compile(r"\s*((?:\d{1,3}(?:,\d{3})+|\d(?:_?\d)*|(?=\.\d))(?:\.\d*)?(?:e[-+]?\d+)?)\s*([a-z]+)\s*")
ROUNDING = 1e-9


@dataclass(frozen=True)
class Amount:
    value: float
    unit: str  # one of the record's counters

    def __str__(self) -> str:
        unit = "s" if self.unit == "seconds" else self.unit[:-1] if self.value == 1 else self.unit
        return f"{self.value:.15g} {unit}"

    def share(self, counters: Mapping[str, float]) -> float:
        return counters[self.unit] / self.value if self.value else math.inf

    def has_passed(self, counters: Mapping[str, float]) -> bool:
        return counters[self.unit] >= self.value - ROUNDING

    def times_passed(self, counters: Mapping[str, float]) -> int:
        return int(counters[self.unit] / self.value + ROUNDING)


def _split(text: Any, units: Mapping[str, Any], examples: str) -> tuple[float, str]:
    match = _WRITTEN.fullmatch(text.lower()) if isinstance(text, str) else None
    if not match or not math.isfinite(number := float(match[1].replace(",", ""))):
        hint = " Its ${...} names no key of the base." if "${" in str(text) else ""
        raise ValueError(f"expected a positive number with a unit, got {text!r}. Write it like {examples}.{hint}")
    if match[2] not in units:
        raise ValueError(f"{match[2]!r} is not a unit. {suggest(match[2], units)} Write it like {examples}.")
    return number, match[2]


@lru_cache(maxsize=256)
def _parse_text(text: str) -> Amount:
    number, word = _split(text, _UNITS, "`20 epochs`, `500 steps`, `70000 examples` or `10 min`")
    unit, factor = _UNITS[word]
    if unit in ("steps", "examples") and not number.is_integer():
        raise ValueError(f"{unit} are whole numbers, got {text!r}. Round it.")
    return Amount(number * factor, unit)


def parse_amount(text: Any, *, allow_zero: bool = False) -> Amount:
    amount = text if isinstance(text, Amount) else _parse_text(str(text))
    if amount.value == 0 and not allow_zero:
        raise ValueError(f"expected more than zero, got {text!r}. Raise it.")
    return amount


def parse_time(text: Any) -> Amount:
    if (amount := parse_amount(text)).unit != "seconds":
        raise ValueError(f"expected a time, got {text!r}. Write it like `90 s`, `10 min` or `2 h`.")
    return amount


def parse_bytes(text: Any) -> int:
    number, word = _split(text, _BYTES, "`500 MB` or `20 GB`")
    return int(number * _BYTES[word])
