"""Trials' rows as a table in plain text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tuner.record.text import one_line, params_text, score_text, size_text
from tuner.views.model.trials import TrialRow, TrialTable

GAP = "  "
MAX_NAME = 30  # characters of a trial's name or of a metric's


@dataclass(frozen=True)
class Column:
    """A heading, and a cell for each row."""

    heading: str
    cells: list[str]
    is_numeric: bool = False

    def padded(self) -> list[str]:
        texts = [one_line(self.heading, MAX_NAME), *self.cells]
        width = max(map(len, texts))
        pad = str.rjust if self.is_numeric else str.ljust
        return [pad(text, width) for text in texts]


def _columns(table: TrialTable, rows: Sequence[TrialRow]) -> list[Column]:
    columns = [
        Column("trial", [f"{row.number} {one_line(row.name or '', MAX_NAME)}".rstrip() for row in rows]),
        Column(table.metric, [score_text(row.score, row.spread) for row in rows], is_numeric=True),
    ]
    if table.is_confirmed:
        columns.append(Column("confirmed", [score_text(row.confirmed) for row in rows], is_numeric=True))
    for metric in table.further_metrics:
        columns.append(Column(metric, [score_text(row.metrics[metric]) for row in rows], is_numeric=True))
    columns.append(Column("state", [row.state for row in rows]))
    columns.append(Column("trained", [row.trained for row in rows], is_numeric=True))
    if any(row.peak_bytes for row in rows):
        peaks = [size_text(row.peak_bytes) if row.peak_bytes else "-" for row in rows]
        columns.append(Column("GPU memory", peaks, is_numeric=True))
    if any(row.note for row in rows):
        columns.append(Column("note", [row.note for row in rows]))
    return columns


def _fitted_values(values: Mapping[str, Any], room: int | None) -> str:
    """Returns as many whole values as fit into `room` characters, with a count of the others."""
    pairs = [params_text({key: value}) for key, value in values.items()]
    text = " ".join(pairs)
    while room is not None and len(text) > room and pairs:
        pairs.pop()
        text = " ".join([*pairs, f"+{len(values) - len(pairs)} more"])
    return text


def aligned_lines(columns: Sequence[Column], rows: Sequence[TrialRow], width: int | None = None) -> list[str]:
    """Returns a heading, and for each row a line with its cells and then its values.

    Values that do not fit into `width` characters are counted instead.
    """
    padded = [column.padded() for column in columns]
    heading, *starts = (GAP.join(cells) + GAP for cells in zip(*padded, strict=True))
    room = None if width is None else width - len(heading)
    lines = [f"{heading}values"]
    for start, row in zip(starts, rows, strict=True):
        line = start + _fitted_values(row.values, room)
        lines.append(line.rstrip())
    return lines


def table_lines(table: TrialTable, rows: Sequence[TrialRow], width: int | None = None) -> list[str]:
    """Returns these rows of the table as a leaderboard."""
    return aligned_lines(_columns(table, rows), rows, width)
