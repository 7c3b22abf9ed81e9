"""The history as arrays, so that a decision's cost hardly grows with the number of trials."""

from __future__ import annotations

import math

import numpy as np

from tuner.methods.history import MAX_CURVE_POINTS, RANDOM_SOURCE, WARM_START_SOURCE, History, Observation
from tuner.methods.surrogate.encoding import Encoding

FINAL = MAX_CURVE_POINTS  # the column of a trial's final value, after those of its curve


class TrialTable:
    """A structured array with a row for each trial of a history, in the same order.

    In `time`, `value` and `reported_at`, the points that a trial has not reached are NaN. A crashed trial has none.
    """

    def __init__(self, history: History, encoding: Encoding) -> None:
        self._history = history
        self._encoding = encoding
        self._updates_read = 0
        self._row_of: dict[int, int] = {}
        fields = [
            ("number", int),
            ("position", float, (len(encoding.dimensions),)),
            ("features", float, (len(encoding.groups),)),
            ("is_random", bool),
            ("is_warm_start", bool),
            ("time", float, (FINAL + 1,)),  # logarithmic: 0 at the curve's first point, and 1 at the end
            ("value", float, (FINAL + 1,)),
            ("reported_at", float, (FINAL + 1,)),
            ("has_crashed", bool),
            ("is_finished", bool),
        ]
        self._rows = np.zeros(64, np.dtype(fields, align=True))
        self.version = 0  # rises whenever a trial, a point of a curve, a crash or an ending is added

    def read(self) -> np.ndarray:
        """Returns the rows as they are now."""
        updates = self._history.updates_since(self._updates_read)
        self._updates_read += len(updates)
        for trial in updates:
            if trial.number not in self._row_of:
                self._append(trial)
            self._update(self._rows[self._row_of[trial.number]], trial)
        return self._rows[: len(self._row_of)]

    def _append(self, trial: Observation) -> None:
        index = len(self._row_of)
        if index == len(self._rows):
            self._rows = np.concatenate([self._rows, np.zeros_like(self._rows)])
        self._row_of[trial.number] = index
        row = self._rows[index]
        row["number"] = trial.number
        row["position"] = self._encoding.row(trial.point)
        row["features"] = self._encoding.features(self._encoding.snap(row["position"][None]))[0]
        row["is_random"] = trial.source == RANDOM_SOURCE
        row["is_warm_start"] = trial.source == WARM_START_SOURCE

    def _update(self, row: np.void, trial: Observation) -> None:
        before = row.tobytes()
        points = np.full((FINAL + 1, 3), np.nan)
        if not trial.has_crashed:
            for column, point in enumerate(trial.curve):
                time = 1 - math.log(point.progress) / math.log(trial.curve[0].progress)
                points[column] = time, point.value, point.reported_at
            if trial.is_trained and trial.value is not None:
                points[FINAL] = 1, trial.value, trial.reported_at
        row["time"], row["value"], row["reported_at"] = points.T
        row["has_crashed"] = trial.has_crashed
        row["is_finished"] = trial.is_finished
        if row.tobytes() != before:
            self.version += 1
