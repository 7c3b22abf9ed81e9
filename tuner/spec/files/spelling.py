"""Recognises values that are spelt as in Python, Hydra or W&B, which YAML would read as text in silence."""

from __future__ import annotations

import re
from typing import Any

MAX_CHECKED_LENGTH = 200
RANGES = "{uniform: [low, high]}, {loguniform: [low, high]}, {int: [low, high]} or {choice: [a, b]}"

_NUMBER = r"[-+]?(?:\d[\d_]*+\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?"
_OPERAND = rf"(?:(?:(?:math\.|np\.)?(?:int|float|round|min|max|sqrt|log|exp|pow))?\(|[-+ ])*+{_NUMBER}[ )]*+"
_ARITHMETIC = rf"(?!\d+/\d+/\d+$){_OPERAND}(?:(?:\*\*?|//?|[%^+,]|-\s){_OPERAND})+"  # but not a date
_RANGE = (
    r"(tag\(log\w*, *)?(int\()?([a-z]+\.)*(suggest_)?"
    r"(interval|a?range|linspace|logspace|choice|categorical|grid_search|q?(log)?(uniform|randint))\(.*"
)
_TRAILING_TEXT = rf"(?i:{_NUMBER}|true|false|null)\s*([,;]|[,;]?\s*(#|//|/\*).*|\s;.*)"
_PYTHON_CONSTANT = r"""None|(float\(['"]?)?[-+]?((math|np|numpy|torch)\.)?(?i:inf|infinity|nan)['"]?\)?"""
# Each pattern is matched against a whole value, and the first that fits gives the advice.
_ADVICE = {
    _PYTHON_CONSTANT: "Write null, .inf, -.inf or .nan",
    _RANGE: f"A range goes under `space`, as {RANGES}",
    r"\((.*,.*|)\)": "Write a list in brackets, like [0.9, 0.99]",
    _ARITHMETIC: "Write one number, with a decimal point and no arithmetic, or a list in brackets",
    _TRAILING_TEXT: "Write the value alone, or a comment after ` #`",
    r"([\d.]+[eE])?[\N{MINUS SIGN}\N{EN DASH}][\d.eE-]+": "Write the number with a plain hyphen",
}
_FOREIGN_KEYS = [{"values"}, {"choices"}, {"grid_search"}, {"distribution"}, {"_type"}]
_FOREIGN_KEYS += [{"min", "max"}, {"low", "high"}, {"lower", "upper"}]


def is_arithmetic(text: str) -> bool:
    """Returns whether text is a calculation on numbers, such as `64 * 4` or `2**-10`."""
    return len(text) <= MAX_CHECKED_LENGTH and "," not in text and re.fullmatch(_ARITHMETIC, text) is not None


def is_range(text: str) -> bool:
    """Returns whether text is a range of Hydra, Ray Tune or Python, such as `interval(0, 1)`."""
    return re.fullmatch(_RANGE, text[:MAX_CHECKED_LENGTH]) is not None


def text_fix(text: str) -> str | None:
    """Returns advice for unquoted text that was probably not meant as text, or None if it looks like text."""
    if len(text) > MAX_CHECKED_LENGTH:
        return None
    return next((advice for pattern, advice in _ADVICE.items() if re.fullmatch(pattern, text)), None)


def is_foreign_distribution(written: dict[Any, Any]) -> bool:
    """Returns whether a mapping is a distribution as W&B, Optuna, Ray Tune or NNI write one."""
    return any(keys <= written.keys() for keys in _FOREIGN_KEYS)
