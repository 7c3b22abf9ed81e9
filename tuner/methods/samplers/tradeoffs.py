"""The sampler of `method: auto` where the objective has conditions or further objectives."""

from __future__ import annotations

import random

import numpy as np
from scipy.special import ndtr

from tuner.methods.history import RANDOM_SOURCE, History
from tuner.methods.samplers.base import IsUsable, Suggestion, first_usable
from tuner.methods.surrogate.acquisition import expected_improvement
from tuner.methods.surrogate.tradeoffs import KnownTrials, TradeoffModel

STARTUP_TRIALS = 8
RANDOM_SHARE = 0.1
CAPS = 24
LEADERS = 6
LOCAL_CANDIDATES = 120
GLOBAL_CANDIDATES = 120
CLIMBING_CANDIDATES = 80
OVERSHOOT = 0.3  # puts many global candidates on an edge, where the ends of a front lie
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
        encoding = self._encoding
        if history.trial_count < STARTUP_TRIALS or not encoding.dimensions:
            return None
        known = self._model.known_trials()
        if known is None:
            return None
        generator = np.random.default_rng(rng.getrandbits(32))
        if generator.random() < RANDOM_SHARE:
            rows = encoding.anywhere(GLOBAL_CANDIDATES, generator)
            lots = self._model.feasible_chance(encoding.features(rows)) * generator.random(len(rows))
            return first_usable(map(encoding.point, rows[np.argsort(-lots)]), is_usable, RANDOM_SOURCE)

        far = encoding.anywhere(GLOBAL_CANDIDATES, generator, OVERSHOOT)
        lowest = np.array([means.min() for means, _ in self._model.predict_costs(encoding.features(far))])
        caps = _draw_caps(known, lowest, generator)
        is_within = (known.costs[None] <= caps[:, None]).all(axis=2) & known.is_feasible
        means_within = np.where(is_within, known.means, known.means.min())
        incumbents = means_within.max(axis=1)
        best_first = np.lexsort((-known.means, ~known.is_feasible))
        leaders = np.union1d(means_within.argmax(axis=1), best_first[:LEADERS])

        rows = np.vstack([far, encoding.near(known.positions[leaders], LOCAL_CANDIDATES, generator)])
        gains = self._gains(rows, caps, incumbents)
        closer = encoding.near(rows[np.argsort(-gains)[:4]], CLIMBING_CANDIDATES, generator)
        rows = np.vstack([rows, closer])
        gains = np.concatenate([gains, self._gains(closer, caps, incumbents)])
        return first_usable(map(encoding.point, rows[np.argsort(-gains)]), is_usable)

    def _gains(self, rows: np.ndarray, caps: np.ndarray, incumbents: np.ndarray) -> np.ndarray:
        features = self._encoding.features(rows)
        means, sds = self._surrogate.predict(features)
        gains = np.array([expected_improvement(means, EXPLORATION_FACTOR * sds, best) for best in incumbents])
        for column, (cost_means, cost_sds) in enumerate(self._model.predict_costs(features)):
            gains *= ndtr((caps[:, [column]] - cost_means) / cost_sds)
        chance = self._model.feasible_chance(features) * self._surrogate.success_chance(features)
        return np.asarray(gains.mean(axis=0) * chance**2)
