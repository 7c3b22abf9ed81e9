"""What `tuner status` and `tuner best` print: a run's trials for a terminal, a log or a spreadsheet."""

from __future__ import annotations

import csv
import json
import shutil
import textwrap
from collections.abc import Iterable
from typing import Any, TextIO

from tuner.core.states import SearchState
from tuner.planning.faults import by_cause
from tuner.record.run import Run
from tuner.record.state import RunState
from tuner.record.text import (
    counted,
    counts_text,
    duration_text,
    one_line,
    params_text,
    printable,
    score_text,
    trials_text,
)
from tuner.record.values import as_json
from tuner.views.analysis.values import TrialValues
from tuner.views.model.outcome import model_commands, outcome_sentences
from tuner.views.terminal import table

MAX_CAUSES = 5


def terminal_width() -> int | None:
    """Returns the terminal's width, or `COLUMNS`. It is None for a pipe or a file, which takes lines of any length."""
    return shutil.get_terminal_size(fallback=(0, 0)).columns or None


def _wrapped(sentences: Iterable[str], indent: str = "") -> list[str]:
    """Breaks lines between words, since the terminal would break them anywhere."""
    width = terminal_width()
    if width is None:
        return [indent + sentence for sentence in sentences]
    wrapper = textwrap.TextWrapper(width, indent, indent, break_long_words=False, break_on_hyphens=False)
    return [line for sentence in sentences for line in wrapper.wrap(sentence)]


def _set_apart(lines: list[str]) -> list[str]:
    return ["", *lines] if lines else []


def _heading_lines(run: Run) -> list[str]:
    state = run.state
    phase = str(run.phase)
    if state.ending and state.ending.reason != run.phase:
        phase += f": {printable(state.ending.reason)}"
    return _wrapped([f"{one_line(run.name)} is {phase}.", f"{counts_text(state)} in {duration_text(state.seconds)}."])


def _trial_lines(state: RunState, top: int) -> list[str]:
    if not state.trials:
        return []
    shown = table.leaders_and_running(state, top)
    lines = table.table_lines(state, shown, width=terminal_width())
    is_cut = lines != table.table_lines(state, shown)
    if hidden := len(state.trials) - len(shown):
        lines.append(f"... and {hidden:,} more")
    if is_cut:
        lines += _wrapped(["Some values do not fit here. `tuner status --csv` has them all."])
    return lines


def _failure_lines(state: RunState) -> list[str]:
    sentences = []
    for group in by_cause(state.trials.values())[:MAX_CAUSES]:
        first = group[0]
        sentences.append(
            f"{counted(len(group), 'trial')} {first.state} ({trials_text(group)}): {one_line(first.reason, 300)}"
        )
    return _wrapped(sentences)


def _advice_lines(run: Run) -> list[str]:
    if run.phase is not SearchState.COMPLETED:
        return []
    from tuner.views.analysis.advice import advice
    from tuner.views.analysis.summary import Analysis

    lines = []
    for each in advice(Analysis(run.state)):
        lines += _wrapped([each.text])
        if each.command:
            lines.append(f"  {each.command}")  # on one line, so that it can be copied
    return lines


def status_lines(run: Run, top: int) -> list[str]:
    """Returns the run's state, its best `top` trials, and what there is to say about them."""
    return [
        *_heading_lines(run),
        *_set_apart(_trial_lines(run.state, top)),
        *_set_apart(outcome_lines(run)),
        *_set_apart(_failure_lines(run.state)),
        *_set_apart(_advice_lines(run)),
        *warning_lines(run),
    ]


def outcome_lines(run: Run) -> list[str]:
    """Returns what there is to say about ties, the baseline, a confirmation, conditions and the Pareto front."""
    return _wrapped(outcome_sentences(run.state))


def warning_lines(run: Run) -> list[str]:
    """Returns what the safety net has found wrong, set apart by empty lines."""
    return [line for warning in run.warnings for line in ("", f"Warning: {printable(warning)}")]


def winner_lines(run: Run) -> list[str]:
    """Returns the winner's score and values, and how to get its model if it left one."""
    from tuner.views.model.commands import repeat_lines  # here, since `tuner status` needs none of what it imports

    state = run.state
    winner = run.winner()
    score = score_text(winner.score, winner.spread)
    if (mean := table.confirmed_means(state).get(winner.number)) is not None:
        score = f"{score_text(mean)} on fresh seeds"
    results = [f"{one_line(state.objective.metric)} {score}"]
    results += [f"{one_line(name)} {score_text(winner.metrics.get(name))}" for name in table.further_metrics(state)]
    lines = _wrapped([f"Best: {one_line(winner.label)}, {', '.join(results)}"])
    if values := TrialValues(state).shown(winner):
        lines += _wrapped([params_text(values)], indent="  ")
    lines += repeat_lines(run, winner)
    if commands := model_commands(run, winner):
        lines.append(f"Export it:  {commands.export}")
        lines.append(f"Restore it: {commands.load}")
    return lines


def _cell(value: Any) -> Any:
    """Returns a value for a CSV. A spreadsheet runs text that starts like a formula, unless an apostrophe is first."""
    value = as_json(value)
    if isinstance(value, dict | list):
        value = json.dumps(value)
    if not isinstance(value, str):
        return value
    text = printable(value)  # the CSV may go straight to a terminal
    if value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r")):
        return f"'{text}"
    return text


def write_csv(state: RunState, stream: TextIO) -> None:
    """Writes a row for each trial, with the best first."""
    columns, rows = table.trial_rows(state)
    writer = csv.writer(stream)
    writer.writerow(map(_cell, columns))
    for row in rows:
        writer.writerow(_cell(row.get(column)) for column in columns)
