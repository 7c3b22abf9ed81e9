"""Estimates what each trial would have scored, had it trained to its end.

A trial that was stopped early has a worse score for that alone. So its score is carried forward from one stopping point
to the next, by what the trials that trained on gained between the two.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tuner.core.objective import Objective
from tuner.core.states import TrialState
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord

MAX_STAGES = 8
MAX_STRETCH = 10  # by which one stage may widen or narrow the differences between trials
ROUNDING = 1e-9


@dataclass(frozen=True)
class FinalScore:
    """A score that is signed so that higher is better."""

    value: float
    has_diverged: bool = False


@dataclass(frozen=True)
class _Curve:
    """A trial's score so far at each of its evaluations. That of a trial that trained to its end goes on for ever."""

    positions: list[float]
    scores: list[float]

    @property
    def end(self) -> float:
        return self.positions[-1]

    def at(self, position: float) -> float:
        index = bisect_right(self.positions, position * (1 + ROUNDING)) - 1
        return self.scores[max(index, 0)]


def _curve_of(trial: TrialRecord, score: float, objective: Objective, counter: str) -> _Curve:
    repeat = trial.repeats[0]
    positions = []
    scores = []
    for evaluation, held in zip(repeat.evaluations, repeat.scores_so_far, strict=True):
        if held is not None:
            positions.append(evaluation.at[counter] if trial.is_open_ended else evaluation.at.fraction)
            scores.append(objective.signed(held))
    if repeat.ended or not scores:
        positions.append(math.inf)
        scores.append(objective.signed(score))
    return _Curve(positions, scores)


def _stretch(before: np.ndarray, after: np.ndarray) -> float:
    """Returns the factor by which the differences between trials grew, or nearly 1 if their order did not hold."""
    if len(before) < 3 or not before.std() or not after.std():
        return 1.0
    correlation = max(0.0, np.corrcoef(before, after)[0, 1])
    # A ratio of spreads, since noise would pull the slope of a regression towards zero.
    stretch = (after.std() / before.std()) ** (correlation**2)
    return float(np.clip(stretch, 1 / MAX_STRETCH, MAX_STRETCH))


def final_scores(state: RunState) -> dict[int, FinalScore]:
    """Returns an estimate for each trial that has a score, by its number. One that diverged counts as the worst."""
    counter = state.length.usual.counter if state.length.usual else "epochs"
    curves = {}
    for trial in state.trials.values():
        if trial.score is not None:
            curves[trial.number] = _curve_of(trial, trial.score, state.objective, counter)
    if not curves:
        return {}

    stops = sorted({curve.end for curve in curves.values()} - {math.inf})
    stops = stops[:: max(1, math.ceil(len(stops) / MAX_STAGES))]
    values = {number: curve.scores[-1] for number, curve in curves.items()}
    for start, end in pairwise([*stops, math.inf]):
        onward = [curve for curve in curves.values() if curve.end >= end]
        if not onward:
            break
        before = np.array([curve.at(start) for curve in onward])
        after = np.array([curve.at(end) for curve in onward])
        stretch = _stretch(before, after)
        shift = float(np.median(after - stretch * before))
        for number, curve in curves.items():
            if start <= curve.end < end:
                values[number] = curve.at(start)
            if curve.end < end:
                values[number] = stretch * values[number] + shift

    scores = {number: FinalScore(value) for number, value in values.items()}
    worst = FinalScore(min(values.values()), has_diverged=True)
    for trial in state.trials.values():
        if trial.state is TrialState.DIVERGED:
            scores[trial.number] = worst
    return dict(sorted(scores.items()))
