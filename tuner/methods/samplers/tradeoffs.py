"""The sampler of `method: auto` where the objective has conditions or further objectives."""

from __future__ import annotations

import random

import numpy as np
from scipy.special import ndtr

from tuner.methods.history import RANDOM_SOURCE, History
from tuner.methods.samplers.base import STARTUP_TRIALS, IsUsable, Suggestion, first_usable
from tuner.methods.surrogate.acquisition import (
    CANDIDATES,
    LEADERS,
    expected_improvement,
    maximize,
    random_points,
    weighted_draws,
)
from tuner.methods.surrogate.encoding import OVERSHOOT
from tuner.methods.surrogate.gaussian_process import one_thread
from tuner.methods.surrogate.tradeoffs import KnownTrials, TradeoffModel

RANDOM_SHARE = 0.1
CAPS = 24
EXPLORATION_FACTOR = 1.5  # on the posterior sd


def _draw_caps(known: KnownTrials, lowest: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Draws caps on the further objectives. Half are even on a linear scale and half on a log scale, if it has one."""
    low = np.minimum(lowest, known.costs.min(axis=0))
    high = known.costs.max(axis=0)
    shares = (generator.permuted(np.tile(np.arange(CAPS), (len(low), 1)), axis=1).T + generator.random()) / CAPS
    caps = low + shares * (high - low)
    linear = high + np.log(shares + (1 - shares) * np.exp(low - high))
    caps[::2, known.is_log] = linear[::2, known.is_log]
    return np.asarray(caps)


class TradeoffSampler:
    """Suggests the config with the highest expected gain in hypervolume (Emmerich et al. 2006), if it is feasible.

    The hypervolume is the best score within a cap on the further objectives, averaged over all caps. So a config's gain
    is its expected improvement on that score, times the chance that it is within the cap, averaged over a few caps.

    Args:
        model: Predicts scores, further objectives and conditions.
    """

    def __init__(self, model: TradeoffModel) -> None:
        self._model = model
        self._surrogate = model.surrogate
        self._encoding = model.surrogate.encoding

    def suggest(self, history: History, rng: random.Random, is_usable: IsUsable) -> Suggestion | None:
        if not self._encoding.dimensions:
            return None
        with one_thread():
            known = self._model.known_trials() if history.trial_count >= STARTUP_TRIALS else None
            if known is None:
                return first_usable(random_points(self._surrogate, rng), is_usable, RANDOM_SOURCE)
            generator = np.random.default_rng(rng.getrandbits(32))
            if generator.random() < RANDOM_SHARE:
                rows, _ = weighted_draws(self._surrogate, self._chance, generator)
                return first_usable(map(self._encoding.point, rows), is_usable, RANDOM_SOURCE)
            return first_usable(map(self._encoding.point, self._by_hypervolume(known, generator)), is_usable)

    def _chance(self, features: np.ndarray) -> np.ndarray:
        """Returns the chance that each config runs without a crash and meets every condition."""
        return np.asarray(self._surrogate.success_chance(features) * self._model.feasible_chance(features))

    def _by_hypervolume(self, known: KnownTrials, generator: np.random.Generator) -> np.ndarray:
        """Returns candidates from around the front and from the whole space, the most promising first."""
        encoding = self._encoding
        far = encoding.anywhere(CANDIDATES, generator, OVERSHOOT)
        lowest = np.array([means.min() for means, _ in self._model.predict_costs(encoding.features(far))])
        caps = _draw_caps(known, lowest, generator)
        is_within = (known.costs[None] <= caps[:, None]).all(axis=2) & known.is_feasible
        means_within = np.where(is_within, known.means, known.means.min())
        incumbents = means_within.max(axis=1)
        best_first = np.lexsort((-known.means, ~known.is_feasible))
        leaders = np.union1d(means_within.argmax(axis=1), best_first[:LEADERS])

        def gain(features: np.ndarray) -> np.ndarray:
            means = self._surrogate.predict_mean(features)
            sds = EXPLORATION_FACTOR * self._surrogate.predict_sd(features)
            gains = np.array([expected_improvement(means, sds, best) for best in incumbents])
            for column, (cost_means, cost_sds) in enumerate(self._model.predict_costs(features)):
                gains *= ndtr((caps[:, [column]] - cost_means) / cost_sds)
            return np.asarray(gains.mean(axis=0))

        rows = np.vstack([far, encoding.near(known.positions[leaders], CANDIDATES, generator)])
        return maximize(self._surrogate, gain, self._chance, rows, generator)
