"""Turns the text of an unquoted YAML scalar into a value."""

from __future__ import annotations

import re
from typing import Any

MAX_NUMBER_LENGTH = 400

_DIGITS = r"\d(?:_?\d)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}", re.ASCII)
_PREFIXED_INTEGER = re.compile(r"[-+]?0(?:x[0-9a-fA-F]+|o[0-7]+|b[01]+)")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?\d+)?", re.ASCII)
_NON_FINITE = re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)")
_KEYWORDS = {
    **dict.fromkeys(["true", "True", "TRUE", "yes", "Yes", "YES", "on", "On", "ON"], True),
    **dict.fromkeys(["false", "False", "FALSE", "no", "No", "NO", "off", "Off", "OFF"], False),
    **dict.fromkeys(["null", "Null", "NULL", "~", ""], None),
}


def parse_scalar(text: str) -> Any:
    """Returns the number, boolean or None that the text spells, or else the text itself.

    Numbers follow YAML 1.2, so `1e-4` is a float, `010` is ten, and `12:30` and dates are text. Booleans follow
    YAML 1.1, so `yes` and `off` count.
    """
    if text in _KEYWORDS:
        return _KEYWORDS[text]
    if len(text) > MAX_NUMBER_LENGTH:
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    if _PREFIXED_INTEGER.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    if _NON_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return text


def without_quotes(value: Any) -> Any:
    """Returns the number or boolean that a quoted value such as `"1"` spells. Any other value is returned as it is."""
    if isinstance(value, str):
        parsed = parse_scalar(value.strip())
        if isinstance(parsed, int | float):
            return parsed
    return value


def is_number(value: Any) -> bool:
    """Returns whether the value is an int or float that is safely finite. A boolean is not a number."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300
