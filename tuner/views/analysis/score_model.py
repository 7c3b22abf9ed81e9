"""A model of the final score over a run's parameters. It is the Gaussian process that `auto` searches with."""

from __future__ import annotations

import math

import numpy as np
from scipy.optimize import minimize

from tuner.methods.surrogate.gaussian_process import (
    PRIORS,
    Inputs,
    Kernel,
    Posterior,
    log_prior,
    negative_log_likelihood,
)
from tuner.views.analysis.final_scores import FinalScore
from tuner.views.analysis.parameters import Parameter

MAX_TRIALS = 200  # the cost grows with their cube
FOLDS = 5
SAMPLES = 1024
WELL_EXPLAINED = 0.5  # of the variance of scores that the model was not fitted to


def _fully_trained(features: np.ndarray, trials: np.ndarray) -> Inputs:
    return Inputs(features, np.ones(len(features)), trials)


def _fit_sparse_kernel(groups: np.ndarray, inputs: Inputs, values: np.ndarray) -> Kernel:
    """Returns the most probable kernel, under an exponential prior on each inverse length scale.

    A search's own prior keeps every parameter somewhat relevant, so that it goes on exploring. This one switches off
    those that do not help, as in Eriksson and Jankowiak 2021, "Sparse Axis-Aligned Subspaces".
    """
    mean, sd = log_prior(groups)
    is_length_scale = np.arange(len(mean)) >= len(PRIORS)

    def negative_log_posterior(logs: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = negative_log_likelihood(Kernel(groups, logs), inputs, values)
        z = (logs - mean) / sd
        penalty = np.where(is_length_scale, np.exp(-logs), z**2 / 2)
        slope = np.where(is_length_scale, -np.exp(-logs), z / sd)
        return loss + penalty.sum(), gradient + slope

    bounds = np.column_stack([mean - 6, mean + 6])  # wide enough for a parameter to have no effect at all
    options = {"maxiter": 20, "ftol": 1e-4}
    result = minimize(negative_log_posterior, mean, method="L-BFGS-B", jac=True, bounds=bounds, options=options)
    return Kernel(groups, result.x)


class _Regression:
    """The process, fitted to standardized values."""

    def __init__(self, groups: np.ndarray, features: np.ndarray, values: np.ndarray) -> None:
        self._mean = values.mean()
        self._scale = values.std() or 1.0
        standardized = (values - self._mean) / self._scale
        inputs = _fully_trained(features, np.arange(len(values)))
        self._posterior = Posterior(_fit_sparse_kernel(groups, inputs, standardized), inputs, standardized)

    def predict(self, features: np.ndarray) -> np.ndarray:
        standardized, _ = self._posterior.predict(_fully_trained(features, np.full(len(features), -1)))
        return np.asarray(self._mean + self._scale * standardized)


class ScoreModel:
    """Predicts the final score of a config. A config is a row with a position for each parameter, or NaN if inactive.

    The position of an unordered choice is the index of its option.

    Attributes:
        rows: The config of each trial, by its number.
        explained: The share of the scores' variance that cross-validation predicted.
    """

    def __init__(self, parameters: list[Parameter], scores: dict[int, FinalScore]) -> None:
        self.parameters = parameters
        self.rows = _rows_of(parameters, list(scores))
        widths = [1 if parameter.is_ordered else len(parameter.options or ()) for parameter in parameters]
        self._groups = np.repeat(np.arange(len(parameters)), widths)

        numbers = list(scores)[:: math.ceil(len(scores) / MAX_TRIALS)]
        self._features = self._encode(np.array([self.rows[number] for number in numbers]))
        values = np.array([scores[number].value for number in numbers])
        values /= np.abs(values).max() or 1
        self.explained = self._cross_validate(values)
        if self.explained < WELL_EXPLAINED:  # as when a few exploded losses dwarf all the other differences
            compressed = _compressed(values)
            if (explained := self._cross_validate(compressed)) > self.explained:
                self.explained = explained
                values = compressed
        self._regression = _Regression(self._groups, self._features, values)

    def predict(self, rows: np.ndarray) -> np.ndarray:
        """Returns the score of each config, on a scale of the model's own on which higher is better."""
        return np.asarray(self._regression.predict(self._encode(rows)))

    def total_effects(self) -> np.ndarray:
        """Returns how much the score changes, as a mean square, when each parameter alone is drawn anew."""
        rng = np.random.default_rng(0)
        rows = self._draw(rng)
        redrawn = self._draw(rng)
        scores = self.predict(self._without_inactive(rows))
        effects = []
        for column in range(len(self.parameters)):
            changed = rows.copy()
            changed[:, column] = redrawn[:, column]
            effects.append(np.mean((self.predict(self._without_inactive(changed)) - scores) ** 2))
        return np.array(effects)

    def _cross_validate(self, values: np.ndarray) -> float:
        folds = np.arange(len(values)) % FOLDS
        predicted = np.empty(len(values))
        for fold in range(FOLDS):
            is_held_out = folds == fold
            regression = _Regression(self._groups, self._features[~is_held_out], values[~is_held_out])
            predicted[is_held_out] = regression.predict(self._features[is_held_out])
        return float(1 - np.mean((predicted - values) ** 2) / (values.var() or math.inf))

    def _encode(self, rows: np.ndarray) -> np.ndarray:
        """Gives an unordered choice a column for each option, and puts an inactive range in its middle."""
        columns = []
        for parameter, positions in zip(self.parameters, rows.T, strict=True):
            if parameter.is_ordered:
                columns.append(np.nan_to_num(positions, nan=0.5)[:, None])
            else:
                columns.append(0.5 * (positions[:, None] == np.arange(len(parameter.options or ()))))
        return np.hstack(columns)

    def _draw(self, rng: np.random.Generator) -> np.ndarray:
        tried = np.array(list(self.rows.values()))
        columns = []
        for parameter, positions in zip(self.parameters, tried.T, strict=True):
            distinct = np.unique(positions[~np.isnan(positions)])
            if parameter.options is None and len(distinct) > 2:
                columns.append(rng.uniform(distinct[0], distinct[-1], SAMPLES))
            else:
                columns.append(rng.choice(distinct, SAMPLES))
        return np.column_stack(columns)

    def _without_inactive(self, rows: np.ndarray) -> np.ndarray:
        columns = {parameter.id: column for column, parameter in enumerate(self.parameters)}
        active = rows.copy()
        for column, parameter in enumerate(self.parameters):
            for choice, branch in parameter.under.items():
                if choice in columns:
                    active[rows[:, columns[choice]] != branch, column] = np.nan
        return active


def _rows_of(parameters: list[Parameter], numbers: list[int]) -> dict[int, np.ndarray]:
    columns = []
    for parameter in parameters:
        values = [float(parameter.values.get(number, math.nan)) for number in numbers]
        columns.append(parameter.positions(values) if parameter.is_ordered else values)
    return dict(zip(numbers, np.column_stack(columns), strict=True))


def _compressed(values: np.ndarray) -> np.ndarray:
    """Returns scores in the same order, with the distance of the worst ones from the best on a logarithmic scale."""
    gaps = values.max() - values
    typical = np.median(gaps[gaps > 0]) if gaps.any() else 1
    return np.asarray(-np.log1p(gaps / typical))
