"""What `tuner status` and `tuner best` print."""

from __future__ import annotations

import shlex
import shutil
import textwrap
from collections.abc import Iterable

from tuner.core.states import SearchState
from tuner.record.events import Numbers
from tuner.record.run import Run
from tuner.record.text import (
    MAX_LISTED,
    counted,
    counts_text,
    duration_text,
    numbers_text,
    one_line,
    params_text,
    printable,
    score_text,
)
from tuner.views.analysis.idle_cards import why_idle
from tuner.views.model.cards import card_text, gpu_hours_text
from tuner.views.model.population import schedule_of, schedule_unit
from tuner.views.model.run import RunSummary, RunView
from tuner.views.model.time_left import time_left_text
from tuner.views.model.trials import TrialTable
from tuner.views.terminal.table import Column, aligned_lines, table_lines


def _terminal_width() -> int | None:
    """Returns the terminal's width, or `COLUMNS`. It is None for a pipe or a file, which takes lines of any length."""
    return shutil.get_terminal_size(fallback=(0, 0)).columns or None


def _wrapped(sentences: Iterable[str], indent: str = "") -> list[str]:
    """Breaks lines between words, since the terminal would break them anywhere."""
    width = _terminal_width()
    if width is None:
        return [indent + sentence for sentence in sentences]
    wrapper = textwrap.TextWrapper(width, indent, indent, break_long_words=False, break_on_hyphens=False)
    return [line for sentence in sentences for line in wrapper.wrap(sentence)]


def _set_apart(lines: list[str]) -> list[str]:
    return ["", *lines] if lines else []


def _heading_lines(summary: RunSummary) -> list[str]:
    state = f"{one_line(summary.name)} is {printable(summary.state_text)}."
    time = duration_text(summary.seconds)
    if summary.seconds_left is not None:
        time += f", {time_left_text(summary.seconds_left)}"
    return _wrapped([state, f"{counts_text(summary.counts)} in {time}."])


def _card_lines(summary: RunSummary) -> list[str]:
    if not summary.cards:
        return []
    lines = [f"{gpu_hours_text(summary.gpu_hours)} on {counted(len(summary.cards), 'card')}."]
    lines += _wrapped(map(card_text, summary.cards[:MAX_LISTED]), indent="  ")
    if len(summary.cards) > MAX_LISTED:
        lines.append(f"  ... and {len(summary.cards) - MAX_LISTED:,} more")
    return lines


def _table_lines(table: TrialTable, top: int) -> list[str]:
    rows = table.leaders_and_running(top)
    if not rows:
        return []
    lines = table_lines(table, rows, _terminal_width())
    is_cut = lines != table_lines(table, rows)
    if hidden := len(table.state.trials) - len(rows):
        lines.append(f"... and {hidden:,} more")
    if is_cut:
        lines += _wrapped(["Some values do not fit here. `tuner status --csv` has them all."])
    return lines


def _failure_lines(view: RunView) -> list[str]:
    sentences = []
    for failure in view.failures[:MAX_LISTED]:
        trials = f"{counted(len(failure.trials), 'trial')} {failure.state} ({numbers_text(failure.trials)})"
        sentences.append(f"{trials}: {one_line(failure.reason, 300)}")
    return _wrapped(sentences)


def _advice_lines(view: RunView) -> list[str]:
    if view.summary.state is not SearchState.COMPLETED:  # the rest is about results, which are not final yet
        return _wrapped(filter(None, [why_idle(view.run.state)]))
    lines = []
    for advice in view.advice:
        lines += _wrapped([advice.text])
        if advice.command:
            lines.append(f"  {advice.command}")  # on one line, so that it can be copied
    return lines


def status_lines(run: Run, top: int) -> list[str]:
    """Returns the run's state, its best `top` trials, and what there is to say about them."""
    view = RunView(run)
    return [
        *_heading_lines(view.summary),
        *_set_apart(_table_lines(view.trials, top)),
        *_set_apart(_card_lines(view.summary)),
        *_set_apart(_wrapped(view.outcome)),
        *_set_apart(_failure_lines(view)),
        *_set_apart(_advice_lines(view)),
        *warning_lines(view.summary.warnings),
    ]


def outcome_lines(run: Run) -> list[str]:
    """Returns what there is to say about ties, the baseline, a confirmation, conditions and the Pareto front."""
    return _wrapped(RunView(run).outcome)


def warning_lines(warnings: list[str]) -> list[str]:
    """Returns what the safety net has found wrong, set apart by empty lines."""
    return [line for warning in warnings for line in ("", f"Warning: {printable(warning)}")]


def _results_text(table: TrialTable, score: str, metrics: Numbers) -> str:
    further = [f"{one_line(name)} {score_text(value)}" for name, value in metrics.items()]
    return ", ".join([f"{one_line(table.metric)} {score}", *further])


def winner_lines(run: Run) -> list[str]:
    """Returns the winner's score and values, and how to get its model if it left one."""
    from tuner.views.model.commands import model_commands, repeat_lines  # `tuner status` needs none of its imports

    table = TrialTable(run.state)
    winner = run.winner()
    row = table.row(winner)
    score = score_text(row.score, row.spread)
    if row.confirmed is not None:
        score = f"{score_text(row.confirmed)} on fresh seeds"
    lines = _wrapped([f"Best: {one_line(row.label)}, {_results_text(table, score, row.metrics)}"])
    if winner.current.ancestors:
        unit = schedule_unit(run.state)
        stages = [f"from {stage.at:g} {unit}: {params_text(stage.params)}" for stage in schedule_of(run.state, winner)]
        lines += _wrapped(stages, indent="  ")
    elif row.values:
        lines += _wrapped([params_text(row.values)], indent="  ")
    lines += repeat_lines(run, winner)
    if commands := model_commands(run, winner):
        lines.append(f"Export it:  {commands.export}")
        lines.append(f"Restore it: {commands.load}")
    return lines


def trial_lines(run: Run, number: int) -> list[str]:
    """Returns a trial's score, its further metrics and values, and the conditions that it breaks."""
    table = TrialTable(run.state)
    row = table.row(run.trial(number))
    model = table.row(run.model(number))
    lines = [f"{one_line(row.label)}: {_results_text(table, score_text(model.score), model.metrics)}"]
    if row.values:
        lines.append(f"  {params_text(row.values)}")
    return lines + [f"It does not meet {one_line(condition)}." for condition in model.unmet]


def front_lines(run: Run) -> list[str]:
    """Returns the Pareto front as a table, with the best score first."""
    table = TrialTable(run.state)
    front = run.state.front()
    further = [objective.metric for objective in run.state.tradeoffs.also]
    if not front:
        metrics = one_line(", ".join([table.metric, *further]))
        return [f"The front is empty: no trial meets the conditions and has all of {metrics}."]
    rows = [table.row(trial) for trial in front]
    columns = [
        Column("trial", [str(row.number) for row in rows]),
        Column(table.metric, [score_text(row.score) for row in rows]),
        *(Column(metric, [score_text(row.metrics[metric]) for row in rows]) for metric in further),
        Column("weights", ["kept" if run.state.best_weights(trial) else "-" for trial in front]),
    ]
    export = f"Export one: tuner best {shlex.quote(run.short_location)} --trial N --export DIR"
    return [*aligned_lines(columns, rows), export]
