"""How `auto` picks among candidate configs. None that these functions return is a near-copy of an earlier trial."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import ndtr

from tuner.methods.surrogate.encoding import MOVED_SHARE
from tuner.methods.surrogate.model import Surrogate
from tuner.spec.space.dimensions import Point

CANDIDATES = 100  # in each set that is drawn
DRAWS = 12  # from which a random suggestion is taken
LEADERS = 6  # the best trials, around which candidates are drawn

OfFeatures = Callable[[np.ndarray], np.ndarray]  # gives a number for each row of features


def expected_improvement(mean: np.ndarray, sd: np.ndarray, best: float) -> np.ndarray:
    """Returns the mean amount by which a normal variable exceeds `best` (Jones et al. 1998)."""
    z = (mean - best) / sd
    density = np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return np.asarray(sd * (z * ndtr(z) + density))


def without_near_copies(surrogate: Surrogate, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows that are left, and their features."""
    features = surrogate.encoding.features(surrogate.encoding.snap(rows))
    is_new = ~surrogate.is_near_copy(features)
    return rows[is_new], features[is_new]


def random_points(surrogate: Surrogate, rng: random.Random) -> Iterator[Point]:
    """Yields draws as random search makes them, which follows the weights of a choice."""
    encoding = surrogate.encoding
    for _ in range(CANDIDATES):
        point = encoding.space.draw(lambda dimension: dimension.distribution.random_position(rng.random()))
        rows, _ = without_near_copies(surrogate, encoding.row(point)[None])
        if len(rows):
            yield point


def weighted_draws(surrogate: Surrogate, chance: OfFeatures, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns a few rows from the whole space, and their features. One with a low `chance` is seldom among them."""
    rows, features = without_near_copies(surrogate, surrogate.encoding.anywhere(CANDIDATES, rng))
    # Weighted sampling without replacement (Efraimidis and Spirakis 2006).
    keys = chance(features) ** 2 / rng.exponential(size=len(rows))
    drawn = np.argsort(-keys)[:DRAWS]
    return rows[drawn], features[drawn]


def maximize(
    surrogate: Surrogate,
    gain: OfFeatures,
    chance: OfFeatures,
    rows: np.ndarray,
    rng: np.random.Generator,
    moved_share: float = MOVED_SHARE,
) -> np.ndarray:
    """Returns some rows and variations of the best four, the most promising first.

    Args:
        surrogate: Knows the earlier trials.
        gain: What a config is expected to gain, if it succeeds.
        chance: The chance that it does, with no crash and within the objective's conditions.
        rows: The candidates.
        rng: For the variations.
        moved_share: The share of the dimensions in which a variation differs.
    """

    def scored(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, features = without_near_copies(surrogate, rows)
        chances = chance(features)
        # The gain that is predicted beyond the boundary of failure stays high, and would outweigh any small chance.
        # Configs that will more likely fail than not therefore come last, and the search closes in on the boundary.
        return rows, np.where(chances < 0.5, chances - 1, gain(features) * chances**2)

    rows, scores = scored(rows)
    if not len(rows):
        return rows
    best = rows[np.argsort(-scores)[:4]]
    closer, closer_scores = scored(surrogate.encoding.near(best, CANDIDATES, rng, moved_share))
    return np.asarray(np.vstack([rows, closer])[np.argsort(-np.concatenate([scores, closer_scores]))])
