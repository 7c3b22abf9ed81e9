"""What `auto` predicts of the metrics in `objective.also` and `objective.subject_to`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from tuner.methods.history import MIN_RUNG_PROGRESS
from tuner.methods.surrogate.gaussian_process import Kernel
from tuner.methods.surrogate.model import MIN_SCORED_TRIALS, REFIT_GROWTH, Surrogate
from tuner.methods.surrogate.regression import MAX_POINTS, Regression
from tuner.methods.surrogate.window import Window
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord


@dataclass(frozen=True)
class _Model:
    """The prediction of one cost. `values` has each known trial's, as measured if it is over and predicted if not."""

    regression: Regression
    values: np.ndarray
    is_log: bool


@dataclass(frozen=True)
class KnownTrials:
    """The trials that have a score, with what is expected of each at its end."""

    positions: np.ndarray
    means: np.ndarray  # of the score, on the surrogate's scale
    costs: np.ndarray  # a column for each further objective, in which lower is better
    is_log: np.ndarray  # for each column, whether it is a logarithm
    is_feasible: np.ndarray


def _measured_at(trial: TrialRecord) -> float:
    scored = trial.repeats[0].scored
    return max(scored.at.fraction if scored else 0, MIN_RUNG_PROGRESS)


class TradeoffModel:
    """Adds a model of each further objective and of each condition to the surrogate of the score.

    Args:
        surrogate: Predicts the score.
        state: The run's record.
    """

    def __init__(self, surrogate: Surrogate, state: RunState) -> None:
        self.surrogate = surrogate
        self._state = state
        self._window = Window(state)
        self._version = -1
        self._known: KnownTrials | None = None
        self._costs: list[_Model] = []
        self._excesses: list[_Model] = []
        self._kernels: dict[str, tuple[int, Kernel]] = {}  # each with the number of points that it was fitted to

    def known_trials(self) -> KnownTrials | None:
        """Returns None until a few trials have a score."""
        rows = self.surrogate.table.read()
        if self._version != self.surrogate.table.version:
            self._version = self.surrogate.table.version
            rows = rows[self._window.places(rows["number"])]
            self._known = self._fit(rows[~np.isnan(rows["value"]).all(axis=1)])
        return self._known

    def predict_costs(self, features: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns the mean and the sd of each config, for each column of `KnownTrials.costs`."""
        return [model.regression.predict(features) for model in self._costs]

    def feasible_chance(self, features: np.ndarray) -> np.ndarray:
        """Returns the chance that each config meets every condition (Gardner et al. 2014)."""
        chance = np.ones(len(features))
        for model in self._excesses:
            means, sds = model.regression.predict(features)
            chance *= ndtr(-means / sds)
        return chance

    def _fit(self, rows: np.ndarray) -> KnownTrials | None:
        if len(rows) < MIN_SCORED_TRIALS:
            return None
        state = self._state
        rows = rows[::-1]  # the latest say most about where the search is now
        trials = [state.trials[number] for number in rows["number"]]
        metrics = [trial.metrics for trial in trials]

        costs = []
        for objective in state.tradeoffs.also:
            values = np.array([reported.get(objective.metric) for reported in metrics], dtype=float)
            is_log = objective.mode == "min" and not (values <= 0).any()
            values = np.log(values) if is_log else -objective.sign * values
            costs.append(self._model(objective.metric, rows, trials, values, is_log=is_log))
        excesses = []
        for condition in state.tradeoffs.conditions:
            values = np.array([condition.excess(reported) for reported in metrics], dtype=float)
            excesses.append(self._model(str(condition), rows, trials, values, is_log=False))
        self._costs = [model for model in costs if model]
        self._excesses = [model for model in excesses if model]

        is_feasible = np.ones(len(rows), dtype=bool)
        for model in self._excesses:
            is_feasible &= model.values <= 0
        return KnownTrials(
            positions=rows["position"],
            means=self.surrogate.predict_mean(rows["features"]),
            costs=np.array([model.values for model in self._costs]).reshape(-1, len(rows)).T,
            is_log=np.array([model.is_log for model in self._costs], dtype=bool),
            is_feasible=is_feasible,
        )

    def _model(
        self, name: str, rows: np.ndarray, trials: list[TrialRecord], values: np.ndarray, *, is_log: bool
    ) -> _Model | None:
        is_measured = np.isfinite(values)
        count = min(int(is_measured.sum()), MAX_POINTS)
        if count < MIN_SCORED_TRIALS:
            return None
        fitted_to, kernel = self._kernels.get(name, (0, None))
        if count >= REFIT_GROWTH * fitted_to:
            fitted_to = count
            kernel = None
        features = rows["features"]
        progress = np.array([_measured_at(trial) for trial in trials])
        groups = self.surrogate.encoding.groups
        regression = Regression(groups, features[is_measured], values[is_measured], progress[is_measured], kernel)
        self._kernels[name] = fitted_to, regression.kernel

        is_final = is_measured & np.array([trial.state.is_trained for trial in trials])
        predicted, _ = regression.predict(features)
        return _Model(regression, np.where(is_final, values, predicted), is_log)
