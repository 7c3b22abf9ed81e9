"""Charts of how the score depends on the parameters."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tuner.record.state import RunState
from tuner.views.analysis.final_scores import FinalScore
from tuner.views.analysis.parameters import Parameter
from tuner.views.report.charts import common
from tuner.views.report.charts.common import Axis, Chart, Line, Trace

MAX_AXIS_LABELS = 8
MAX_AXIS_LABEL = 22


def importance_bars(shares: dict[str, float]) -> Chart:
    """Returns a bar for each parameter's share. The shares come with the largest first."""
    trace = {
        "type": "bar",
        "orientation": "h",
        "x": list(shares.values()),
        "y": list(range(len(shares))),
        "marker": {"color": "@completed"},
        "hoverinfo": "skip",
        "text": [f"{share:.0%}" for share in shares.values()],
        "textposition": "outside",
        "cliponaxis": False,
    }
    names = {"tickvals": trace["y"], "ticktext": [f"{common.label(name)} " for name in shares]}
    layout = {
        "xaxis": {"visible": False, "range": [0, 1.1 * max(shares.values())]},
        "yaxis": {**names, "autorange": "reversed", "showgrid": False},
        "height": 30 + 26 * len(shares),
    }
    return {"data": [trace], "layout": layout}


def _ticks(parameter: Parameter) -> Axis:
    if parameter.options:
        return {
            "tickvals": list(range(len(parameter.options))),
            "ticktext": [common.label(option, MAX_AXIS_LABEL) for option in parameter.options],
            "range": [-0.5, len(parameter.options) - 0.5],
        }
    low = min(parameter.values.values())
    high = max(parameter.values.values())
    if parameter.is_log:
        return {"type": "log", **common.log_ticks(low, high)}
    if isinstance(low, int) and high - low < 8:
        return {"dtick": 1}
    return {}


def _shared_score_axis(state: RunState) -> Axis:
    """Returns an axis with one range for all parameters' charts, so that they can be compared."""
    scores = [trial.score for trial in state.trials.values() if trial.score is not None] or [0.0]
    axis = common.metric_axis(state.objective, scores)
    if axis["type"] == "log":
        scores = [math.log10(score) for score in scores]
    margin = 0.07 * (max(scores) - min(scores) or 1)
    return {**axis, "title": None, "range": [min(scores) - margin, max(scores) + margin]}


def score_against(state: RunState, parameter: Parameter) -> Chart:
    """Returns each trial's score against its value. Crashed trials have no score, so they sit in a strip below."""
    jitter = np.random.default_rng(0)
    scored = {}
    crashed = {}
    for number, x in parameter.values.items():
        if parameter.options:
            x += jitter.uniform(-0.18, 0.18)
        if state.trials[number].state.has_crashed:
            crashed[number] = (x, 0)
        else:
            scored[number] = (x, state.trials[number].score)
    layout: dict[str, Any] = {
        "xaxis": common.axis(parameter.label, **_ticks(parameter)),
        "yaxis": _shared_score_axis(state),
        "height": 230,
    }
    if crashed:
        layout["xaxis"] |= {"anchor": "y2"}
        layout["yaxis"] |= {"domain": [0.12, 1]}
        layout["yaxis2"] = {"domain": [0, 0.08], "visible": False, "range": [-1, 1]}
    data = common.trial_markers(state, scored) + common.trial_markers(state, crashed, yaxis="y2")
    return {"data": data, "layout": layout}


def _axis_labels(parameter: Parameter, x: int) -> list[dict[str, Any]]:
    """Returns labels for the options of a choice, or for the two ends of a range."""
    values = sorted(set(parameter.values.values()))
    stride = math.ceil(len(values) / MAX_AXIS_LABELS) if parameter.options else len(values) - 1
    values = values[::stride]
    labels = []
    for value, height in zip(values, parameter.positions(values), strict=True):
        text = common.label(parameter.text(value), MAX_AXIS_LABEL)
        shift = {0.0: -10, 1.0: 10}.get(height, 0)
        labels.append({"x": x, "y": height, "text": text, "yshift": shift, "showarrow": False, "bgcolor": "@card"})
    return labels


def _trial_lines(parameters: list[Parameter], numbers: list[int]) -> dict[int, Line]:
    lines: dict[int, list[tuple[int, float | None]]] = {number: [] for number in numbers}
    for x, parameter in enumerate(parameters):
        positions = [round(position, 3) for position in parameter.positions(parameter.values.values())]
        heights = dict(zip(parameter.values, positions, strict=True))
        for number, line in lines.items():
            line.append((x, heights.get(number)))
    return dict(lines)


def parallel_coordinates(state: RunState, parameters: list[Parameter], scores: dict[int, FinalScore]) -> Chart:
    """Returns a line for each trial. Plotly's own chart of this kind needs WebGL, and cannot skip an inactive value."""
    ranked = sorted(scores, key=lambda number: scores[number].value, reverse=True)
    lines = _trial_lines(parameters, ranked)

    def trace(name: str, numbers: list[int], colour: str, width: float, opacity: float) -> Trace:
        style = {"opacity": opacity, "mode": "lines+markers", "marker": {"size": 2 + width}}
        return common.lines((lines[number] for number in numbers), colour, width, name=name, showlegend=True, **style)

    fifth = max(1, len(ranked) // 5)
    faintness = 0.4 if len(ranked) >= common.CROWDED_TRIALS else 1
    data = [
        trace("the rest", ranked[fifth:], "@pruned", 1, 0.45 * faintness),
        trace("best fifth", ranked[:fifth], "@completed", 1.5, 0.8 * faintness),
    ]
    if (winner := state.winner()) and winner.number in lines:
        data.append(trace("winner", [winner.number], "@ink", 3, 1))
    layout = {
        "xaxis": {
            "tickvals": list(range(len(parameters))),
            "ticktext": [common.label(parameter.label) for parameter in parameters],
            "range": [-0.45, len(parameters) - 0.55],
            "gridcolor": "@muted",
        },
        "yaxis": {"visible": False, "range": [-0.12, 1.12]},
        "annotations": [label for x, parameter in enumerate(parameters) for label in _axis_labels(parameter, x)],
        "showlegend": True,
        "height": 380,
    }
    return {"data": data, "layout": layout}
