"""Predicts one number of a config, such as its size or its score in an earlier search."""

from __future__ import annotations

import numpy as np

from tuner.methods.surrogate.gaussian_process import Inputs, Kernel, Posterior, fit_kernel

MAX_POINTS = 120  # the cost grows with the cube of this
RIDGE = 0.02


class Regression:
    """A linear trend with a Gaussian process for the rest. The logarithm of a size or a time is nearly all trend.

    Args:
        groups: For each feature, its dimension.
        features: A row for each config. The process sees the first `MAX_POINTS`, and the trend sees all.
        values: The number to predict.
        progress: The share of its training after which each value was measured. Predictions are for the end.
        kernel: The kernel of an earlier fit, which saves fitting another.
        ridge: The penalty on the trend's slopes.
    """

    def __init__(
        self,
        groups: np.ndarray,
        features: np.ndarray,
        values: np.ndarray,
        progress: np.ndarray,
        kernel: Kernel | None = None,
        ridge: float = RIDGE,
    ) -> None:
        x = np.column_stack([features, np.log(progress)])
        self._centre = x.mean(axis=0)
        self._level = float(values.mean())
        x -= self._centre
        self._slopes = np.linalg.solve(x.T @ x + ridge * np.eye(x.shape[1]), x.T @ (values - self._level))
        residuals = (values - self._level - x @ self._slopes)[:MAX_POINTS]
        # With few points the trend fits anything, so small residuals do not show that it is right.
        self._scale = float(np.sqrt(residuals.var() + values.var() / len(values) ** 2)) or 1e-9
        inputs = Inputs(features[:MAX_POINTS], np.ones(len(residuals)), np.arange(len(residuals)))
        self.kernel = kernel or fit_kernel(groups, inputs, residuals / self._scale)
        self._posterior = Posterior(self.kernel, inputs, residuals / self._scale)

    def predict(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mean and the standard deviation for each row."""
        count = len(features)
        trend = self._level + (np.column_stack([features, np.zeros(count)]) - self._centre) @ self._slopes
        means, sds = self._posterior.predict(Inputs(features, np.ones(count), np.full(count, -1)))
        return trend + self._scale * means, self._scale * sds
