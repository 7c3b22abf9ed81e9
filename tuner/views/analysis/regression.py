"""Gaussian process regression with a relevance for each parameter.

See Rasmussen and Williams 2006, "Gaussian Processes for Machine Learning", chapters 2 and 5.
"""

from __future__ import annotations

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

# The settings are the natural logs of three variances, and then of each parameter's inverse lengthscale.
SIGNAL, NOISE, ESTIMATE_NOISE = range(3)
_INITIAL_VARIANCES = np.log([1.0, 0.1, 0.1])
_QUIET_VARIANCES = np.log([3.0, 0.03, 0.03])
_VARIANCE_BOUNDS = [(-3.0, 5.0), (-9.0, 1.0), (-9.0, 1.0)]
_RELEVANCE_BOUNDS = (-6.0, 2.5)
SPARSITY = 1.0  # the rate of the exponential prior on relevances, which switches off the parameters that do not help
MAX_STEPS = 40
FEW_OBSERVATIONS = 60


def _matern(distances: np.ndarray) -> np.ndarray:
    """Returns the Matérn 5/2 kernel, for distances that are multiplied by the root of 5."""
    return np.asarray((1 + distances + distances**2 / 3) * np.exp(-distances))


class Regression:
    """Fits the kernel's settings to the data, and predicts other points.

    Args:
        features: A row for each observation, with values from 0 to 1.
        groups: For each feature, the index of the parameter whose relevance it takes.
        values: What was observed.
        estimated: For each observation, from 0 to 1, how much of it is an estimate. These may be noisier.
    """

    def __init__(self, features: np.ndarray, groups: np.ndarray, values: np.ndarray, estimated: np.ndarray) -> None:
        self._features = features
        self._groups = groups
        self._estimated = estimated
        self._mean = values.mean()
        self._scale = values.std() or 1.0
        self._values = (values - self._mean) / self._scale

        self._settings = self._fit_settings(count=groups.max() + 1)
        self._scaled = self._scale_features(features, self._settings)
        kernel = np.exp(self._settings[SIGNAL]) * _matern(cdist(self._scaled, self._scaled))
        self._weights = cho_solve(cho_factor(kernel + np.diag(self._noise(self._settings))), self._values)

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Returns the posterior mean at each row."""
        distances = cdist(self._scale_features(features, self._settings), self._scaled)
        standardized = np.exp(self._settings[SIGNAL]) * _matern(distances) @ self._weights
        return np.asarray(self._mean + self._scale * standardized)

    def _fit_settings(self, count: int) -> np.ndarray:
        starts = [np.concatenate([_INITIAL_VARIANCES, np.full(count, -0.5 * np.log(count))])]
        if len(self._values) < FEW_OBSERVATIONS:
            # With little data, the loss has several minima. So the best model of one parameter alone is a second start.
            alone = [np.concatenate([_QUIET_VARIANCES, np.where(is_on, 0.5, -3.0)]) for is_on in np.eye(count)]
            starts.append(min(alone, key=lambda settings: self._loss(settings)[0]))
        bounds = _VARIANCE_BOUNDS + [_RELEVANCE_BOUNDS] * count
        options = {"maxiter": MAX_STEPS, "ftol": 1e-5}
        fits = [minimize(self._loss, x, method="L-BFGS-B", jac=True, bounds=bounds, options=options) for x in starts]
        return np.asarray(min(fits, key=lambda fit: fit.fun).x)

    def _scale_features(self, features: np.ndarray, settings: np.ndarray) -> np.ndarray:
        relevances = np.exp(settings[len(_INITIAL_VARIANCES) :])
        return np.asarray(np.sqrt(5) * features * relevances[self._groups])

    def _noise(self, settings: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(settings[NOISE]) + np.exp(settings[ESTIMATE_NOISE]) * self._estimated)

    def _loss(self, settings: np.ndarray) -> tuple[float, np.ndarray]:
        """Returns the negative log posterior of the settings, and its gradient."""
        signal = np.exp(settings[SIGNAL])
        scaled = self._scale_features(self._features, settings)
        distances = cdist(scaled, scaled)
        kernel = signal * _matern(distances)
        factor = cho_factor(kernel + np.diag(self._noise(settings)), check_finite=False)
        inverse = cho_solve(factor, np.eye(len(kernel)), check_finite=False)
        weights = inverse @ self._values
        prior = SPARSITY * np.exp(settings[len(_INITIAL_VARIANCES) :])
        loss = self._values @ weights / 2 + np.log(factor[0].diagonal()).sum() + prior.sum()

        by_covariance = (inverse - np.outer(weights, weights)) / 2
        by_variances = [
            (by_covariance * kernel).sum(),
            np.exp(settings[NOISE]) * by_covariance.trace(),
            np.exp(settings[ESTIMATE_NOISE]) * by_covariance.diagonal() @ self._estimated,
        ]
        by_square = -by_covariance * signal * (1 + distances) * np.exp(-distances) / 3
        by_feature = 2 * (by_square.sum(1) @ scaled**2 - (scaled * (by_square @ scaled)).sum(0))
        return float(loss), np.concatenate([by_variances, np.bincount(self._groups, by_feature) + prior])
