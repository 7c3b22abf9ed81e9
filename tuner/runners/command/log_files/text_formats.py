"""Parses the lines of a CSV or JSON Lines file into cells by name."""

from __future__ import annotations

import csv
import json
from typing import Any

from tuner.record.values import flattened
from tuner.runners.command.log_files.rows import GROUPED_NUMBER, Objective, as_number, long_format_columns

DELIMITERS = ",\t;|"
FIRST_LINES = 20  # in which a header is looked for, below comments and titles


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

    def __init__(self, objective: Objective) -> None:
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
        has_numbers = any(as_number(cell) is not None for cell in cells)
        is_too_long = any(cells[len(self._columns) :])
        if is_too_long and self._delimiter == "," and GROUPED_NUMBER.search(line) and not line.startswith("#"):
            return dict.fromkeys(self._columns, line)  # a comma within a number has shifted the cells
        if not has_numbers or line.startswith("#") or is_too_long:
            self._take_if_header(line)
            return {}
        if not is_whole and len(cells) < len(self._columns):
            return {}
        self._has_rows = True
        return dict(zip(self._columns, cells, strict=False))

    def _split_record(self, line: str) -> list[str]:
        record = self._open_record + line
        self._open_record = ""
        try:
            cells = next(csv.reader([record], delimiter=self._delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            if "unexpected end" in str(error):
                self._open_record = record + "\n"
                return []
            cells = _split(record, self._delimiter)
        if self._delimiter == ";":  # the locales that separate with semicolons write decimal commas
            return [cell.strip().replace(",", ".") for cell in cells]
        return [cell.strip() for cell in cells]

    def _look_for_header(self, line: str) -> None:
        self._lines_without_header += 1
        if self._lines_without_header > FIRST_LINES or self._take_if_header(line):
            return
        cells = _split(line, max(DELIMITERS, key=line.count))
        if len(cells) == len(self._previous_cells) > 1 and not self.other_columns:
            for above, cell in zip(self._previous_cells, cells, strict=True):
                if above and as_number(above) is None and as_number(cell) is not None:
                    self.other_columns.append(above)
        self._previous_cells = cells

    def _take_if_header(self, line: str) -> bool:
        delimiter = max(DELIMITERS, key=line.count)
        columns = _split(line.removeprefix("#"), delimiter)  # `numpy.savetxt` writes its header as a comment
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


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []
