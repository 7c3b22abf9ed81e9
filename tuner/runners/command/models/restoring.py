"""Tells from a script's last lines whether it went back to its best weights before it ended."""

from __future__ import annotations

import re
from collections.abc import Sequence

_STATEMENT = re.compile(r"\b(restor|(re)?load|revert)[a-z]*\b.*\bbest\b", re.IGNORECASE)
_WEIGHTS = re.compile(r"model|weights|checkpoint|state|epoch", re.IGNORECASE)
_FINAL = re.compile(r"\b(final|restored|(re)?loaded)\b", re.IGNORECASE)
_DECIMAL = re.compile(r"-?\d*\.(\d+)")


def has_restored_best(lines: Sequence[str], metric: str, *, best: float, last: float) -> bool:
    """Returns whether the script says that it did, as Keras does, or gives its best score as that of its final model.

    Args:
        lines: The end of its output.
        metric: The objective's name.
        best: Its best score.
        last: Its last score.
    """
    scores = 0
    for line in reversed(lines):
        if _STATEMENT.search(line) and _WEIGHTS.search(line):
            return True
        label, found, rest = line.partition(metric)
        number = _DECIMAL.search(rest)
        if number and _FINAL.search(label) and "best" not in line.lower():
            digits = len(number[1])
            if round(best, digits) == float(number[0]) != round(last, digits):
                return True
        scores += bool(found)
        if scores > 2:  # Keras says it just before its last score, and a test may follow
            break
    return False
