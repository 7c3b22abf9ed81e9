"""Turns the cells of a CSV or JSON Lines row into numbers by name and a context."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

from tuner.runners.command.inbox import Message
from tuner.runners.command.startup.tuner_hooks.context import PART_COLUMN, PHASE, phase_words

COUNTER_COLUMN = re.compile(r"(.*[_./ ])?(step|epoch|iter|iteration|episode|round|update)", re.IGNORECASE)
NAME_COLUMNS = ("metric", "metric_name", "tag", "key", "name", "variable")
VALUE_COLUMNS = ("value", "metric_value", "score")
# What `str` makes of a number that was never unwrapped: tensor(0.5, device='cuda:0'), np.float32(0.5), [0.5] or 50%.
WRAPPED_NUMBER = re.compile(r"[\w.]+\(\[?([^,()\[\]]+)\]?(?:, \w+=.*)?\)|\[([^,]+)\]|(.+)%")
GROUPED_NUMBER = re.compile(r"(?<![\d.])-?[1-9]\d{0,2}(?:,\d{3})+\.\d+")  # without its point, 1,234 could be 1.234


def as_number(cell: Any) -> float | None:
    """Returns the number in a cell, or None if it holds anything else."""
    if isinstance(cell, bool) or not isinstance(cell, str | int | float):
        return None
    if isinstance(cell, str) and (wrapped := WRAPPED_NUMBER.fullmatch(cell)):
        cell = wrapped[1] or wrapped[2] or wrapped[3]
    if isinstance(cell, str) and "_" in cell:  # `float` would read the time 20240101_1200 as a number
        return None
    if isinstance(cell, str) and GROUPED_NUMBER.fullmatch(cell):
        cell = cell.replace(",", "")
    try:
        return float(cell)
    except (ValueError, OverflowError):
        return None


@functools.lru_cache(maxsize=4096)
def _words(name: str) -> frozenset[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return frozenset(re.findall(r"[^\W_]+", spaced.lower()))


class Objective:
    """Tells which names could be the objective's, so that files without any are passed over.

    It is generous, since the choice of a series is made elsewhere: `val_loss` may be `Loss/val`, or `loss` in the
    rows whose `split` is `val`.
    """

    def __init__(self, metric: str) -> None:
        self.metric = metric
        words = _words(metric)
        self._words = {word for word in words if not PHASE.fullmatch(word)} or words

    def may_be(self, name: str) -> bool:
        """Returns whether a column or a tag could hold the objective."""
        return self._words <= _words(name)

    def may_be_in(self, text: str) -> bool:
        """Returns whether a text could name the objective, without parsing it."""
        lowered = text.lower()
        return "\\u" in text or all(word in lowered for word in self._words)  # JSON escapes letters beyond ASCII


def long_format_columns(columns: list[str]) -> tuple[str, str] | None:
    """Returns the columns of the name and the value, for a table with one metric in each row."""
    spellings = {column.lower(): column for column in columns}
    names = [spellings[name] for name in NAME_COLUMNS if name in spellings]
    values = [spellings[value] for value in VALUE_COLUMNS if value in spellings]
    if names and values:
        return names[0], values[0]
    return None


def as_message(source: str, path: str, cells: Mapping[str, Any], objective: Objective) -> Message:
    """Returns a row's numbers, in the context of its file and of the cells that name its phase or part."""
    row = dict(cells)
    if long_format := long_format_columns(list(row)):
        name, value = long_format
        is_named = isinstance(row[name], str) and as_number(row[name]) is None
        if is_named and not objective.may_be(value):
            metric = row.pop(name)
            row[metric] = row.pop(value)
    metrics = {}
    context = [path]
    for column, cell in row.items():
        number = as_number(cell)
        if number is not None:
            metrics[column] = number
            if number.is_integer() and (part := PART_COLUMN.fullmatch(column)):
                context.append(f"{part[1].lower()} {number:.0f}")
        if words := phase_words(column, cell):
            context.append(words)
    return Message(source, metrics, context=" ".join(context))
