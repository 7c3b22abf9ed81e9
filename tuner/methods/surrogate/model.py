"""What `auto` predicts of a config: its final score, and its chance of running at all."""

from __future__ import annotations

import math

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import ndtri

from tuner.methods.history import History
from tuner.methods.surrogate.crashes import CrashModel
from tuner.methods.surrogate.encoding import Encoding
from tuner.methods.surrogate.gaussian_process import Inputs, Kernel, Posterior, fit_kernel, log_prior
from tuner.methods.surrogate.table import TrialTable

# The cost grows with the cube of these three.
MAX_POINTS = 150
MAX_PENDING = 30
MAX_CRASH_TRIALS = 100
MIN_SCORED_TRIALS = 3  # before a model is followed
MIN_POINTS_TO_FIT = 8
REFIT_GROWTH = 1.3  # a kernel is fitted again once there are this many times as many points
CLIPPED_SHARE = 0.15  # of the values, the worst
NEAR_COPY_SHARE = 0.25  # of the spacing of an even grid with as many points as there are trials


def normal_scores(values: np.ndarray) -> np.ndarray:
    """Maps values to a standard normal by their ranks, so that no scale matters (Salinas et al. 2020)."""
    ordered = np.sort(values)  # scipy.stats would rank them too, but takes a second to import
    places = (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / (2 * len(values))
    return np.asarray(ndtri(places))


def warp(values: np.ndarray) -> np.ndarray:
    """Maps values to about a standard normal, by the mean of their standardised ranks and sizes.

    Ranks tell the best few apart whatever the metric's scale, and sizes say how large a gain may be left. The worst
    values are clipped, since one exploded loss would flatten all the rest.
    """
    floor = np.sort(values)[int(CLIPPED_SHARE * len(values))]
    clipped = np.maximum(values, floor)
    clipped /= np.abs(clipped).max() or 1  # or the squares could overflow
    standardised = (clipped - clipped.mean()) / (clipped.std() or 1)
    return np.asarray((normal_scores(values) + standardised) / 2)


def _thin_out(trials: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Keeps at most MAX_POINTS: those of the best trials, of the latest, and of some from all over the search."""
    points = is_known.sum(axis=1)
    if points.sum() <= MAX_POINTS:
        return is_known
    seen = np.flatnonzero(points)
    best_values = np.where(is_known, trials["value"], -np.inf).max(axis=1)
    best = seen[np.argsort(-best_values[seen], kind="stable")[: MAX_POINTS // 10]]
    latest = seen[::-1][:MAX_POINTS]
    spread = seen[:: max(1, 4 * len(seen) // MAX_POINTS)]  # so that regions which the search has left are not forgotten
    wanted = np.concatenate([best, latest[:12], spread, latest])
    wanted = wanted[np.sort(np.unique(wanted, return_index=True)[1])]
    is_kept = np.zeros(len(trials), dtype=bool)
    is_kept[wanted[points[wanted].cumsum() <= MAX_POINTS]] = True
    return np.asarray(is_known & is_kept[:, None])


def _training_data(trials: np.ndarray, is_known: np.ndarray) -> tuple[Inputs, np.ndarray]:
    rows, columns = np.nonzero(_thin_out(trials, is_known))
    return Inputs(trials["features"][rows], trials["time"][rows, columns], rows), warp(trials["value"][rows, columns])


def _new_configs(features: np.ndarray, time: float) -> Inputs:
    return Inputs(features, np.full(len(features), time), np.full(len(features), -1))


class Surrogate:
    """Predicts from the learning curves in a history.

    Every answer depends on the history alone, and not on what was asked before, so a resumed search decides as an
    undisturbed one would.
    """

    def __init__(self, history: History) -> None:
        self.encoding = Encoding(history.space)
        self.table = TrialTable(history, self.encoding)
        self._prior_kernel = Kernel(self.encoding.groups, log_prior(self.encoding.groups)[0])
        self._kernel = self._prior_kernel
        self._fitted_to = b""
        self._version = -1
        self._posterior: Posterior | None = None
        self._crashes: CrashModel | None = None
        self._modelled = np.empty(0, dtype=int)  # the rows of the trials whose scores the posterior has seen
        self._first_time = 1.0  # at which a trial first reports; that is its end if it has only one evaluation

    def leaders(self, count: int) -> tuple[np.ndarray, float]:
        """Returns the positions of the trials with the best predicted final values, and the best of those values."""
        trials = self._refresh()
        assert self._posterior
        rows = self._modelled
        means = self._posterior.mean(Inputs(trials["features"][rows], np.ones(len(rows)), rows))
        return trials["position"][rows[np.argsort(-means)[:count]]], float(means.max())

    def predict_mean(self, features: np.ndarray) -> np.ndarray:
        """Returns the posterior mean of each new config's final value. Some trial must have a score."""
        self._refresh()
        assert self._posterior
        return self._posterior.mean(_new_configs(features, time=1))

    def predict_sd(self, features: np.ndarray) -> np.ndarray:
        """Returns the posterior sd at the first point of each new config's curve. Some trial must have a score.

        The sd at the end would stay large wherever trials are stopped early, however many are tried there. That would
        draw the search back to the worst regions again and again.
        """
        self._refresh()
        assert self._posterior
        _, sds = self._posterior.predict(_new_configs(features, self._first_time))
        # No number of trials removes a new trial's own variance, so it is no reason to explore.
        return np.asarray(np.sqrt(np.maximum(sds**2 - self._kernel.trial_variance, 1e-9)))

    def success_chance(self, features: np.ndarray) -> np.ndarray:
        """Returns the chance that each config runs without a crash."""
        trials = self._refresh()
        if not trials["has_crashed"].any():
            return np.ones(len(features))
        if self._crashes is None:
            has_score = ~np.isnan(trials["value"]).all(axis=1)
            tested = trials[has_score | trials["has_crashed"]][-MAX_CRASH_TRIALS:]
            self._crashes = CrashModel(self._kernel, tested["features"], tested["has_crashed"])
        return self._crashes.success_chance(features)

    def is_near_copy(self, features: np.ndarray) -> np.ndarray:
        """Returns whether each config is so close to some earlier trial, in every key, that it is as good as tried.

        An even grid of n trials in d dimensions has a spacing of n^(-1/d). Closeness is a share of that, so there is
        always room for another trial, and a longer search can take finer steps. A key that matters less than most,
        by its length scale, has to differ by that much more.
        """
        trials = self._refresh()
        if not len(trials):
            return np.zeros(len(features), dtype=bool)
        spacing = len(trials) ** (-1 / len(self.encoding.dimensions))
        scales = self._kernel.length_scales
        typical_scale = np.exp(np.log(scales).mean())
        least_steps = NEAR_COPY_SHARE * spacing * np.maximum(1, scales / typical_scale)
        distances = cdist(features / least_steps, trials["features"] / least_steps, "chebyshev")
        return np.asarray(distances.min(axis=1) < 1)

    def _refresh(self) -> np.ndarray:
        trials = self.table.read()
        if self._version != self.table.version:
            self._version = self.table.version
            self._crashes = None
            self._fit(trials)
            self._condition(trials)
        return trials

    def _fit(self, trials: np.ndarray) -> None:
        """Fits the kernel to the first 8, 10, 13... points that were reported, so that it is seldom fitted again."""
        reported_at = trials["reported_at"].ravel()
        # More points may yet arrive with the latest timestamp, so those have no settled order.
        settled = int((reported_at < np.fmax.reduce(reported_at, initial=-np.inf)).sum())
        if settled < MIN_POINTS_TO_FIT:
            self._kernel = self._prior_kernel
            self._fitted_to = b""
            return
        count = int(MIN_POINTS_TO_FIT * REFIT_GROWTH ** int(math.log(settled / MIN_POINTS_TO_FIT, REFIT_GROWTH)))
        first = np.argsort(reported_at, kind="stable")[:count]
        key = first.tobytes() + trials["value"].ravel()[first].tobytes()
        if key != self._fitted_to:
            is_known = np.zeros(trials["value"].shape, dtype=bool)
            is_known.flat[first] = True
            self._kernel = fit_kernel(self.encoding.groups, *_training_data(trials, is_known))
            self._fitted_to = key

    def _condition(self, trials: np.ndarray) -> None:
        self._posterior = None
        is_known = ~np.isnan(trials["value"])
        has_score = is_known.any(axis=1)
        if not has_score.any():
            return
        inputs, values = _training_data(trials, is_known)
        self._modelled = np.unique(inputs.trial)
        self._first_time = inputs.time.min()
        # Neither a trial that has yet to report nor one that crashed is worth trying again.
        pending = np.flatnonzero(~has_score & (trials["has_crashed"] | ~trials["is_finished"]))[-MAX_PENDING:]
        unobserved = Inputs(trials["features"][pending], np.full(len(pending), self._first_time), pending)
        self._posterior = Posterior(self._kernel, inputs + unobserved, values)
