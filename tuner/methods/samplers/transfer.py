"""`search.learn_from`: lets earlier searches guide any sampler, for as long as they agree with this one."""

from __future__ import annotations

import random

import numpy as np

from tuner.methods.history import WARM_START_SOURCE, History
from tuner.methods.samplers.base import IsUsable, Sampler, Suggestion, first_usable
from tuner.methods.surrogate.acquisition import without_near_copies
from tuner.methods.surrogate.earlier_searches import MAX_COMPARED, EarlierSearches
from tuner.methods.surrogate.encoding import OVERSHOOT
from tuner.methods.surrogate.gaussian_process import one_thread
from tuner.methods.surrogate.model import Surrogate

WARM_START_TRIALS = 6  # nearly all of these come from earlier searches
LATER_SHARE = 0.3  # of the suggestions after them, at full trust
LOCAL_CANDIDATES = 200
CROSSED_CANDIDATES = 100
GLOBAL_CANDIDATES = 300  # the best of a small sample is seldom as good as where its trend leads
NEIGHBOURHOOD = 0.15  # a tried config makes others this near it, in each dimension, less attractive


class TransferSampler:
    """Opens with the configs that did best before, and then mixes such configs with another sampler's.

    Args:
        inner: The sampler of the search's method.
        earlier: The earlier searches.
        surrogate: The one of `auto`, which rules out near-copies, or None under another method.
    """

    def __init__(self, inner: Sampler, earlier: EarlierSearches, surrogate: Surrogate | None) -> None:
        self._inner = inner
        self._earlier = earlier
        self._surrogate = surrogate

    def suggest(self, history: History, rng: random.Random, is_usable: IsUsable) -> Suggestion | None:
        generator = np.random.default_rng(rng.getrandbits(32))
        share = 1 if history.trial_count <= WARM_START_TRIALS else LATER_SHARE
        with one_thread():
            if generator.random() < share * self._earlier.trust(history):
                points = map(self._earlier.encoding.point, self._candidates(history, generator))
                if suggestion := first_usable(points, is_usable, WARM_START_SOURCE):
                    return suggestion
        return self._inner.suggest(history, rng, is_usable)

    def _candidates(self, history: History, generator: np.random.Generator) -> np.ndarray:
        """Returns the earlier leaders, configs made from them, and configs from anywhere, the most promising first."""
        encoding = self._earlier.encoding
        leaders = self._earlier.leaders
        near = encoding.near(leaders, LOCAL_CANDIDATES, generator)
        anywhere = encoding.anywhere(GLOBAL_CANDIDATES, generator, OVERSHOOT)
        crossed = encoding.cross(leaders, leaders, CROSSED_CANDIDATES, generator)
        filled = np.where(np.isnan(leaders), encoding.anywhere(len(leaders), generator), leaders)
        rows = np.vstack([filled, near, anywhere, crossed])
        if self._surrogate:
            rows, _ = without_near_copies(self._surrogate, rows)
        features = encoding.features(rows)
        # Random weights let each earlier search have its way now and then, where they disagree.
        agreements = self._earlier.agreements(history)
        weights = agreements**2 * generator.gamma(2, size=len(agreements))
        scores = weights / weights.sum() @ self._earlier.predict(features)
        if trials := list(history)[-MAX_COMPARED:]:
            tried = encoding.features(np.array([encoding.row(trial.point) for trial in trials]))
            distances = np.square(features[:, None] - tried).sum(axis=2) / len(encoding.dimensions)
            scores -= np.exp(-distances.min(axis=1) / NEIGHBOURHOOD**2)
        return np.asarray(rows[np.argsort(-scores)])
