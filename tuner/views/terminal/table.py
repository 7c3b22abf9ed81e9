"""A run's trials as a table: in plain text for people, and as rows for a spreadsheet or a DataFrame."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tuner.core.conditions import Condition
from tuner.core.states import TrialState
from tuner.record.state import RunState
from tuner.record.text import listed, one_line, params_text, score_text, trained_text
from tuner.record.trials import TrialRecord
from tuner.views.analysis.values import TrialValues

GAP = "  "
MAX_HEADING = 30
MAX_NAME = 24


@dataclass(frozen=True)
class _Column:
    heading: str
    cells: list[str]
    is_numeric: bool = False

    def padded(self) -> list[str]:
        texts = [one_line(self.heading, MAX_HEADING), *self.cells]
        width = max(map(len, texts))
        pad = str.rjust if self.is_numeric else str.ljust
        return [pad(text, width) for text in texts]


def leaders_and_running(state: RunState, top: int) -> list[TrialRecord]:
    """Returns the best trials, followed by as many again of those that are running."""
    ranked = state.ranked()
    running = [trial for trial in ranked[top:] if trial.state is TrialState.RUNNING]
    return ranked[:top] + running[:top]


def further_metrics(state: RunState) -> list[str]:
    """Returns the metrics of further objectives and of conditions."""
    return [metric for metric in state.tradeoffs.metrics if metric != state.objective.metric]


def confirmed_means(state: RunState) -> dict[int, float | None]:
    """Returns each finalist's mean on fresh seeds, by its number."""
    confirmation = state.confirmation
    if confirmation is None:
        return {}
    return {finalist.trial.number: finalist.mean for finalist in confirmation.finalists}


def marks(state: RunState) -> dict[int, str]:
    """Returns a few words for each trial that is on the Pareto front or cannot win, by its number."""
    found = {}
    if state.tradeoffs.also:
        found = {trial.number: "on the front" for trial in state.front()}
    for trial in state.trials.values():
        if trial.score is not None and (unmet := state.unmet(trial)):
            found[trial.number] = one_line(_why_unmet(trial, unmet))
        elif trial.passed_over:
            found[trial.number] = "has no model"
    return found


def _why_unmet(trial: TrialRecord, conditions: list[Condition]) -> str:
    metrics = trial.metrics
    names = dict.fromkeys(name for condition in conditions for name in condition.metrics)
    unknown = [name for name in names if metrics.get(name) is None]
    if unknown:
        return f"has no {listed(unknown)}"
    return f"breaks {listed(list(map(str, conditions)))}"


def _name(trial: TrialRecord) -> str:
    return f"{trial.number} {one_line(trial.name or '', MAX_NAME)}".rstrip()


def _columns(state: RunState, trials: list[TrialRecord], trained: Mapping[int, str]) -> list[_Column]:
    columns = [
        _Column("trial", [_name(trial) for trial in trials]),
        _Column(state.objective.metric, [score_text(trial.score, trial.spread) for trial in trials], is_numeric=True),
    ]
    if means := confirmed_means(state):
        columns.append(_Column("confirmed", [score_text(means.get(each.number)) for each in trials], is_numeric=True))
    for metric in further_metrics(state):
        columns.append(_Column(metric, [score_text(trial.metrics.get(metric)) for trial in trials], is_numeric=True))
    columns.append(_Column("state", [trial.state for trial in trials]))
    progress = [trained.get(trial.number) or trained_text(trial) for trial in trials]
    columns.append(_Column("trained", progress, is_numeric=True))
    notes = marks(state)
    if any(trial.number in notes for trial in trials):
        columns.append(_Column("note", [notes.get(trial.number, "") for trial in trials]))
    return columns


def fitted_values(values: Mapping[str, Any], room: int | None) -> str:
    """Returns as many whole values as fit into `room` characters, with a count of the others."""
    pairs = [params_text({key: value}) for key, value in values.items()]
    text = " ".join(pairs)
    while room is not None and len(text) > room and pairs:
        pairs.pop()
        text = " ".join([*pairs, f"+{len(values) - len(pairs)} more"])
    return text


def table_lines(
    state: RunState, trials: Iterable[TrialRecord], trained: Mapping[int, str] | None = None, width: int | None = None
) -> list[str]:
    """Returns a heading, and a line for each trial.

    Args:
        state: The run's record.
        trials: The trials to show, in order.
        trained: Newer figures for how far running trials have come, by their numbers.
        width: The most characters in a line. Values that do not fit are counted instead.
    """
    trials = list(trials)
    columns = [column.padded() for column in _columns(state, trials, trained or {})]
    heading, *starts = (GAP.join(cells) + GAP for cells in zip(*columns, strict=True))
    room = None
    if width is not None:
        room = width - len(heading)

    values = TrialValues(state)
    lines = [f"{heading}values"]
    for start, trial in zip(starts, trials, strict=True):
        line = start + fitted_values(values.shown(trial), room)
        lines.append(line.rstrip())
    return lines


def _own_columns(state: RunState) -> list[str]:
    """Returns the names of the columns that hold neither a parameter nor a metric."""
    columns = ["number", "name", "state", "reason", "score", "spread", "evaluations", "seconds"]
    if confirmed_means(state):
        columns.append("confirmed")
    if state.tradeoffs.also:
        columns.append("on_front")
    if state.tradeoffs.conditions:
        columns.append("meets_conditions")
    return columns


def _column_names(names: Iterable[str], taken: Collection[str], prefix: str) -> dict[str, str]:
    """Returns the column of each name, which is the name itself unless that is taken."""
    return {name: f"{prefix}.{name}" if name in taken else name for name in names}


def trial_rows(state: RunState) -> tuple[list[str], list[dict[str, Any]]]:
    """Returns the names of the columns, and a row for each trial with the best first."""
    values = TrialValues(state)
    own = _own_columns(state)
    keys = _column_names(values.keys, own, "params")
    metrics = _column_names(further_metrics(state), [*own, *keys], "metrics")
    means = confirmed_means(state)
    front = set()
    if state.tradeoffs.also:
        front = {trial.number for trial in state.front()}

    rows = []
    for trial in state.ranked():
        facts = {
            "number": trial.number,
            "name": trial.name,
            "state": str(trial.state),
            "reason": trial.reason,
            "score": trial.score,
            "spread": None if trial.state.has_crashed else trial.spread,
            "evaluations": len(trial.scores),
            "seconds": round(trial.spent("seconds"), 3),
            "confirmed": means.get(trial.number),
            "on_front": trial.number in front,
            "meets_conditions": not state.unmet(trial),
        }
        row = {column: facts[column] for column in own}
        row |= {column: trial.metrics.get(name) for name, column in metrics.items()}
        row |= {keys[key]: value for key, value in values.shown(trial).items()}
        rows.append(row)
    return [*own, *metrics.values(), *keys.values()], rows
