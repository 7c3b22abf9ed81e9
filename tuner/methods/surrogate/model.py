"""What `auto` predicts of a config: its final score, its chance of running at all, and its cost."""

from __future__ import annotations

import math

import numpy as np
from scipy.special import ndtri
from threadpoolctl import ThreadpoolController

from tuner.methods.history import History
from tuner.methods.surrogate.crashes import CrashModel
from tuner.methods.surrogate.encoding import Encoding
from tuner.methods.surrogate.gaussian_process import Inputs, Kernel, Posterior, fit_kernel, log_prior
from tuner.methods.surrogate.prediction import Prediction
from tuner.methods.surrogate.table import TrialTable

# The cost grows with the cube of these three.
MAX_POINTS = 150
MAX_PENDING = 30
MAX_CRASH_TRIALS = 100
MIN_POINTS_TO_FIT = 8
MIN_TRIALS_TO_CORRELATE = 4
MAX_TRIALS_TO_CORRELATE = 20
REFIT_GROWTH = 1.3
CLIPPED_SHARE = 0.15
RANK_WEIGHT = 0.5
COST_RIDGE = 0.1


def normal_scores(values: np.ndarray) -> np.ndarray:
    """Maps values to a standard normal by their ranks, so that no scale matters (Salinas et al. 2020)."""
    ordered = np.sort(values)  # scipy.stats would rank them too, but takes a second to import
    places = (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / (2 * len(values))
    return np.asarray(ndtri(places))


def warp(values: np.ndarray) -> np.ndarray:
    """Maps values to about a standard normal, by a blend of their ranks and their sizes.

    Ranks tell the best few apart whatever the metric's scale, and sizes say how large a gain may be left. The worst
    values are clipped, since one exploded loss would flatten all the rest.
    """
    floor = np.sort(values)[int(CLIPPED_SHARE * len(values))]
    clipped = np.maximum(values, floor)
    clipped /= np.abs(clipped).max() or 1  # or the squares could overflow
    standardised = (clipped - clipped.mean()) / (clipped.std() or 1)
    return np.asarray(RANK_WEIGHT * normal_scores(values) + (1 - RANK_WEIGHT) * standardised)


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


def _rank_correlations(values: np.ndarray) -> np.ndarray:
    """For each point of the curves, returns how well ranks there agree with those at the latest well-known point.

    The measure is Goodman and Kruskal's gamma, which passes over ties. It is 1 where there is too little to compare.
    """
    correlations = np.ones(values.shape[1])
    well_known = np.flatnonzero((~np.isnan(values)).sum(axis=0) >= MIN_TRIALS_TO_CORRELATE)
    if len(well_known) < 2:
        return correlations
    last = well_known[-1]
    curves = values[~np.isnan(values[:, last])][-MAX_TRIALS_TO_CORRELATE:]
    is_above = curves[:, None] > curves
    order = is_above.astype(int) - is_above.transpose(1, 0, 2)
    agreement = order[:, :, :last] * order[:, :, [last]]
    pairs = np.abs(agreement).sum(axis=(0, 1))
    np.divide(agreement.sum(axis=(0, 1)), pairs, out=correlations[:last], where=pairs > 0)
    return correlations


def _at_the_end(features: np.ndarray, rows: np.ndarray) -> Inputs:
    return Inputs(features, np.ones(len(features)), rows)


class Surrogate:
    """Predicts from the learning curves in a history.

    Every answer depends on the history alone, and not on what was asked before, so a resumed search decides as an
    undisturbed one would.
    """

    def __init__(self, history: History) -> None:
        self.encoding = Encoding(history.space)
        self.table = TrialTable(history, self.encoding)
        self._threads = ThreadpoolController()
        self._prior_kernel = Kernel(self.encoding.groups, log_prior(self.encoding.groups)[0])
        self._kernel = self._prior_kernel
        self._fitted_to = b""
        self._version = -1
        self._posterior: Posterior | None = None
        self._crashes: CrashModel | None = None
        self._predictions: dict[int, Prediction] = {}

    def predict_trials(self) -> dict[int, Prediction]:
        """Returns, by number, the predictions for the unfinished trials with a score and for the best others."""
        self._refresh()
        return self._predictions

    def predict(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the posterior mean and sd of each new config's final value. Some trial must have a score."""
        self._refresh()
        assert self._posterior
        with self._threads.limit(limits=1):
            mean, sd = self._posterior.predict(_at_the_end(features, np.full(len(features), -1)))
        # No number of trials removes a new trial's own variance, so it is no reason to explore.
        return mean, np.sqrt(np.maximum(sd**2 - self._kernel.trial_variance, 1e-9))

    def success_chance(self, features: np.ndarray) -> np.ndarray:
        """Returns the chance that each config runs without a crash."""
        trials = self._refresh()
        if not trials["has_crashed"].any():
            return np.ones(len(features))
        with self._threads.limit(limits=1):
            if self._crashes is None:
                has_score = ~np.isnan(trials["value"]).all(axis=1)
                tested = trials[has_score | trials["has_crashed"]][-MAX_CRASH_TRIALS:]
                self._crashes = CrashModel(self._kernel, tested["features"], tested["has_crashed"])
            return self._crashes.success_chance(features)

    def relative_cost(self, features: np.ndarray) -> np.ndarray:
        """Returns each config's training time as a multiple of a typical trial's, by ridge regression on its log."""
        trials = self.table.read()
        timed = trials[trials["seconds"] > 0]
        if not len(timed):
            return np.ones(len(features))
        centre = timed["features"].mean(axis=0)
        x = timed["features"] - centre
        slopes = np.linalg.solve(x.T @ x + COST_RIDGE * np.eye(x.shape[1]), x.T @ np.log(timed["seconds"]))
        return np.asarray(np.exp((features - centre) @ slopes))

    def _refresh(self) -> np.ndarray:
        trials = self.table.read()
        if self._version != self.table.version:
            self._version = self.table.version
            self._crashes = None
            with self._threads.limit(limits=1):  # the matrices are small, and the other cores are training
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
        self._predictions = {}
        is_known = ~np.isnan(trials["value"])
        has_score = is_known.any(axis=1)
        if not has_score.any():
            return
        inputs, values = _training_data(trials, is_known)
        # Neither a trial that has yet to report nor one that crashed is worth trying again.
        pending = np.flatnonzero(~has_score & (trials["has_crashed"] | ~trials["is_finished"]))[-MAX_PENDING:]
        self._posterior = Posterior(self._kernel, inputs + _at_the_end(trials["features"][pending], pending), values)
        rows = np.union1d(inputs.trial, np.flatnonzero(has_score & ~trials["is_finished"]))
        means, sds = self._posterior.predict(_at_the_end(trials["features"][rows], rows))
        shortfalls = (means.max() - means) / sds
        correlations = _rank_correlations(trials["value"])[is_known[rows].sum(axis=1) - 1]
        predictions = map(Prediction, means.tolist(), shortfalls.tolist(), correlations.tolist())
        self._predictions = dict(zip(trials["number"][rows].tolist(), predictions, strict=True))
