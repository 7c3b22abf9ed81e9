"""Parses the lines of a CSV or JSON Lines file into numbers by name and a context."""

from __future__ import annotations

import csv
import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from tuner.record.values import flattened
from tuner.runners.command.inbox import Message
from tuner.runners.command.startup.tuner_hooks.cells import PART_COLUMN, PHASE, phase_words

COUNTER_COLUMN = re.compile(r"(.*[_./ ])?(step|epoch|iter|iteration|episode|round|update)", re.IGNORECASE)
NAME_COLUMNS = ("metric", "metric_name", "tag", "key", "name", "variable")
VALUE_COLUMNS = ("value", "metric_value", "score")
# What `str` makes of a number that was never unwrapped: tensor(0.5, device='cuda:0'), np.float32(0.5), [0.5] or 50%.
WRAPPED_NUMBER = re.compile(r"[\w.]+\(\[?([^,()\[\]]+)\]?(?:, \w+=.*)?\)|\[([^,]+)\]|(.+)%")
DELIMITERS = ",\t;|"
FIRST_LINES = 20  # in which a header is looked for, below comments and titles


def as_number(cell: Any) -> float | None:
    """Returns the number in a cell, or None if it holds anything else."""
    if isinstance(cell, bool) or not isinstance(cell, str | int | float):
        return None
    if isinstance(cell, str) and (wrapped := WRAPPED_NUMBER.fullmatch(cell)):
        cell = wrapped[1] or wrapped[2] or wrapped[3]
    if isinstance(cell, str) and "_" in cell:  # `float` would read the time 20240101_1200 as a number
        return None
    try:
        return float(cell)
    except (ValueError, OverflowError):
        return None


@functools.lru_cache(maxsize=4096)
def _words(name: str) -> frozenset[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return frozenset(re.findall(r"[^\W_]+", spaced.lower()))


class MetricMatcher:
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


def as_message(source: str, path: str, cells: Mapping[str, Any], objective: MetricMatcher) -> Message:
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


def json_cells(line: str) -> dict[str, Any]:
    """Returns the leaves of the object on a line, or nothing if the line is not JSON."""
    try:
        return flattened(json.loads(line))
    except (ValueError, RecursionError):
        return {}


class Table:
    """Reads a table line by line. A script that appends to an older log may write a new header in the middle.

    Attributes:
        other_columns: The columns of a table that lacks the objective.
    """

    def __init__(self, objective: MetricMatcher) -> None:
        self._objective = objective
        self._columns: list[str] = []
        self._delimiter = DELIMITERS[0]
        self._has_rows = False
        self._lines_without_header = 0
        self._previous_cells: list[str] = []
        self._open_record = ""  # lines that end inside a quoted cell
        self.other_columns: list[str] = []

    def cells(self, line: str, *, is_whole: bool = True) -> dict[str, Any]:
        """Returns a row's cells by column, or nothing for any other line.

        Args:
            line: The file's next line.
            is_whole: Whether it had a line ending. If not, it counts only if it has every column.
        """
        if not self._columns:
            self._look_for_header(line)
            return {}
        cells = self._split_record(line)
        numbers = sum(as_number(cell) is not None for cell in cells)
        is_too_long = any(cells[len(self._columns) :])
        if is_too_long and numbers > len(cells) / 2 and not line.startswith("#"):
            return dict.fromkeys(self._columns, line)  # its cells have shifted, so no column has a number
        if not numbers or line.startswith("#") or is_too_long:
            self._take_if_header(line)
            return {}
        if not is_whole and len(cells) < len(self._columns):
            return {}
        self._has_rows = True
        return dict(zip(self._columns, cells, strict=False))

    def _split_record(self, line: str) -> list[str]:
        record = f"{self._open_record}{line}\n"
        cells = _raw_cells(record, self._delimiter)
        is_open = bool(cells) and cells[-1].endswith("\n")  # only quotes keep a line break in a cell
        self._open_record = record if is_open else ""
        if is_open:
            return []
        if self._delimiter == ";":  # as in R's `write.csv2`, which has decimal commas
            return [cell.strip().replace(",", ".") for cell in cells]
        return [cell.strip() for cell in cells]

    def _look_for_header(self, line: str) -> None:
        self._lines_without_header += 1
        if self._lines_without_header > FIRST_LINES or self._take_if_header(line):
            return
        _, cells = _split(line)
        if len(cells) == len(self._previous_cells) > 1 and not self.other_columns:
            for above, cell in zip(self._previous_cells, cells, strict=True):
                if above and as_number(above) is None and as_number(cell) is not None:
                    self.other_columns.append(above)
        self._previous_cells = cells

    def _take_if_header(self, line: str) -> bool:
        delimiter, columns = _split(line.removeprefix("#"))  # `numpy.savetxt` writes its header as a comment
        if not long_format_columns(columns) and not any(map(self._objective.may_be, columns)):
            return False
        if len(columns) == 1 and " " in columns[0]:  # a sentence
            return False
        # Among rows, a line of text is more often a note than another header.
        if self._has_rows and not any(name in self._columns for name in columns if name):
            return False
        self._columns = columns
        self._delimiter = delimiter
        return True


def _raw_cells(record: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([record], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # a cell is too long for a log's
        return []


def _split(line: str) -> tuple[str, list[str]]:
    """Returns the delimiter of a line that may be a header, and its cells."""
    delimiter = max(DELIMITERS, key=line.count)
    return delimiter, [cell.strip() for cell in _raw_cells(line, delimiter)]
