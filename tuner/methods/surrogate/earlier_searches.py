"""What the earlier searches of `search.learn_from` expect of a config, and how well they agree with this search."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tuner.methods.history import History, Observation
from tuner.methods.projection import place
from tuner.methods.surrogate.encoding import Encoding
from tuner.methods.surrogate.model import normal_scores
from tuner.methods.surrogate.regression import MAX_POINTS, Regression
from tuner.spec.files.references import MISSING
from tuner.spec.importers.earlier_results import EarlierSearch
from tuner.spec.space.dimensions import Point

PRIOR_AGREEMENT = 0.4
PRIOR_TRIALS = 4  # the prior agreement weighs as much as this many trials
FULL_TRUST = 0.35  # an agreement from which an earlier search is followed as far as it ever is
MAX_COMPARED = 100
TREND_RIDGE = 4.0  # a score has a peak, so a straight line would lead past it into a corner
CAUTION = 1.0  # posterior standard deviations
LEADERS = 5


class _SearchModel:
    """A model of one earlier search."""

    def __init__(self, encoding: Encoding, rows: np.ndarray, values: np.ndarray) -> None:
        best_first = np.argsort(-values, kind="stable")
        self.leaders = encoding.clip(rows[best_first[:LEADERS]])
        # The process sees only its first points, so those are the best and a sample of the rest.
        best = best_first[: MAX_POINTS // 3]
        order = np.concatenate([best, np.random.default_rng(0).permutation(best_first[len(best) :])])
        scores = normal_scores(values)[order]
        self.regression = Regression(
            encoding.groups, encoding.features(rows[order]), scores, np.ones(len(order)), ridge=TREND_RIDGE
        )


class EarlierSearches:
    """Models of the earlier searches that have results in the space.

    Each counts by how well it ranks this search's trials (Feurer et al. 2018, "Practical Transfer Learning for
    Bayesian Optimization"), so an unrelated one is soon ignored.

    Args:
        earlier: The earlier searches.
        encoding: Of the space as it is now.
    """

    def __init__(self, earlier: Sequence[EarlierSearch], encoding: Encoding) -> None:
        self.encoding = encoding
        self._earlier = earlier
        self._predicted: dict[int, np.ndarray] = {}  # by trial, what each earlier search expects of it
        self._agreements: np.ndarray | None = None
        self._updates_read = 0

    @cached_property
    def _models(self) -> list[_SearchModel]:
        if not self.encoding.dimensions:
            return []
        models = []
        for search in self._earlier:
            rows = []
            values = []
            for index, result in enumerate(search.results):
                if point := self._place(result.params, index):
                    rows.append(self.encoding.row(point))
                    values.append(result.value)
            if rows:
                models.append(_SearchModel(self.encoding, np.array(rows), np.array(values)))
        return models

    def _place(self, params: dict[str, object], seed: int) -> Point | None:
        return place(self.encoding.space, lambda target: params.get(target.key, MISSING), params.__contains__, seed)

    @property
    def leaders(self) -> np.ndarray:
        """The rows of each earlier search's best configs. There are some wherever `trust` is above 0."""
        return np.vstack([model.leaders for model in self._models])

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Returns a cautious score for each earlier search and config, so that no guess beats what was seen."""
        predictions = [model.regression.predict(features) for model in self._models]
        return np.array([means - CAUTION * sds for means, sds in predictions])

    def trust(self, history: History) -> float:
        """Returns how far to follow earlier searches, from 0 to 1, going by the one that agrees best."""
        if not self._models:
            return 0.0
        return float(min(1, self.agreements(history).max() / FULL_TRUST) ** 2)

    def agreements(self, history: History) -> np.ndarray:
        """Returns each earlier search's rank correlation (Kendall's) with this one, drawn towards a prior.

        Trials are compared only at the same point of their curves. A negative correlation is given as 0.
        """
        updates = history.updates_since(self._updates_read)
        self._updates_read += len(updates)
        if updates or self._agreements is None:
            self._agreements = self._compare_with(history)
        return self._agreements

    def _compare_with(self, history: History) -> np.ndarray:
        by_point: dict[int, list[tuple[float, np.ndarray]]] = defaultdict(list)
        for trial in list(history)[-MAX_COMPARED:]:
            predicted = self._expected_of(trial)
            for index, point in enumerate(trial.curve):
                by_point[index].append((point.value, predicted))
            if trial.is_trained and trial.value is not None:
                by_point[-1].append((trial.value, predicted))

        total = np.full(len(self._models), PRIOR_TRIALS * PRIOR_AGREEMENT)
        count = PRIOR_TRIALS
        for results in by_point.values():
            values = np.array([value for value, _ in results])
            predictions = np.array([predicted for _, predicted in results])
            concordance = np.sign(values[:, None] - values)[..., None] * np.sign(predictions[:, None] - predictions)
            total += concordance.sum(axis=(0, 1)) / len(results)
            count += len(results) - 1
        return np.asarray(np.maximum(total / count, 0))

    def _expected_of(self, trial: Observation) -> np.ndarray:
        if trial.number not in self._predicted:
            features = self.encoding.features(self.encoding.row(trial.point)[None])
            self._predicted[trial.number] = self.predict(features)[:, 0]
        return self._predicted[trial.number]
