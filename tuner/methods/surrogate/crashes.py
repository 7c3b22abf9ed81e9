"""Predicts which configs run without a crash.

This is a Gaussian process classifier (Rasmussen and Williams 2006, chapter 3). It is kept apart from the model of
scores, as in Gelbart et al. 2014, "Bayesian Optimization with Unknown Constraints": if a crash counted as a bad score,
it would drag down the predictions next to it, and the best batch size or width is often the largest that fits.
"""

from __future__ import annotations

import numpy as np
from scipy.special import expit

from tuner.methods.surrogate.gaussian_process import Kernel, matern

# Memory grows as a product of sizes, which on log scales makes a flat boundary, so the linear term is the larger.
LINEAR_VARIANCE = 100.0
LOCAL_VARIANCE = 4.0
NEWTON_STEPS = 8


class CrashModel:
    """Fits the most probable log odds of success.

    Args:
        kernel: The kernel of the scores, whose length scales say which configs are alike.
        features: A row for each trial that has crashed or given a score.
        has_crashed: Which of those crashed.
    """

    def __init__(self, kernel: Kernel, features: np.ndarray, has_crashed: np.ndarray) -> None:
        self._kernel = kernel
        self._features = features
        covariance = self._covariance_with(features)
        log_odds = np.zeros(len(features))
        for _ in range(NEWTON_STEPS):
            chance = expit(log_odds)
            curvature = chance * (1 - chance)
            system = np.eye(len(features)) + curvature[:, None] * covariance
            self._weights = np.linalg.solve(system, curvature * log_odds + ~has_crashed - chance)
            log_odds = covariance @ self._weights

    def _covariance_with(self, features: np.ndarray) -> np.ndarray:
        linear = (features - 0.5) @ (self._features - 0.5).T
        local = matern(self._kernel.scaled(features), self._kernel.scaled(self._features))
        return np.asarray(1 + LINEAR_VARIANCE * linear + LOCAL_VARIANCE * local)

    def success_chance(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(expit(self._covariance_with(features) @ self._weights))
