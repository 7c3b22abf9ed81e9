"""The curves that the page draws, each as a list of x and a list of y."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tuner.record.events import Evaluated, Logged, Measured
from tuner.record.ledger.segments import CURVES, LedgerReader
from tuner.record.run import Run
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord
from tuner.storage.store import Store

Curve = tuple[list[float], list[float]]

MAX_POINTS = 60  # of a curve among those of all trials
MAX_POINTS_ALONE = 400  # of one on its trial's own page


def unit_of_length(state: RunState) -> str:
    """Returns the counter of `Progress` against which a run's curves are drawn."""
    first = next(iter(state.trials.values()), None)
    length = (first and first.origin.loop.get("length")) or "epochs"
    for unit in ("epochs", "steps", "examples"):
        if unit.removesuffix("s") in length:
            return unit
    return "seconds"


def unit_name(run: Run) -> str:
    """Returns what an axis calls that counter. The epochs of a function or a command with no length are its reports."""
    unit = unit_of_length(run.state)
    counts_reports = unit == "epochs" and run.has_own_loop and not run.state.drivers[-1].loop.get("length")
    return "reports" if counts_reports else unit


def _thinned(points: list[tuple[float, float]], most: int) -> Curve:
    if len(points) > most:
        points = points[: -1 : math.ceil(len(points) / most)] + points[-1:]
    return [round(x, 4) for x, _ in points], [y for _, y in points]


def score_curves(trial: TrialRecord, unit: str, *, from_fork: bool = False) -> list[Curve]:
    """Returns the scores of each repeat that has any. With `from_fork`, they start where it left its parent's curve."""
    curves = []
    for repeat in trial.repeats:
        evaluations = repeat.evaluations[max(0, repeat.inherited - 1) if from_fork else 0 :]
        if points := [(event.at[unit], event.score) for event in evaluations if event.score is not None]:
            curves.append(_thinned(points, MAX_POINTS))
    return curves


def metric_curves(repeats: Sequence[Sequence[Measured]], unit: str) -> dict[str, list[Curve]]:
    """Returns the curves of each metric, given the measurements of each repeat."""
    curves = defaultdict(list)
    for measurements in repeats:
        points = defaultdict(list)
        for event in measurements:
            for name, value in (event.metrics or {}).items():
                if value is not None:
                    points[name].append((event.at[unit], value))
        for name, own in points.items():
            curves[name].append(_thinned(own, MAX_POINTS_ALONE))
    return curves


class TrainingLog:
    """Follows the metrics that a run's trials log between their evaluations."""

    def __init__(self, store: Store) -> None:
        self._reader = LedgerReader(store, CURVES)
        self._logged: dict[tuple[int, int, int], list[Logged]] = defaultdict(list)

    def of(self, trial: TrialRecord) -> list[list[Logged]]:
        """Returns what each repeat has logged since it was last wiped, without the steps that a resume replayed."""
        for event in self._reader.read():
            if isinstance(event, Logged):
                earlier = self._logged[event.trial, event.repeat, event.restarts]
                if not earlier or event.at.is_ahead_of(earlier[-1].at):
                    earlier.append(event)
        return [self._logged[trial.number, index, trial.times_wiped(index)] for index in range(len(trial.repeats))]


def _score_known_at(state: RunState, trial: TrialRecord, evaluation: Evaluated) -> float | None:
    """Returns the score that a trial could have won with, as of one of its evaluations."""
    if len(trial.repeats) == 1 and state.objective.use == "best" and not state.returns_other_scores:
        return evaluation.score
    evaluations = trial.repeats[-1].evaluations
    if trial.has_every_repeat and evaluations and evaluation is evaluations[-1]:
        return trial.score
    return None


def best_over_compute(state: RunState) -> dict[str, Any]:
    """Returns the `records` that trials set, each as the seconds of all training so far, the score and the trial."""
    moments = []
    for trial in state.trials.values():
        can_win = not trial.state.has_crashed and not state.unmet(trial)
        for repeat in trial.repeats:
            before = repeat.evaluations[repeat.inherited - 1].at["seconds"] if repeat.inherited else 0.0
            for evaluation in repeat.evaluations[repeat.inherited :]:
                score = _score_known_at(state, trial, evaluation) if can_win else None
                moments.append((evaluation.time, evaluation.at["seconds"] - before, score, trial.number))
                before = evaluation.at["seconds"]
    spent = 0.0
    records: list[tuple[float, float, int]] = []
    for _, seconds, score, number in sorted(moments, key=lambda moment: moment[0]):
        spent += seconds
        if score is not None and (not records or state.objective.is_better(score, than=records[-1][1])):
            records.append((spent, score, number))
    return {"records": records, "seconds": spent}
