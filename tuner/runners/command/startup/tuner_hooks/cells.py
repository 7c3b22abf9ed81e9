"""Finds the numbers in a logged row, and the cells that tell its series apart. The worker uses this too."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

PHASE = re.compile(r"train(ing)?|val(id(ation|ate)?)?|dev|eval(uation|uate)?|test(ing)?", re.IGNORECASE)
PHASE_COLUMN = re.compile(r"(.*[_./ ])?(split|phase|stage|mode|set|subset|dataset|task)(_name)?", re.IGNORECASE)
PART_COLUMN = re.compile(r"(?:.*[_./ ])?(fold|rank|seed|split)(?:_id|_idx|_index)?", re.IGNORECASE)
SWITCH_COLUMN = re.compile(r"(?P<is>is_?)?(?:(?P<train>train(ing)?)|val|validation|eval|(?P<test>test))", re.IGNORECASE)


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


def phase_words(column: str, cell: object) -> str:
    """Returns what a cell says of its row's phase, such as `split val`, or "" if it says nothing.

    Example:
        >>> phase_words("training", False), phase_words("phase", "val"), phase_words("note", "hello")
        ('validation', 'phase val', '')
    """
    if not isinstance(cell, (str, int)):
        return ""
    text = str(cell)
    switch = SWITCH_COLUMN.fullmatch(column)
    if switch and (text.lower() in ("true", "false") or (switch["is"] and text in ("0", "1"))):
        is_on = text.lower() in ("true", "1")
        if switch["test"]:
            return "test" if is_on else ""
        return "training" if is_on == bool(switch["train"]) else "validation"
    is_text = isinstance(cell, str) and not re.fullmatch(r"[-+.\de]*|nan", text)
    if is_text and (PHASE.fullmatch(text) or PHASE_COLUMN.fullmatch(column) or PART_COLUMN.fullmatch(column)):
        return f"{column} {text}".strip()
    return ""
