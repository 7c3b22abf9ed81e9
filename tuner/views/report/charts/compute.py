"""Charts of how a search went over time, and what it spent."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tuner.core.states import TrialState
from tuner.record.events import Evaluated
from tuner.record.state import RunState
from tuner.record.text import score_text
from tuner.record.trials import TrialRecord
from tuner.views.report.charts import common
from tuner.views.report.charts.common import Chart, Line, Trace

MAX_POINTS = 60  # of one curve
_PATTERNS = {TrialState.PRUNED: "/", TrialState.PLATEAUED: ".", TrialState.DIVERGED: "x", TrialState.FAILED: "+"}


@dataclass(frozen=True)
class _Moment:
    trial: TrialRecord
    evaluation: Evaluated
    seconds: float  # of training since the trial's evaluation before


def _moments(state: RunState) -> Iterator[_Moment]:
    for trial in state.trials.values():
        for repeat in trial.repeats:
            before = 0.0
            for evaluation in repeat.evaluations:
                yield _Moment(trial, evaluation, evaluation.at.seconds - before)
                before = evaluation.at.seconds


def _score_known_at(state: RunState, moment: _Moment) -> float | None:
    """Returns the score that a trial could have won with, as of one of its evaluations."""
    trial = moment.trial
    if trial.state.has_crashed or state.unmet(trial):
        return None
    if len(trial.repeats) == 1 and state.objective.use == "best" and not state.returns_other_scores:
        return moment.evaluation.score
    evaluations = trial.repeats[-1].evaluations
    if trial.has_every_repeat and evaluations and moment.evaluation is evaluations[-1]:
        return trial.score
    return None


def _time_unit(seconds: float) -> tuple[str, int]:
    if seconds > 7200:
        return "hours", 3600
    if seconds > 300:
        return "minutes", 60
    return "seconds", 1


def best_over_compute(state: RunState) -> Chart:
    """Returns the best score so far, against the training time of all trials."""
    spent = 0.0
    times: list[float] = []
    scores: list[float] = []
    texts: list[str] = []
    for moment in sorted(_moments(state), key=lambda moment: moment.evaluation.time):
        spent += moment.seconds
        score = _score_known_at(state, moment)
        if score is not None and (not scores or state.objective.is_better(score, than=scores[-1])):
            times.append(spent)
            scores.append(score)
            texts.append(f"{common.label(moment.trial.label)}: {score_text(score)}")
    unit, unit_seconds = _time_unit(spent)
    trace = {
        "x": [time / unit_seconds for time in [*times, spent]],
        "y": scores + scores[-1:],
        "hovertext": texts + texts[-1:],
        "hoverinfo": "text",
        "mode": "lines",
        "line": {"shape": "hv", "color": "@completed", "width": 2.5},
    }
    layout = {
        "xaxis": common.axis(f"{unit} of training, over all trials", rangemode="tozero"),
        "yaxis": common.metric_axis(state.objective, scores),
    }
    return {"data": [trace], "layout": layout}


def _unit_of_length(trial: TrialRecord) -> str:
    length = trial.origin.loop.get("length") or "epochs"
    for unit in ("epochs", "steps", "examples"):
        if unit.removesuffix("s") in length:
            return unit
    return "seconds"


def _curves(trial: TrialRecord, unit: str) -> list[Line]:
    """Returns each repeat's scores, thinned out."""
    curves: list[Line] = []
    for repeat in trial.repeats:
        scored = [evaluation for evaluation in repeat.evaluations if evaluation.score is not None]
        points = [(round(evaluation.at[unit], 4), evaluation.score) for evaluation in scored]
        if points:
            stride = math.ceil(len(points) / MAX_POINTS)
            curves.append(points[:-1:stride] + points[-1:])
    return curves


def learning_curves(state: RunState, winner: TrialRecord) -> Chart:
    """Returns every trial's scores over its training, coloured by how it ended."""
    unit = _unit_of_length(winner)
    curves = {trial.number: own for trial in state.trials.values() if (own := _curves(trial, unit))}
    data = []
    for ending, group in common.by_state(state.trials[number] for number in curves):
        series = (curve for trial in group for curve in curves[trial.number])
        data.append(common.lines(series, f"@{ending}", 1, opacity=0.55, legendgroup=ending))
    data += common.trial_markers(state, {number: own[-1][-1] for number, own in curves.items()})
    data.append(common.lines(curves.get(winner.number, []), "@ink", 2.5, name="winner", showlegend=True))
    scores = (score for own in curves.values() for curve in own for _, score in curve)
    layout = {"xaxis": common.axis(unit), "yaxis": common.metric_axis(state.objective, scores), "showlegend": True}
    return {"data": data, "layout": layout}


def _attempt_bars(ending: TrialState, trials: list[TrialRecord], *, is_outlined: bool) -> Trace:
    attempts = [attempt for trial in trials for attempt in trial.attempts]
    return {
        "type": "bar",
        "orientation": "h",
        "name": ending,
        "width": 0.7,
        "base": [round(attempt.since, 3) for attempt in attempts],
        "x": [round(attempt.seconds, 3) for attempt in attempts],
        "y": [attempt.slot for attempt in attempts],
        "hovertext": [common.hover_text(trial) for trial in trials for _ in trial.attempts],
        "hoverinfo": "text",
        "marker": {
            "color": f"@{ending}",
            "line": {"color": "@card", "width": int(is_outlined)},
            "pattern": {"shape": _PATTERNS.get(ending, ""), "size": 5},
        },
    }


def timeline(state: RunState) -> Chart:
    """Returns what each worker did, and when."""
    trials = state.all_trials()
    is_outlined = len(trials) < common.CROWDED_TRIALS
    data = [_attempt_bars(ending, group, is_outlined=is_outlined) for ending, group in common.by_state(trials)]
    slots = max((attempt.slot + 1 for trial in trials for attempt in trial.attempts), default=0)
    layout = {
        "xaxis": common.axis("seconds of searching"),
        "yaxis": common.axis("worker", dtick=max(1, slots // 12), autorange="reversed", showgrid=False),
        "barmode": "overlay",
        "showlegend": True,
        "height": min(520, 130 + 28 * slots),
    }
    return {"data": data, "layout": layout}
