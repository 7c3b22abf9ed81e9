"""Charts that help to choose among the best trials: their trade-offs, and their scores on fresh seeds."""

from __future__ import annotations

from tuner.core.objective import Objective
from tuner.record.confirmation import Confirmation, Finalist
from tuner.record.state import RunState
from tuner.record.text import MAX_LISTED
from tuner.views.report.charts import common
from tuner.views.report.charts.common import Chart, Trace


def _front_trace(state: RunState, points: dict[int, tuple[float, float]], other: Objective) -> Trace:
    # From the best value of the other objective to the worst, so that the steps enclose what the front dominates.
    front = sorted(state.front(), key=lambda trial: other.sort_key(points[trial.number][0]))
    marker = {"color": "@ink", "symbol": "square-open", "size": 13}
    trace = common.markers(front, [points[trial.number] for trial in front], "Pareto front", marker)
    if len(state.tradeoffs.also) == 1:  # with more objectives, a line in this plane would mean nothing
        trace["mode"] += "+lines"
        trace["line"] = {"shape": "hv", "color": "@ink", "width": 1.5}
    if len(front) <= MAX_LISTED:
        trace["mode"] += "+text"
        trace["text"] = [str(trial.number) for trial in front]
        trace["textposition"] = "top left" if state.objective.mode == "max" else "bottom left"
        trace["cliponaxis"] = False
    return trace


def score_against_metric(state: RunState, metric: str) -> Chart:
    """Returns the score against a further objective, with the Pareto front, or against the metric of a condition."""
    points = {}
    for trial in state.trials.values():
        value = trial.metrics.get(metric)
        if trial.score is not None and value is not None:
            points[trial.number] = (value, trial.score)
    data = common.trial_markers(state, points)
    other = next((objective for objective in state.tradeoffs.also if objective.metric == metric), None)
    if other:
        data.append(_front_trace(state, points, other))

    bounds = [condition.bound for condition in state.tradeoffs.conditions if list(condition.metrics) == [metric]]
    style = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"color": "@diverged", "dash": "dash"}}
    layout = {
        "xaxis": common.metric_axis(other or Objective(metric, "min"), (x for x, _ in points.values())),
        "yaxis": common.metric_axis(state.objective, (y for _, y in points.values())),
        "shapes": [{**style, "x0": bound, "x1": bound} for bound in bounds],
        "showlegend": True,
        "height": 380,
    }
    return {"data": data, "layout": layout}


def _mean_trace(finalists: list[Finalist]) -> Trace:
    margins = []
    for finalist in finalists:
        estimate = finalist.estimate
        margins.append(estimate.interval[1] - estimate.mean if estimate and estimate.interval else 0)
    return {
        "name": "mean, with its interval",
        "mode": "markers",
        "x": [finalist.mean for finalist in finalists],
        "y": list(range(len(finalists))),
        "error_x": {"array": margins, "color": "@completed", "thickness": 2},
        "marker": {"color": "@completed", "size": 11},
        "hoverinfo": "x",
    }


def confirmed_scores(state: RunState, confirmation: Confirmation) -> Chart:
    """Returns a row for each finalist, with its score on each fresh seed and the score that it had in the search."""
    finalists = confirmation.ranked()
    finalists += [finalist for finalist in confirmation.finalists if finalist not in finalists]
    rows = list(range(len(finalists)))
    seeds = {
        "name": "a fresh seed",
        "mode": "markers",
        "x": [score for finalist in finalists for score in finalist.scores],
        "y": [row for row in rows for _ in confirmation.seeds],
        "marker": {"color": "@ink", "symbol": "line-ns-open", "size": 14},
        "hoverinfo": "x",
    }
    # The score of a trial that was stopped early is not comparable.
    searched = {row: finalist.trial for row, finalist in enumerate(finalists) if finalist.trial.state.is_trained}
    marker = {"color": "@paused", "symbol": "diamond-open", "size": 10}
    points = [(trial.score, row) for row, trial in searched.items()]
    in_search = common.markers(list(searched.values()), points, "in the search", marker)
    names = {"tickvals": rows, "ticktext": [f"{common.label(finalist.trial.label)} " for finalist in finalists]}
    layout = {
        "xaxis": common.axis(state.objective.metric),
        "yaxis": {**names, "range": [len(rows) - 0.5, -0.5], "showgrid": False},
        "showlegend": True,
        "height": 100 + 36 * len(rows),
    }
    return {"data": [in_search, seeds, _mean_trace(finalists)], "layout": layout}
