"""The data of a run's page."""

from __future__ import annotations

import math
from dataclasses import asdict
from functools import partial
from typing import Any

from tuner.core.states import TrialState
from tuner.record.confirmation import Confirmation
from tuner.record.state import RunState
from tuner.record.text import counted, duration_text, numbers_text, value_text
from tuner.record.trials import TrialRecord
from tuner.record.values import as_json
from tuner.views.model.cards import card_points, card_text, gpu_hours_text
from tuner.views.model.outcome import gain_over_baseline
from tuner.views.model.run import RunView
from tuner.views.model.runs import shown_state
from tuner.views.web.curves import best_over_compute, score_curves, unit_name, unit_of_length
from tuner.views.web.feed import LazyPart, Parts
from tuner.views.web.trial_parts import details_part, figure_parts

MAX_EXACT_INTEGER = 2**53 - 1  # in a browser


def _cell(value: Any) -> float | str:
    """Returns a number as it is, so that the page can sort and filter by it, and any other value as text."""
    if type(value) is int and abs(value) > MAX_EXACT_INTEGER:
        return str(value)
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return value
    return value_text(value)


def _savings_text(state: RunState) -> str:
    """Says how long training took, and what finishing the trials that were stopped early would have added."""
    seconds = state.spent["seconds"]
    took = f"Training took {duration_text(seconds)}."
    stopped = [trial for trial in state.trials.values() if trial.state in (TrialState.PRUNED, TrialState.PLATEAUED)]
    if not stopped:
        return took
    shares = ((trial, trial.progress) for trial in stopped if not trial.is_open_ended)
    saved = sum(trial.spent("seconds") * (1 / share - 1) for trial, share in shares if share)
    if not saved:
        return f"{took} {counted(len(stopped), 'trial')} stopped early."
    return (
        f"{took} Stopping trials early saved about {duration_text(saved)}, "
        f"or {saved / (saved + seconds):.0%} of what training them all to the end would have taken."
    )


def _finalists(confirmation: Confirmation) -> list[dict[str, Any]]:
    finalists = confirmation.ranked()
    finalists += [finalist for finalist in confirmation.finalists if finalist not in finalists]
    return [
        {
            "number": finalist.trial.number,
            "mean": finalist.mean,
            "interval": finalist.estimate and finalist.estimate.interval,
            "scores": finalist.scores,
            # The score of a trial that was stopped early is not comparable.
            "searched": finalist.trial.score if finalist.trial.state.is_trained else None,
        }
        for finalist in finalists
    ]


def _space_hints(state: RunState) -> list[tuple[str, str]]:
    """Returns each tuned key with its range or its options, for the form that adds a config."""
    hints: dict[str, list[str]] = {}  # several branches may set one key
    for dimension in state.space.values() if state.drivers else ():
        if "options" in dimension:
            hints.setdefault(dimension["label"], []).extend(map(value_text, dimension["options"]))
        elif "low" in dimension:
            ends = f"{value_text(dimension['low'])} to {value_text(dimension['high'])}"
            hints.setdefault(dimension["label"], []).append(ends)
    return [(key, ", ".join(dict.fromkeys(texts))) for key, texts in hints.items()]


def _empty_key_text(state: RunState) -> str:
    """Says what becomes of a key that an added config leaves out."""
    if state.has_optuna_objective:
        return "The sampler chooses a key that is left empty."
    if state.drivers and state.base:
        return "A key that is left empty has the base's value."
    return "A key that is left empty has the best trial's value, since there is no base."


def _layout_part(view: RunView) -> dict[str, Any]:
    """Returns what says how to read the trials' parts. It seldom changes."""
    state = view.run.state
    measured = (name for trial in state.trials.values() for name in trial.metrics if name != view.trials.metric)
    conditions = state.tradeoffs.conditions
    modes = {objective.metric: objective.mode for objective in state.tradeoffs.also}
    return {
        "objective": {"metric": state.objective.metric, "mode": state.objective.mode},
        "unit": unit_name(view.run),
        "keys": view.trials.keys,
        "metrics": list(dict.fromkeys([*view.trials.further_metrics, *measured])),
        "parameters": [
            {"label": parameter.label, "options": parameter.options, "is_log": parameter.is_log}
            for parameter in view.analysis.parameters
        ],
        "tradeoffs": [
            {
                "metric": metric,
                "mode": modes.get(metric),
                "bounds": [condition.bound for condition in conditions if list(condition.metrics) == [metric]],
            }
            for metric in view.trials.further_metrics
        ],
        "space": _space_hints(state),
        "empty_key": _empty_key_text(state),
    }


def _summary_part(view: RunView) -> dict[str, Any]:
    summary = view.summary
    state = view.run.state
    return {
        "state": shown_state(summary.state, summary.reason),
        "reason": None if summary.reason == summary.state else summary.reason,
        "is_stopping": state.is_stopping and view.run.is_live,
        "seconds": summary.seconds,
        "workers": 1 + max((held.slot for trial in state.all_trials() for held in trial.attempts), default=0),
        "gpu_hours": gpu_hours_text(summary.gpu_hours) if summary.cards else None,
        "winner": view.winner and view.winner.number,
        "gain": gain_over_baseline(state),
        "outcome": view.outcome,
        "notices": summary.damage + summary.warnings,
        "savings": _savings_text(state),
        **asdict(view.forecast),
    }


def _trial_parts(view: RunView, layout: dict[str, Any]) -> Parts:
    """Returns a part for each trial. Its `values`, `metrics` and `point` are in the order of the layout's lists."""
    run = view.run
    state = run.state
    unit = unit_of_length(state)
    keys = layout["keys"]
    metrics = layout["metrics"]
    parameters = view.analysis.parameters
    confirmation = state.confirmation
    confirmed = confirmation.ranked() if confirmation else []
    places = {finalist.trial.number: place for place, finalist in enumerate(confirmed)}
    branches = {branch.trial: branch for branch in view.population.branches} if view.population else {}

    def part_of(trial: TrialRecord) -> dict[str, Any]:
        row = view.trials.row(trial)
        measured = trial.metrics
        part = {
            "number": row.number,
            "label": row.label,
            "state": row.state,
            "score": row.score,
            "progress": row.progress and round(row.progress, 4),
            "evaluations": row.evaluations,
            "seconds": round(row.seconds, 3),
            # The page sorts by this, since a new leader would change the rank in every trial's part.
            "standing": [places.get(row.number, len(places)), *map(float, state.standing(trial))],
            "values": [_cell(row.values[key]) if key in row.values else None for key in keys],
            "metrics": [measured.get(name) for name in metrics],
            "point": [as_json(parameter.values.get(row.number)) for parameter in parameters],
            "curves": score_curves(trial, unit, from_fork=True),
            "attempts": [(held.slot, round(held.since, 3), round(held.seconds, 3)) for held in trial.attempts],
        }
        seldom = {
            "name": row.name,
            "reason": row.reason,
            "note": row.note or None,
            "spread": row.spread,
            "peak_bytes": row.peak_bytes,
            "confirmed": row.confirmed,
            "is_on_front": row.is_on_front or None,
            "is_unmet": bool(row.unmet) or None,
            "is_retraining": trial.is_retraining or None,
        }
        if branch := branches.get(row.number):
            part["branch"] = {"parent": branch.parent, "start": branch.start, "end": branch.end}
        return part | {key: value for key, value in seldom.items() if value is not None}

    # A part changes with its trial's events, with the end of a driver, and with these facts about the whole run.
    of_run = repr(
        [
            (run.id, len(state.drivers), state.length.usual, state.returns_other_scores, state.saves_other_scores),
            (keys, metrics, layout["parameters"]),
            confirmation and (places, [(finalist.trial.number, finalist.mean) for finalist in confirmation.finalists]),
        ]
    )
    front = view.trials.front
    parts = {}
    for trial in state.all_trials():
        stamp = (run.event_counts[trial.number], trial.state, trial.number in front, of_run)
        parts[f"trial/{trial.number}"] = LazyPart(stamp, partial(part_of, trial))
    return parts


def run_parts(view: RunView) -> Parts:
    """Returns all that the first view of a run needs."""
    state = view.run.state
    layout = _layout_part(view)
    winner = view.winner
    parts = {
        "layout": layout,
        "summary": _summary_part(view),
        "winner": winner and details_part(view, state.trial(winner.number)),
        "best": best_over_compute(state),
        "finalists": state.confirmation and _finalists(state.confirmation),
    }
    if population := view.population:
        stages = [{"trial": stage.trial, "at": stage.at} for stage in population.schedule]
        parts["population"] = {"unit": population.unit, "schedule": stages}
    for failure in view.failures:
        parts[f"failure/{failure.trials[0]}"] = asdict(failure) | {
            "count": len(failure.trials),
            "trials": numbers_text(failure.trials),
        }
    for card in view.summary.cards:
        points = [asdict(point) for point in card_points(state, card.key)]
        parts[f"card/{card.key}"] = {"label": card.label, "text": card_text(card), "points": points}
    return dict(as_json(parts)) | _trial_parts(view, layout)


def analysis_parts(view: RunView) -> Parts:
    """Returns what takes longer, and so follows the first view: importance, advice and the winner's figures."""
    state = view.run.state
    parts: Parts = {"advice": [asdict(piece) for piece in view.advice]}
    if not view.population:
        importance = view.analysis.importance
        parts["importance"] = {
            "shares": list(importance.shares.items()),
            "explained": importance.model and float(importance.model.explained),
            "why_unknown": importance.why_unknown,
        }
    if winner := state.winner():
        parts |= figure_parts(view.run, state.model_of(winner))
    return parts
