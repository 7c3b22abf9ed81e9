"""What `tuner list` and `tuner compare` print."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from tuner.record.text import counted, duration_text, first_few, one_line, score_text, size_text, value_text
from tuner.spec.files.writer import as_flow_yaml
from tuner.views.model.comparison import UNKNOWN_CODE, Comparison, Difference, other_files_text
from tuner.views.model.outcome import signed_text
from tuner.views.model.runs import DAMAGED, RunRow, shown_state
from tuner.views.model.time_left import time_left_text
from tuner.views.terminal.table import GAP, Column

ABSENT = "-"
MAX_CELL = 60  # characters
MAX_DIFF_LINES = 40  # of each file


def _progress_text(row: RunRow) -> str:
    if row.progress is None or row.progress == 1:
        return ""
    if row.seconds_left is None:
        return f"{row.progress:.0%}"
    return f"{row.progress:.0%}, {time_left_text(row.seconds_left)}"


def _gain_text(row: RunRow) -> str:
    return ABSENT if row.gain is None else signed_text(row.gain)


def _time_text(time: float | None) -> str:
    return ABSENT if time is None else f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M}"


def list_lines(rows: Sequence[RunRow]) -> list[str]:
    """Returns the runs as a table, followed by what is wrong with any of them."""
    columns = [
        Column("run", [one_line(row.name) for row in rows]),
        Column("state", [f"{shown_state(row.state, row.reason)} {_progress_text(row)}".rstrip() for row in rows]),
        Column("metric", [one_line(row.metric or ABSENT, MAX_CELL) for row in rows]),
        Column("best", [score_text(row.score) for row in rows], is_numeric=True),
        Column("vs baseline", [_gain_text(row) for row in rows], is_numeric=True),
        Column("trials", [f"{row.trials:,}" for row in rows], is_numeric=True),
        Column("disk", [size_text(row.bytes) for row in rows], is_numeric=True),
        Column("updated", [_time_text(row.updated) for row in rows]),
    ]
    lines = [GAP.join(cells).rstrip() for cells in zip(*(column.padded() for column in columns), strict=True)]
    lines += ["", f"{counted(len(rows), 'run')}, {size_text(sum(row.bytes for row in rows))}."]
    for row in rows:
        if row.state == DAMAGED or row.damage:
            lines.append(one_line(row.damage[0] if row.damage else row.reason, 600))
    return lines


def _winner_rows(comparison: Comparison) -> list[list[str]]:
    runs, winners = comparison.runs, comparison.winners
    rows = [
        ["state", *(shown_state(row.state, row.reason) for row in runs)],
        ["trials", *(f"{row.trials:,} in {duration_text(row.seconds)}" for row in runs)],
        ["winner", *(one_line(winner.label, MAX_CELL) if winner else ABSENT for winner in winners)],
    ]
    for metric in dict.fromkeys(row.metric for row in runs):
        rows.append([one_line(metric), *(score_text(row.score if row.metric == metric else None) for row in runs)])
    if any(winner and winner.confirmed is not None for winner in winners):
        rows.append(["confirmed", *(score_text(winner.confirmed if winner else None) for winner in winners)])
    rows.append(["vs baseline", *map(_gain_text, runs)])
    values = [winner.values if winner else {} for winner in winners]
    for key in dict.fromkeys(key for own in values for key in own):
        rows.append([one_line(key), *(value_text(own[key]) if key in own else ABSENT for own in values)])
    return rows


def _exact_text(value: Any) -> str:
    """Returns a value with all its digits, since rounding could hide the difference."""
    return one_line(as_flow_yaml(value), 10_000)


def _difference_rows(differences: Sequence[Difference]) -> list[list[str]]:
    rows = []
    for difference in differences:
        cells = zip(difference.values, difference.is_present, strict=True)
        texts = [_exact_text(value) if is_present else ABSENT for value, is_present in cells]
        short = [one_line(text, MAX_CELL) for text in texts]
        rows.append([one_line(difference.key), *(short if len(set(short)) == len(set(texts)) else texts)])
    return rows


def _diff_lines(comparison: Comparison, names: Sequence[str]) -> list[str]:
    lines = []
    for file in comparison.code:
        for index, (name, diff) in enumerate(zip(names, file.diffs, strict=True)):
            is_in_both = file.versions[0] and file.versions[index]
            if diff and is_in_both and diff not in file.diffs[:index]:
                body = diff.split("\n")[2:]
                lines += ["", f"--- {names[0]}: {one_line(file.path)}", f"+++ {name}: {one_line(file.path)}"]
                lines += body[:MAX_DIFF_LINES]
                if len(body) > MAX_DIFF_LINES:
                    lines.append(f"... and {counted(len(body) - MAX_DIFF_LINES, 'more line')}, which --json has")
    return lines


def comparison_lines(comparison: Comparison) -> list[str]:
    """Returns a column for each run, with its winner and all that differs, and then the changes to the code."""
    names = [one_line(row.name) for row in comparison.runs]
    if len(set(names)) < len(names):
        names = [one_line(row.location) for row in comparison.runs]
    code = [
        [one_line(file.path), *(f"version {version}" if version else ABSENT for version in file.versions)]
        for file in comparison.code
    ]
    sections = {
        "space": _difference_rows(comparison.space),
        "base": _difference_rows(comparison.base),
        "settings": _difference_rows(comparison.settings),
        "code": code,
        "environment": _difference_rows(comparison.environment),
    }
    table = [["", *names], *_winner_rows(comparison)]
    for title, rows in sections.items():
        if rows:
            table += [[""], [title.capitalize()], *([f"  {key}", *cells] for key, *cells in rows)]
    widths = [max(len(row[index]) for row in table if len(row) > 1) for index in range(1 + len(names))]
    lines = [GAP.join(map(str.ljust, row, widths)).rstrip() for row in table]
    same = [title for title, rows in sections.items() if not rows]
    if "code" in same and any(warning.startswith(UNKNOWN_CODE) for warning in comparison.warnings):
        same.remove("code")
    if same:
        lines += ["", f"The same in all: {first_few(same)}."]
    if other_files := other_files_text(comparison):
        lines += ["", other_files]
    return lines + _diff_lines(comparison, names)
