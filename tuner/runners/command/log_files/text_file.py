"""Follows one CSV or JSON Lines file, which its writer may append to or rewrite."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import BinaryIO

from tuner.core.files import file_stamp
from tuner.errors import TaskError
from tuner.runners.command.inbox import Message
from tuner.runners.command.log_files.new_rows import NewRows
from tuner.runners.command.log_files.rows import (
    COUNTER_COLUMN,
    FIRST_LINES,
    MetricMatcher,
    Table,
    as_message,
    as_number,
    json_cells,
)

CSV = "csv"
JSON_LINES = "jsonl"
JSON_LINES_ENDINGS = (".jsonl", ".ndjson")
ENDINGS = (".csv", ".tsv", ".json", ".log", ".txt", *JSON_LINES_ENDINGS)
CHUNK_BYTES = 1 << 18  # also the longest line that is read
COMPARED_BYTES = 4096  # at each end of a file, to tell whether it is one that was read before


def _open_without_following(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


class TextFile:
    """Reads a file's new rows, from the first one that has the objective.

    Args:
        path: The file.
        context: Its path as users see it.
        objective: Tells whether the file is of interest.
        names: Collects the names of its numbers.

    Attributes:
        is_log: Whether it has given the objective.
        is_behind: Whether there is more to read at once.
    """

    def __init__(self, path: str, context: str, objective: MetricMatcher, names: dict[str, None]) -> None:
        self._path = path
        self._context = context
        self._objective = objective
        self._names = names
        self._new_rows = NewRows(objective)
        self._stamp = (0, 0, 0)
        self._is_skipping = False
        self._has_scores = False
        self._unreadable = ""
        self._lone_object: Message | None = None
        self.is_log = False
        self.is_behind = False
        self._rewind()

    def skip_present_rows(self) -> None:
        """Reads the file as it is before the command starts, for its header and to know its rows again."""
        self._is_skipping = True
        self.read()
        while self.is_behind and self.is_log:
            self.read()
        if self.is_behind:
            self._skip_to_end()
        self._parse_last_line()
        self._lone_object = None
        self._new_rows.inherit()
        self._is_skipping = False

    def go_on_at(self, path: str, names: dict[str, None]) -> None:
        """Follows the same file for a later command, whose copy of the project has another path."""
        self._path = path
        names.update(self._names)
        self._names = names

    def read(self) -> list[Message]:
        """Returns the new rows among the next lines."""
        rows = []
        if self.is_behind or file_stamp(os.lstat(self._path)) != self._stamp:
            with open(self._path, "rb", opener=_open_without_following) as file:
                rows = self._parse(self._read_chunk(file))
        if not self.is_behind:
            rows += self._new_rows.at_end_of_file(is_final=False)
        return rows

    def finish(self) -> list[Message]:
        """Returns the rows that were held back, once everything has been read and nothing more can come."""
        return self._parse_last_line() + self._new_rows.at_end_of_file(is_final=True)

    def _rewind(self) -> None:
        self._offset = 0
        self._head = b""
        self._tail = b""
        self._unfinished = b""
        self._has_objective = False
        self._table = Table(self._objective)
        self._is_json_lines = self._path.lower().endswith(JSON_LINES_ENDINGS)
        self._lone_object = None
        self._new_rows.on_rewrite()

    def _skip_to_end(self) -> None:
        with open(self._path, "rb", opener=_open_without_following) as file:
            file.seek(-COMPARED_BYTES, os.SEEK_END)
            self._tail = file.read()
            self._offset = file.tell()
        self._unfinished = b""
        self.is_behind = False

    def _read_chunk(self, file: BinaryIO) -> bytes:
        status = os.fstat(file.fileno())
        has_grown = status.st_size > self._offset
        same_head = file.read(len(self._head)) == self._head
        file.seek(self._offset - len(self._tail))
        if not (has_grown and same_head and file.read(len(self._tail)) == self._tail):
            self._rewind()
            file.seek(0)
        # Reading no further than the version's size keeps a later append from looking like a rewrite.
        data = file.read(min(CHUNK_BYTES, status.st_size - self._offset))
        self._stamp = file_stamp(status)
        self._offset += len(data)
        self._head += data[: COMPARED_BYTES - len(self._head)]
        self._tail = (self._tail + data)[-COMPARED_BYTES:]
        self.is_behind = self._offset < status.st_size
        return data

    def _parse(self, data: bytes) -> list[Message]:
        data = self._unfinished + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._unfinished = data[end:][:CHUNK_BYTES]
        text = data[:end].decode("utf-8-sig", errors="replace")
        lines = text.replace("\r", "\n").split("\n")
        if not self._has_objective and not self._objective.may_be_in(text):
            del lines[2 * FIRST_LINES :]  # enough for a header and some names
        rows = []
        for line in filter(str.strip, lines):
            rows += self._parse_line(line)
        return rows

    def _parse_last_line(self) -> list[Message]:
        line = self._unfinished.decode("utf-8-sig", errors="replace")
        self._unfinished = b""
        if not line.strip():
            return []
        return self._parse_line(line, is_whole=False)

    def _parse_line(self, line: str, *, is_whole: bool = True) -> list[Message]:
        if line.startswith("{"):
            cells = json_cells(line)
            if not cells and is_whole and self._is_json_lines and f'"{self._objective.metric}"' in line:
                cells = {self._objective.metric: line}  # which is no number, so that the trial fails
            row = as_message(JSON_LINES, self._context, cells, self._objective)
            rows = list(self._unless_config(row, is_whole))
        elif cells := self._table.cells(line, is_whole=is_whole):
            rows = [as_message(CSV, self._context, cells, self._objective)]
        else:
            self._names.update(dict.fromkeys(self._table.other_columns))
            return []
        self._check_score(cells.get(self._objective.metric))
        new_rows = []
        for row in rows:
            names = dict.fromkeys(row.metrics or {})
            if not self._has_objective:
                self._names.update(names)
                self._has_objective = any(map(self._objective.may_be, names))
            if self._has_objective and names:
                self.is_log = True
                new_rows += self._new_rows.add(row)
        return new_rows

    def _check_score(self, cell: object) -> None:
        """Fails the trial rather than leave a gap in its curve. A cell without digits, such as `N/A`, has no score."""
        if self._is_skipping:
            return
        if as_number(cell) is not None:
            self._has_scores = True
        elif isinstance(cell, str) and any(map(str.isdigit, cell)):
            self._unreadable = cell
        if self._has_scores and self._unreadable:
            raise TaskError(
                f"{self._context} has {self._unreadable!r:.80} for {self._objective.metric}, which is not a number. "
                "Have the script write plain numbers such as 1234.5, in valid JSON or in rows that match the header."
            )

    def _unless_config(self, row: Message, is_whole: bool) -> Iterator[Message]:
        """Holds a file's first object back until a second follows, unless it is a line that counts steps."""
        if not row.metrics:
            return
        counts_steps = is_whole and any(map(COUNTER_COLUMN.fullmatch, row.metrics))
        if not (self._is_json_lines or self._lone_object or counts_steps):
            self._lone_object = row
            return
        self._is_json_lines = True
        if self._lone_object:
            yield self._lone_object
            self._lone_object = None
        yield row
