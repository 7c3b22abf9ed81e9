"""Tells a log's new rows from those that it held before, however often the file is rewritten."""

from __future__ import annotations

from collections import Counter

from tuner.runners.command.inbox import Message
from tuner.runners.command.log_files.rows import COUNTER_COLUMN, MetricMatcher


class NewRows:
    """Passes each row on once.

    A row is known by its score, its step and its context, since a rewrite may add columns, change other cells and
    reorder the rows. The rows from before the command are left out only if the file keeps them all and adds more. A
    script that starts the file over may well write the very same rows again.
    """

    def __init__(self, objective: MetricMatcher) -> None:
        self._objective = objective
        self._given: Counter[int] = Counter()
        self._in_version: Counter[int] = Counter()  # the rows of the file since its latest rewrite
        self._inherited: Counter[int] = Counter()  # the rows from before the command
        self._undecided: list[Message] = []  # the rows of a file that had inherited ones and has been rewritten
        self._is_deciding = False
        self._lacked_rows = False

    def inherit(self) -> None:
        """Takes the rows so far as those from before the command."""
        self._inherited = self._in_version.copy()

    def on_rewrite(self) -> None:
        """Notes that the file's rows come again from the first."""
        self._in_version = Counter()
        self._undecided = []
        self._is_deciding = bool(self._inherited)

    def add(self, row: Message) -> list[Message]:
        """Takes the file's next row, and returns it if it is known to be new."""
        key = self._key(row)
        self._in_version[key] += 1
        if self._is_deciding:
            self._undecided.append(row)
            return []
        if self._in_version[key] <= self._given[key]:
            return []
        self._given[key] += 1
        self._inherited.clear()
        return [row]

    def at_end_of_file(self, *, is_final: bool) -> list[Message]:
        """Returns the new ones among the undecided rows, once it is clear what became of the inherited ones."""
        if not self._is_deciding:
            return []
        is_extended = self._inherited < self._in_version
        lacks_rows = not self._inherited <= self._in_version
        is_started_over = lacks_rows and self._lacked_rows  # a single look may fall in the middle of a rewrite
        self._lacked_rows = lacks_rows
        if not (is_extended or is_started_over or is_final):
            return []
        if not is_extended:
            self._given.clear()
        rows = self._undecided
        self._inherited.clear()
        self.on_rewrite()
        return [new_row for row in rows for new_row in self.add(row)]

    def _key(self, row: Message) -> int:
        cells = []
        for name, value in (row.metrics or {}).items():
            if self._objective.may_be(name) or COUNTER_COLUMN.fullmatch(name):
                cells.append((name, f"{value:.10g}"))  # `pandas.read_csv` changes a float's last digits
        return hash((row.context, frozenset(cells)))
