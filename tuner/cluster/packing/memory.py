"""Predicts how much of a card's memory a config takes, from the configs that have run."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

MARGIN = 1.1  # on every peak, for the allocator's fragments
KEPT_TRIALS = 200
LEAST_BYTES = 1 << 26  # below this, peaks differ by large factors that do not matter
# Standard deviations of the logarithm of a peak, as they are assumed until the data show them.
UNEXPLAINED = 0.02
BY_INTEGER = 0.5  # for a factor of e in it, since sizes and counts are integers
BY_FRACTION = 0.1  # likewise, since most of them are rates
BY_CHOICE = 0.3


def _features(params: Mapping[str, Any]) -> dict[str, float]:
    """Returns the terms of the regression, each scaled so that its coefficient has a standard normal prior."""
    features = {}
    for key, value in params.items():
        if type(value) in (int, float) and 0 < value < math.inf:
            features[key] = math.log(value) * (BY_INTEGER if isinstance(value, int) else BY_FRACTION)
        else:
            features[f"{key}={value!r}"] = BY_CHOICE
    return features


class MemoryModel:
    """A Bayesian regression of the peak on the values of a config, both as logarithms. All cards share it.

    A config that is unlike those seen gets a wide margin, which narrows as others show which values matter.
    """

    def __init__(self) -> None:
        self._seen: dict[int, tuple[dict[str, float], float]] = {}  # features and peak, by trial

    def observe(self, trial: int, params: Mapping[str, Any], peak: float) -> None:
        """Takes the most bytes that a trial has held so far."""
        features, known = self._seen.pop(trial, None) or (_features(params), LEAST_BYTES)
        self._seen[trial] = features, max(known, peak)
        if len(self._seen) > KEPT_TRIALS:
            del self._seen[next(iter(self._seen))]

    def seen_need(self, pick: Callable[[list[float]], float]) -> float:
        """Returns the bytes that a trial needs whose peak is picked from those seen, or 0 before any has been."""
        return MARGIN * pick([peak for _, peak in self._seen.values()] or [0])

    def need(self, trial: int, params: Mapping[str, Any], deviations: float = 2) -> float:
        """Returns the bytes to set aside for a trial, which are infinite before any has been seen.

        Args:
            trial: Its number. If it has run before, its own peak counts.
            params: Its values.
            deviations: How far above the prediction the margin reaches.
        """
        if trial in self._seen:
            return MARGIN * self._seen[trial][1]
        if not self._seen:
            return math.inf
        configs = [features for features, _ in self._seen.values()] + [_features(params)]
        names = sorted({name for features in configs for name in features})
        rows = np.array([[features.get(name, 0.0) for name in names] for features in configs])
        rows -= rows[:-1].mean(axis=0)
        seen, new = rows[:-1], rows[-1]
        peaks = np.log([peak for _, peak in self._seen.values()])
        centred = peaks - peaks.mean()
        noise = UNEXPLAINED**2
        for _ in range(2):  # the first fit shows how much the regression leaves unexplained
            covariance = np.linalg.inv(np.eye(len(names)) + seen.T @ seen / noise)
            coefficients = covariance @ seen.T @ centred / noise
            fitted = 1 + len(names) - np.trace(covariance)  # the degrees of freedom that the fit has used up
            noise = max(noise, np.sum((centred - seen @ coefficients) ** 2) / max(1, len(seen) - fitted))
        deviation = math.sqrt(new @ covariance @ new + noise)
        return MARGIN * float(np.exp(peaks.mean() + new @ coefficients + deviations * deviation))
