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
from tuner.methods.samplers.base import STARTUP_TRIALS, IsUsable, Suggestion, first_usable
from tuner.methods.surrogate.acquisition import (
    CANDIDATES,
    DRAWS,
    LEADERS,
    expected_improvement,
    maximize,
    random_points,
    weighted_draws,
)
from tuner.methods.surrogate.encoding import MOVED_SHARE, OVERSHOOT
from tuner.methods.surrogate.gaussian_process import one_thread
from tuner.methods.surrogate.model import MIN_SCORED_TRIALS, Surrogate
from tuner.spec.space.dimensions import Point

TRIALS_WITHOUT_A_LIMIT = 100  # a search that has only a target is paced as if it had this many
SCREENING_FADES = (0.2, 0.4)  # between these shares of the search, screened draws go from all suggestions to none
LOSSES_TO_HALVE_BREADTH = 3
NARROW_MOVED_SHARE = 0.12  # of the dimensions in a local step, in a search that keeps near the base
EXPLORATION_FACTOR = 2.5  # on the posterior sd, which is too small far from the data
TRIALS_TO_COVER_A_DIMENSION = 8


def breadth(trials: np.ndarray) -> float:
    """Returns how much of the search should look beyond the user's configs, from 1 down to nearly 0.

    It is 1 once a random draw or a warm-start trial has beaten those configs at some point of training. Until then it
    falls with each random draw that has lost.
    """
    is_random = trials["is_random"]
    is_suggested = is_random | trials["is_warm_start"]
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
        surrogate: Predicts scores and crashes.
        limits: Say how far the search has come.
        near_base: The positions nearest to the base config, if it is nearly in the space.
    """

    def __init__(self, surrogate: Surrogate, limits: Limits, near_base: Point) -> None:
        self._surrogate = surrogate
        self._encoding = surrogate.encoding
        self._limits = limits
        self._near_base = near_base
        self._startup_trials = min(STARTUP_TRIALS, max(4, (limits.search.trials or TRIALS_WITHOUT_A_LIMIT) // 2))

    def suggest(self, history: History, rng: random.Random, is_usable: IsUsable) -> Suggestion | None:
        if not self._encoding.dimensions:
            return None
        with one_thread():
            return self._suggest(history, rng, is_usable)

    def _suggest(self, history: History, rng: random.Random, is_usable: IsUsable) -> Suggestion | None:
        encoding = self._encoding
        generator = np.random.default_rng(rng.getrandbits(32))
        trials = self._surrogate.table.read()
        if not len(trials) and self._near_base:
            row = encoding.row(self._near_base)
            rows = np.where(np.isnan(row), encoding.anywhere(DRAWS, generator), encoding.clip(row))
            return first_usable(map(encoding.point, rows), is_usable)

        scope = max(breadth(trials), self._coverage(trials) ** 2)
        scored = (~np.isnan(trials["value"])).any(axis=1).sum()
        is_starting = history.trial_count < self._startup_trials or scored < MIN_SCORED_TRIALS
        random_share = 1 if is_starting else np.interp(self._progress(history), SCREENING_FADES, (1, 0))
        is_random = generator.random() < random_share * scope
        if scored == 0 or (is_random and is_starting):
            return first_usable(random_points(self._surrogate, rng), is_usable, RANDOM_SOURCE)
        if is_random:
            return first_usable(map(encoding.point, self._screened_draws(generator)), is_usable, RANDOM_SOURCE)
        return first_usable(map(encoding.point, self._by_expected_improvement(trials, generator, scope)), is_usable)

    def _progress(self, history: History) -> float:
        """Returns how far the search has come, from 0 to 1."""
        share = self._limits.share_used()
        return min(1.0, history.trial_count / TRIALS_WITHOUT_A_LIMIT) if share is None else share

    def _coverage(self, trials: np.ndarray) -> float:
        """Returns how near there are to being enough trials to model the whole space, from 0 to 1."""
        return min(1.0, len(trials) / (TRIALS_TO_COVER_A_DIMENSION * len(self._encoding.dimensions)))

    def _screened_draws(self, generator: np.random.Generator) -> np.ndarray:
        """Returns a few rows from the whole space, the highest posterior mean first."""
        rows, features = weighted_draws(self._surrogate, self._surrogate.success_chance, generator)
        return np.asarray(rows[np.argsort(-self._surrogate.predict_mean(features))])

    def _by_expected_improvement(self, trials: np.ndarray, generator: np.random.Generator, scope: float) -> np.ndarray:
        """Returns candidates from around the leaders and from the whole space, the most promising first."""
        surrogate = self._surrogate
        leaders, best = surrogate.leaders(LEADERS)
        # With few trials for each dimension all is uncertain, and a larger sd would only lead to the corners.
        sd_factor = 1 + (EXPLORATION_FACTOR - 1) * scope * self._coverage(trials)
        moved_share = float(np.interp(scope, (0, 1), (NARROW_MOVED_SHARE, MOVED_SHARE)))

        def gain(features: np.ndarray) -> np.ndarray:
            sds = sd_factor * surrogate.predict_sd(features)
            return expected_improvement(surrogate.predict_mean(features), sds, best)

        rows = self._encoding.near(leaders, CANDIDATES, generator, moved_share)
        if generator.random() < scope:
            rows = np.vstack([rows, self._encoding.anywhere(CANDIDATES, generator, OVERSHOOT)])
        return maximize(surrogate, gain, surrogate.success_chance, rows, generator, moved_share)
