"""The sampler of `method: auto`: Bayesian optimization that earns its trust first.

It mixes two kinds of suggestion. A screened draw is the best of a few uniform draws by posterior mean: it is broad,
and at worst a random draw. The other maximizes expected improvement, and takes over as the budget goes. While no
draw beats the configs that the user gave, the search keeps near the best of them, as under a prior that the data can
overrule (Mallik et al. 2023, "PriorBand: Practical Hyperparameter Optimization in the Age of Deep Learning").
"""

from __future__ import annotations

import random

import numpy as np

from tuner.methods.history import RANDOM_SOURCE, History
from tuner.methods.limits import Limits
from tuner.methods.samplers.base import IsUsable, Suggestion, first_usable
from tuner.methods.surrogate.acquisition import expected_improvement
from tuner.methods.surrogate.encoding import OVERSHOOT
from tuner.methods.surrogate.model import Surrogate
from tuner.methods.surrogate.past import Past
from tuner.spec.space.dimensions import Point

STARTUP_TRIALS = 8
MIN_SCORED_TRIALS = 3
TRIALS_WITHOUT_A_LIMIT = 100  # a search that has only a target is paced as if it had this many

SCREENED_DRAWS = 12
SCREENING_FADES = (0.2, 0.4)  # between these shares of the search, screened draws go from all suggestions to none
LOSSES_TO_HALVE_BREADTH = 3

LEADERS = 6
LOCAL_CANDIDATES = 100
GLOBAL_CANDIDATES = 120
CLIMBING_CANDIDATES = 80
CROSSED_CANDIDATES = 100
MOVED_SHARE = (0.12, 0.7)  # of the dimensions in a local step, at no breadth and at full breadth
EXPLORATION_FACTOR = 2.5  # on the posterior sd, which is too small far from the data
TRIALS_TO_COVER_A_DIMENSION = 8
SUCCESS_POWER = 2
COST_POWER = 0.7


def breadth(trials: np.ndarray) -> float:
    """Returns how much of the search should look beyond the user's configs, from 1 down to nearly 0.

    It is 1 once a random draw, or a config from the past, has beaten those configs at some point of training. Until
    then it falls with each random draw that has lost.
    """
    is_random = trials["is_random"]
    is_suggested = is_random | trials["is_from_the_past"]
    given = trials["value"][is_suggested.cumsum() == 0]  # those before the first suggestion
    if np.isnan(given).all():
        return 1.0
    if (trials["value"][is_suggested] >= np.fmax.reduce(given)).any():
        return 1.0
    values = trials["value"][is_random]
    losses = (trials["has_crashed"][is_random] | ~np.isnan(values).all(axis=1)).sum()
    return float(1 / (1 + (losses / LOSSES_TO_HALVE_BREADTH) ** 2))


class AutoSampler:
    """Suggests configs with the help of a surrogate.

    Args:
        surrogate: Predicts scores, crashes and costs.
        limits: Say how far the search has come, and whether it is time that is scarce.
        near_base: The positions nearest to the base config, if it is nearly in the space.
        past: The earlier searches of `search.learn_from`, if there are any.
    """

    def __init__(self, surrogate: Surrogate, limits: Limits, near_base: Point, past: Past | None) -> None:
        search = limits.search
        self._surrogate = surrogate
        self._encoding = surrogate.encoding
        self._limits = limits
        self._near_base = near_base
        self._past = past
        self._startup_trials = min(STARTUP_TRIALS, max(4, (search.trials or TRIALS_WITHOUT_A_LIMIT) // 2))
        self._is_timed = bool(search.timeout or (search.budget and search.budget.unit == "seconds"))

    def suggest(self, history: History, rng: random.Random, is_usable: IsUsable) -> Suggestion | None:
        if not self._encoding.dimensions:
            return None
        generator = np.random.default_rng(rng.getrandbits(32))
        trials = self._surrogate.table.read()
        if not len(trials) and self._near_base:
            row = self._encoding.row(self._near_base)
            rows = np.where(np.isnan(row), self._encoding.anywhere(SCREENED_DRAWS, generator), self._encoding.clip(row))
            return first_usable(map(self._encoding.point, rows), is_usable)

        progress = self._limits.share_used()
        if progress is None:
            progress = min(1.0, history.trial_count / TRIALS_WITHOUT_A_LIMIT)
        scope = max(breadth(trials), self._coverage(trials) ** 2)
        scored = (~np.isnan(trials["value"])).any(axis=1).sum()
        is_starting = history.trial_count < self._startup_trials or scored < MIN_SCORED_TRIALS
        screened_share = 1 if is_starting else np.interp(progress, SCREENING_FADES, (1, 0))
        # A past that holds up has done the looking around already.
        trust = self._past.trust(history) if self._past else 0.0
        is_random = generator.random() < screened_share * scope * (1 - trust)
        if scored == 0 or (is_random and is_starting):
            return None
        if is_random:
            rows = self._screened_draws(generator, progress)
            return first_usable(map(self._encoding.point, rows), is_usable, RANDOM_SOURCE)
        rows = self._by_expected_improvement(trials, generator, progress, scope, trust)
        return first_usable(map(self._encoding.point, rows), is_usable)

    def _coverage(self, trials: np.ndarray) -> float:
        """Returns how near there are to being enough trials to model the whole space, from 0 to 1."""
        return min(1.0, len(trials) / (TRIALS_TO_COVER_A_DIMENSION * len(self._encoding.dimensions)))

    def _weights(self, features: np.ndarray, progress: float) -> np.ndarray:
        """Returns a factor for each config that is small if it is likely to crash or, against the clock, is slow.

        Cost counts for less as time runs out, since the best config may be a slow one (Lee et al. 2020, "Cost-aware
        Bayesian Optimization").
        """
        weights = self._surrogate.success_chance(features) ** SUCCESS_POWER
        if self._is_timed:
            weights /= self._surrogate.relative_cost(features) ** (COST_POWER * (1 - progress))
        return weights

    def _screened_draws(self, generator: np.random.Generator, progress: float) -> np.ndarray:
        """Draws a few rows in proportion to their weights, and returns them with the highest posterior mean first."""
        rows = self._encoding.anywhere(4 * SCREENED_DRAWS, generator)
        features = self._encoding.features(rows)
        lots = self._weights(features, progress) / generator.exponential(size=len(rows))
        drawn = np.argsort(-lots)[:SCREENED_DRAWS]
        means, _ = self._surrogate.predict(features[drawn])
        return np.asarray(rows[drawn[np.argsort(-means)]])

    def _by_expected_improvement(
        self, trials: np.ndarray, generator: np.random.Generator, progress: float, scope: float, trust: float
    ) -> np.ndarray:
        """Returns candidates from around the leaders and from the whole space, the highest acquisition first."""
        encoding = self._encoding
        predictions = self._surrogate.predict_trials()
        leaders = sorted(predictions, key=lambda number: -predictions[number].mean)[:LEADERS]
        best = predictions[leaders[0]].mean
        # With few trials for each dimension all is uncertain, and a larger sd would only lead to the corners.
        sd_factor = 1 + (EXPLORATION_FACTOR - 1) * scope * self._coverage(trials)
        moved_share = float(np.interp(scope, (0, 1), MOVED_SHARE))

        def acquisition(rows: np.ndarray) -> np.ndarray:
            features = encoding.features(rows)
            mean, sd = self._surrogate.predict(features)
            return np.asarray(expected_improvement(mean, sd_factor * sd, best) * self._weights(features, progress))

        centres = trials["position"][np.isin(trials["number"], leaders)]
        rows = encoding.near(centres, LOCAL_CANDIDATES, generator, moved_share)
        if generator.random() < scope:
            rows = np.vstack([rows, encoding.anywhere(GLOBAL_CANDIDATES, generator, OVERSHOOT)])
        if self._past and generator.random() < trust:
            # Tasks tend to share the best values of some keys and not of others.
            partners = np.vstack([centres, self._past.leaders])
            rows = np.vstack([rows, encoding.cross(centres, partners, CROSSED_CANDIDATES, generator)])
        gains = acquisition(rows)
        # A second round climbs from the best of the first.
        closer = encoding.near(rows[np.argsort(-gains)[:4]], CLIMBING_CANDIDATES, generator, moved_share)
        rows = np.vstack([rows, closer])
        gains = np.concatenate([gains, acquisition(closer)])
        return np.asarray(rows[np.argsort(-gains)])
