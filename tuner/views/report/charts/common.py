"""The axes, marks and lines that the charts share."""

from __future__ import annotations

import html
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from tuner.core.objective import Objective
from tuner.core.states import TrialState
from tuner.record.state import RunState
from tuner.record.text import number_text, one_line, score_text, trained_text
from tuner.record.trials import TrialRecord
from tuner.views.model.trials import are_level

Chart = dict[str, Any]
Trace = dict[str, Any]
Axis = dict[str, Any]
Line = Sequence[tuple[Any, Any]]

MAX_LABEL = 80
CROWDED_TRIALS = 100  # from here on, lines are drawn fainter and bars have no outline
MAX_LINEAR_RATIO = 30  # between the largest loss and the smallest, beyond which the axis is logarithmic
# Each state has a shape of its own as well as a colour.
SYMBOLS = {
    TrialState.RUNNING: "triangle-right",
    TrialState.PAUSED: "square-open",
    TrialState.COMPLETED: "circle",
    TrialState.PLATEAUED: "diamond",
    TrialState.PRUNED: "circle-open",
    TrialState.DIVERGED: "x",
    TrialState.FAILED: "cross",
}


def label(text: object, most: int = MAX_LABEL) -> str:
    """Returns users' text as a label. Plotly reads a subset of HTML there."""
    return html.escape(one_line(text, most), quote=False)


def hover_text(trial: TrialRecord) -> str:
    """Returns the tooltip of a trial's mark, as Plotly's markup."""
    return f"{label(trial.label)}<br>{trial.state} at {trained_text(trial)}<br>score {score_text(trial.score)}"


def axis(title: str, **options: Any) -> Axis:
    """Returns the layout of a Plotly axis."""
    return {"title": {"text": label(title)}, **options}


def metric_axis(objective: Objective, values: Iterable[float | None]) -> Axis:
    """Returns an axis for a metric. It is logarithmic if a few exploded losses would flatten the rest."""
    known = [value for value in values if value is not None]
    low = min(known, default=0)
    high = max(known, default=0)
    if objective.mode == "min" and low > 0 and high > MAX_LINEAR_RATIO * low:
        return axis(objective.metric, type="log", **log_ticks(low, high))
    if low and are_level(low, high):
        return axis(objective.metric, type="linear", range=sorted([0.99 * low, 1.01 * low]))
    return axis(objective.metric, type="linear")


def log_ticks(low: float, high: float) -> Axis:
    """Returns a few round ticks for a logarithmic axis."""
    leads: tuple[int, ...] = (1, 2, 3, 5, 7)
    if high > 300 * low:
        leads = (1,)
    elif high > 10 * low:
        leads = (1, 3)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks = [float(f"{lead}e{power}") for power in powers[:: math.ceil(len(powers) / 7)] for lead in leads]
    return {"tickvals": ticks, "ticktext": [number_text(tick, 1) for tick in ticks]}


def by_state(trials: Iterable[TrialRecord]) -> list[tuple[TrialState, list[TrialRecord]]]:
    """Groups trials in the order of drawing, which puts those that trained furthest on top."""
    groups = defaultdict(list)
    for trial in trials:
        groups[trial.state].append(trial)
    return [(state, groups[state]) for state in reversed(TrialState) if state in groups]


def markers(trials: Sequence[TrialRecord], points: Line, name: str, marker: dict[str, Any], **options: Any) -> Trace:
    """Returns a mark for each trial, at its point."""
    return {
        "mode": "markers",
        "name": name,
        "legendgroup": name,
        "x": [x for x, _ in points],
        "y": [y for _, y in points],
        "marker": marker,
        "hovertext": [hover_text(trial) for trial in trials],
        "hoverinfo": "text",
        **options,
    }


def trial_markers(state: RunState, points: dict[int, tuple[Any, Any]], **options: Any) -> list[Trace]:
    """Returns marks that show how each trial ended. One that fails a condition gets a ring around its mark."""
    trials = [state.trials[number] for number in points]
    traces = []
    for ending, group in by_state(trials):
        marker = {"color": f"@{ending}", "symbol": SYMBOLS[ending], "size": 7}
        traces.append(markers(group, [points[trial.number] for trial in group], ending, marker, **options))
    if failing := [trial for trial in trials if trial.score is not None and state.unmet(trial)]:
        marker = {"color": "@diverged", "symbol": "circle-open", "size": 13}
        places = [points[trial.number] for trial in failing]
        traces.append(markers(failing, places, "fails a condition", marker, **options))
    return traces


def lines(series: Iterable[Line], colour: str, width: float, **options: Any) -> Trace:
    """Returns many lines as one trace, which keeps a thousand of them quick."""
    gap = (None, None)
    points = [point for line in series for point in (*line, gap)]
    return {
        "x": [x for x, _ in points],
        "y": [y for _, y in points],
        "mode": "lines",
        "line": {"color": colour, "width": width},
        "hoverinfo": "skip",
        "showlegend": False,
        **options,
    }
