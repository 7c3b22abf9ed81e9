"""Finds the numbers among the values that a script logs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def as_number(value: Any) -> float | None:
    """Returns a number, or the only one in a tensor or an array, as a float. Anything else gives None."""
    if not hasattr(type(value), "__float__"):
        return None
    try:
        if hasattr(type(value), "item"):
            value = value.item()
        return float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):  # an array of several numbers, for one
        return None


def numbers_in(values: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Returns the scalars of a mapping, with dots between nested keys as in W&B. Images and the like are left out."""
    numbers = {}
    for key, value in values.items():
        if isinstance(value, dict):
            numbers.update(numbers_in(value, f"{prefix}{key}."))
            continue
        number = as_number(value)
        if number is not None:
            numbers[f"{prefix}{key}"] = number
    return numbers
