"""What `auto` predicts of the metrics in `objective.also` and `objective.subject_to`."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr
from threadpoolctl import ThreadpoolController

from tuner.methods.history import MIN_RUNG_PROGRESS
from tuner.methods.surrogate.gaussian_process import Kernel
from tuner.methods.surrogate.model import Surrogate
from tuner.methods.surrogate.prediction import Prediction
from tuner.methods.surrogate.regression import MAX_POINTS, Regression
from tuner.methods.tradeoff_history import Window
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord

MIN_MEASURED = 3
REFIT_GROWTH = 1.5
UNMET_PENALTY = 10.0  # on the surrogate's scale, where scores have a standard deviation of about 1


@dataclass(frozen=True)
class _Model:
    """The prediction of one cost. `values` has each known trial's, as measured if it is over and predicted if not."""

    regression: Regression
    values: np.ndarray
    is_log: bool


@dataclass(frozen=True)
class KnownTrials:
    """The trials that have a score, with what is expected of each at its end."""

    numbers: np.ndarray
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
        self._threads = ThreadpoolController()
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
            with self._threads.limit(limits=1):
                self._known = self._fit(rows[~np.isnan(rows["value"]).all(axis=1)])
        return self._known

    def predict_costs(self, features: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns the mean and the sd of each config, for each column of `KnownTrials.costs`."""
        with self._threads.limit(limits=1):
            return [model.regression.predict(features) for model in self._costs]

    def feasible_chance(self, features: np.ndarray) -> np.ndarray:
        """Returns the chance that each config meets every condition (Gardner et al. 2014)."""
        chance = np.ones(len(features))
        with self._threads.limit(limits=1):
            for model in self._excesses:
                means, sds = model.regression.predict(features)
                chance *= ndtr(-means / sds)
        return chance

    def predict_trials(self) -> dict[int, Prediction]:
        """Returns the surrogate's predictions, each as its lead over the best feasible trial that costs no more."""
        predictions = self.surrogate.predict_trials()
        known = self.known_trials()
        if known is None:
            return predictions
        is_rival = (known.costs[None] <= known.costs[:, None]).all(axis=2) & known.is_feasible
        np.fill_diagonal(is_rival, False)
        leads = known.means - np.where(is_rival, known.means, known.means.min()).max(axis=1)
        leads -= UNMET_PENALTY * ~known.is_feasible
        best = max(prediction.mean for prediction in predictions.values())
        relative = {}
        for number, lead in zip(known.numbers.tolist(), leads.tolist(), strict=True):
            if prediction := predictions.get(number):
                sd = (best - prediction.mean) / prediction.shortfall if prediction.shortfall else 1
                relative[number] = replace(prediction, mean=lead, shortfall=max(0, -lead) / sd)
        return relative

    def _fit(self, rows: np.ndarray) -> KnownTrials | None:
        if len(rows) < MIN_MEASURED:
            return None
        state = self._state
        rows = rows[::-1]  # the latest say most about where the search is now
        trials = [state.trials[number] for number in rows["number"]]
        metrics = [trial.metrics for trial in trials]

        costs = []
        for objective in state.tradeoffs.also:
            values = np.array([each.get(objective.metric) for each in metrics], dtype=float)
            is_log = objective.mode == "min" and not (values <= 0).any()
            values = np.log(values) if is_log else -objective.sign * values
            costs.append(self._model(objective.metric, rows, trials, values, is_log=is_log))
        excesses = []
        for condition in state.tradeoffs.conditions:
            values = np.array([condition.excess(each) for each in metrics], dtype=float)
            excesses.append(self._model(str(condition), rows, trials, values, is_log=False))
        self._costs = [model for model in costs if model]
        self._excesses = [model for model in excesses if model]

        is_feasible = np.ones(len(rows), dtype=bool)
        for model in self._excesses:
            is_feasible &= model.values <= 0
        return KnownTrials(
            numbers=rows["number"],
            positions=rows["position"],
            means=self._score_means(rows),
            costs=np.array([model.values for model in self._costs]).reshape(-1, len(rows)).T,
            is_log=np.array([model.is_log for model in self._costs], dtype=bool),
            is_feasible=is_feasible,
        )

    def _score_means(self, rows: np.ndarray) -> np.ndarray:
        predictions = self.surrogate.predict_trials()
        means = np.array([predictions[n].mean if n in predictions else np.nan for n in rows["number"].tolist()])
        if (is_left_out := np.isnan(means)).any():
            means[is_left_out], _ = self.surrogate.predict(rows["features"][is_left_out])
        return means

    def _model(
        self, name: str, rows: np.ndarray, trials: list[TrialRecord], values: np.ndarray, *, is_log: bool
    ) -> _Model | None:
        is_measured = np.isfinite(values)
        count = min(int(is_measured.sum()), MAX_POINTS)
        if count < MIN_MEASURED:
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
