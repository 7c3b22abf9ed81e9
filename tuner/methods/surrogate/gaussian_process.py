"""A Gaussian process over configs and training time, which learns from unfinished learning curves.

The notation follows Rasmussen and Williams 2006, "Gaussian Processes for Machine Learning". Time is an input as in
Swersky et al. 2014, "Freeze-Thaw Bayesian Optimization".
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy.linalg import cho_solve, cholesky, lapack, solve_triangular
from scipy.optimize import minimize
from threadpoolctl import ThreadpoolController

# Each hyperparameter has a log-normal prior: its median, and the standard deviation of its logarithm.
PRIORS = {
    "signal_variance": (1.0, 1.0),
    "time_scale": (1.5, 0.5),
    "trial_variance": (0.1, 1.0),
    "noise_variance": (0.02, 1.0),
}
# The median is multiplied by the root of the dimension, since distances grow like that (Hvarfner et al. 2024,
# "Vanilla Bayesian Optimization Performs Great in High Dimensions").
LENGTH_SCALE_PRIOR = (0.3, 0.8)
MAX_MEDIAN_LENGTH_SCALE = 0.85  # beyond this, a few results seem to settle a whole range
MAX_LOG_DEVIATION = 4  # of a hyperparameter from its prior's median
MAX_FIT_EVALUATIONS = 10
JITTER = 1e-6

_thread_pools = cache(ThreadpoolController)  # finding the libraries takes milliseconds


def one_thread() -> AbstractContextManager[object]:
    """Keeps linear algebra on one thread, since the matrices are small and the other cores are training."""
    limiter: AbstractContextManager[object] = _thread_pools().limit(limits=1)
    return limiter


def matern_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns the distance from each row of `a` to each row of `b`, times the square root of 5."""
    squared = a @ (-10 * b.T)
    squared += 5 * (a * a).sum(axis=1)[:, None]
    squared += 5 * (b * b).sum(axis=1)
    return np.asarray(np.sqrt(np.maximum(squared, 0)))


def matern(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns the correlation of each row of `a` with each row of `b`. Both are in units of the length scales."""
    r = matern_distances(a, b)
    return np.asarray((1 + r * (1 + r / 3)) * np.exp(-r))


@dataclass(frozen=True)
class Inputs:
    """The places at which the process is observed or asked, one in each row."""

    features: np.ndarray  # each from 0 to 1
    time: np.ndarray  # 0 at a curve's first point and 1 at its end
    trial: np.ndarray  # equal for the points of one curve; negative for a config that has not run

    def __add__(self, other: Inputs) -> Inputs:
        return Inputs(
            np.vstack([self.features, other.features]),
            np.concatenate([self.time, other.time]),
            np.concatenate([self.trial, other.trial]),
        )


class Kernel:
    """The covariance of two scores.

    A Matérn kernel over configs, with a length scale for each dimension, is added to each trial's own variance. Their
    sum is multiplied by a squared-exponential kernel over time. A level and a rise over time are shared by all curves.

    Args:
        groups: For each feature, the dimension whose length scale it takes.
        logs: The logarithms of the hyperparameters in PRIORS, and then of the length scales.
    """

    def __init__(self, groups: np.ndarray, logs: np.ndarray) -> None:
        self.groups = groups
        self.logs = logs
        values = np.exp(logs)
        self.signal_variance = values[0]
        self.time_scale = values[1]
        self.trial_variance = values[2]
        self.noise_variance = values[3]
        self.length_scales = values[len(PRIORS) :][groups]

    def scaled(self, features: np.ndarray) -> np.ndarray:
        """Returns the features in units of their length scales."""
        return np.asarray((features - 0.5) / self.length_scales)

    def covariance(self, a: Inputs, b: Inputs) -> np.ndarray:
        """Returns the covariance of each row of `a` with each row of `b`, without the noise."""
        result = self.signal_variance * matern(self.scaled(a.features), self.scaled(b.features))
        result += self.trial_variance * (a.trial[:, None] == b.trial)
        times, which = np.unique(b.time, return_inverse=True)  # there are few, which saves most of the exponentials
        result *= np.exp(-(((a.time[:, None] - times) / self.time_scale) ** 2) / 2)[:, which]
        result += 1 + np.outer(a.time, b.time)
        return np.asarray(result)

    def variance(self, inputs: Inputs) -> np.ndarray:
        """Returns the diagonal of `covariance(inputs, inputs)`."""
        return np.asarray(self.signal_variance + self.trial_variance + 1 + inputs.time**2)

    def noisy_factor(self, covariance: np.ndarray) -> np.ndarray:
        """Adds the noise to `covariance`, in place, and returns its lower Cholesky factor."""
        covariance[np.diag_indices_from(covariance)] += self.noise_variance + JITTER
        return np.asarray(cholesky(covariance, lower=True, check_finite=False))


def log_prior(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean and the standard deviation of each hyperparameter's logarithm."""
    dimensions = int(groups.max(initial=-1)) + 1
    median, sd = LENGTH_SCALE_PRIOR
    length_scale = (min(median * np.sqrt(max(dimensions, 2)), MAX_MEDIAN_LENGTH_SCALE), sd)
    medians, sds = np.array([*PRIORS.values(), *[length_scale] * dimensions]).T
    return np.log(medians), sds


def negative_log_likelihood(kernel: Kernel, inputs: Inputs, values: np.ndarray) -> tuple[float, np.ndarray]:
    """Returns the negative log marginal likelihood, up to a constant, and its gradient by `kernel.logs`."""
    x = kernel.scaled(inputs.features)
    r = matern_distances(x, x)
    squared_lag = ((inputs.time[:, None] - inputs.time) / kernel.time_scale) ** 2
    over_time = np.exp(-squared_lag / 2)
    decay = kernel.signal_variance * np.exp(-r) * over_time
    signal = decay * (1 + r * (1 + r / 3))
    own = kernel.trial_variance * over_time * (inputs.trial[:, None] == inputs.trial)
    of_configs = signal + own

    factor = kernel.noisy_factor(of_configs + 1 + np.outer(inputs.time, inputs.time))
    inverse = lapack.dpotri(factor, lower=1)[0]
    inverse += np.tril(inverse, -1).T  # LAPACK fills one triangle
    weights = inverse @ values
    loss = values @ weights / 2 + np.log(factor.diagonal()).sum()

    # Equation 5.9: each derivative is the sum of `slope` times the derivative of the covariance matrix.
    slope = (inverse - np.outer(weights, weights)) / 2
    by_priors = [
        np.vdot(slope, signal),
        np.vdot(slope, of_configs * squared_lag),
        np.vdot(slope, own),
        kernel.noise_variance * slope.trace(),
    ]
    pull = slope * decay * (1 + r) * (5 / 3)
    by_feature = 2 * (pull.sum(axis=1) @ (x * x) - (x * (pull @ x)).sum(axis=0))
    return float(loss), np.concatenate([by_priors, np.bincount(kernel.groups, by_feature)])


def fit_kernel(groups: np.ndarray, inputs: Inputs, values: np.ndarray) -> Kernel:
    """Returns the kernel with the most probable hyperparameters.

    The fit always starts from the prior, so that its result depends on the data alone and not on earlier fits.
    """
    mean, sd = log_prior(groups)

    def negative_log_posterior(logs: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = negative_log_likelihood(Kernel(groups, logs), inputs, values)
        z = (logs - mean) / sd
        return loss + z @ z / 2, gradient + z / sd

    bounds = np.column_stack([mean - MAX_LOG_DEVIATION, mean + MAX_LOG_DEVIATION])
    options = {"maxfun": MAX_FIT_EVALUATIONS, "maxiter": MAX_FIT_EVALUATIONS - 1}
    result = minimize(negative_log_posterior, mean, method="L-BFGS-B", jac=True, bounds=bounds, options=options)
    return Kernel(groups, result.x)


class Posterior:
    """The process, given some observations.

    Args:
        kernel: The prior covariance.
        inputs: Where it was observed. Rows beyond the last of `values` have no value: they leave the mean alone, and
            shrink the variance around them so that the next suggestion goes elsewhere (Desautels et al. 2014).
        values: What was observed.
    """

    def __init__(self, kernel: Kernel, inputs: Inputs, values: np.ndarray) -> None:
        self.kernel = kernel
        self._inputs = inputs
        self._values = values
        self._factor = kernel.noisy_factor(kernel.covariance(inputs, inputs))

    @cached_property
    def _weights(self) -> np.ndarray:
        known = len(self._values)
        return np.asarray(cho_solve((self._factor[:known, :known], True), self._values, check_finite=False))

    def mean(self, inputs: Inputs) -> np.ndarray:
        """Returns the posterior mean at each row, which is cheaper than `predict`."""
        return np.asarray(self._weights @ self.kernel.covariance(self._inputs, inputs)[: len(self._values)])

    def predict(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """Returns the posterior mean and standard deviation at each row."""
        cross = self.kernel.covariance(self._inputs, inputs)
        explained = solve_triangular(self._factor, cross, lower=True, check_finite=False)
        variance = self.kernel.variance(inputs) - (explained * explained).sum(axis=0)
        return self._weights @ cross[: len(self._values)], np.sqrt(np.maximum(variance, 1e-9))
