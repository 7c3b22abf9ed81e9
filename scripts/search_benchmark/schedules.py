"""Problems that are hard on early stopping: really trained curves whose early ranks say little of their ends.

Each task's configs are trained once, and their curves are kept in a cache. A config stands for the nearest of them.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from . import trained
from .problem import Config, Problem, Range, Space
from .recorded import Table

EPOCHS = 48
CONFIGS = 300
TRAININGS = 15
NETWORK = {"width": 64, "batch_size": 32}
SGD: Space = {
    "sgd_lr": Range("loguniform", 0.003, 0.6),
    "weight_decay": Range("loguniform", 1e-5, 0.03),
    "dropout": Range("uniform", 0.0, 0.7),
}
ADAM: Space = {
    "lr": Range("loguniform", 3e-4, 0.2),
    "weight_decay": Range("loguniform", 1e-3, 3.0),
    "dropout": Range("uniform", 0.0, 0.85),
}
# These leave out the rates that are too low to learn, whose early ranks are all too right.
FAST_SGD: Space = {
    "sgd_lr": Range("loguniform", 0.01, 0.3),
    "weight_decay": Range("loguniform", 3e-4, 0.01),
    "dropout": Range("uniform", 0.0, 0.3),
}
FAST_ADAM: Space = {
    "lr": Range("loguniform", 0.003, 0.1),
    "weight_decay": Range("loguniform", 0.01, 2.0),
    "dropout": Range("uniform", 0.0, 0.3),
}
REGULARISED_ADAM: Space = {
    "lr": Range("loguniform", 0.003, 0.05),
    "weight_decay": Range("loguniform", 0.01, 3.0),
    "dropout": Range("uniform", 0.0, 0.85),
}


def step(share: float) -> float:
    return float(0.1 ** ((share > 0.5) + (share > 0.75)))


def late_step(share: float) -> float:
    return 1.0 if share <= 0.8 else 0.03


def cosine(share: float) -> float:
    return (1 + math.cos(math.pi * share)) / 2


def warmup(share: float) -> float:
    """Rises over the first three tenths, and then falls to zero."""
    return min(share / 0.3, (1 - share) / 0.7)


def constant(share: float) -> float:
    return 1.0


@dataclass(frozen=True)
class Recipe:
    """How one task's networks are trained."""

    name: str
    data: Callable[[], trained.Data]
    metric: str
    space: Space
    schedule: Callable[[float], float]
    use: str = "best"

    def curve(self, config: Config, seed: int) -> list[float]:
        optimizer = {"branch": "sgd", "momentum": 0.9} if "sgd_lr" in config else {}
        whole = NETWORK | optimizer | dict(config)
        return list(trained.train(self.data, self.metric, whole, seed, EPOCHS, self.schedule))


# A late bloomer is a config that trails for most of its training, as a high rate does before a late drop.
DEVELOPMENT = [
    Recipe("step languages", trained.languages, "log loss", SGD, step),
    Recipe("cosine friedman", trained.friedman, "squared error", ADAM, cosine),
    Recipe("warm-up digits", trained.digits, "log loss", ADAM, warmup),
    Recipe("regularised noisy digits", trained.noisy_digits, "accuracy", ADAM, cosine, "last"),
    Recipe("late bloomers digits", trained.digits, "log loss", FAST_SGD, late_step),
]
REPORTING = [
    Recipe("step shifted digits", trained.shifted_digits, "log loss", FAST_SGD, step),
    Recipe("cosine clusters", trained.clusters, "log loss", REGULARISED_ADAM, cosine, "last"),
    Recipe("warm-up shifted digits", trained.shifted_digits, "log loss", REGULARISED_ADAM, warmup),
    Recipe("regularised languages", trained.languages, "log loss", ADAM, constant, "last"),
    Recipe("late bloomers clusters", trained.clusters, "log loss", FAST_ADAM, late_step),
]


class TrainedTask:
    """A recipe's curves. Regret is 0 at the best config's score, and 1 at the median one's."""

    def __init__(self, recipe: Recipe, cache: Path) -> None:
        rng = np.random.default_rng(0)
        configs = [{key: distribution.draw(rng) for key, distribution in recipe.space.items()} for _ in range(CONFIGS)]
        # One curve stands for the whole recipe, so that no change to it or to the training is hidden by the cache.
        digest = zlib.crc32(repr((configs, np.round(recipe.curve(configs[0], 0), 3).tolist())).encode())
        file = cache / f"{recipe.name} {digest:08x}.npy"
        if not file.exists():
            curves = [recipe.curve(config, seed) for seed, config in enumerate(configs)]
            cache.mkdir(parents=True, exist_ok=True)
            np.save(file, curves)
        self._curves = np.load(file)
        mode, self._sign = ("max", -1) if recipe.metric == "accuracy" else ("min", 1)
        signed = self._sign * self._curves
        losses = signed.min(axis=1) if recipe.use == "best" else signed[:, -1]
        losses = np.nan_to_num(losses, nan=np.inf)  # one that diverges has no score
        self._best, self._median = losses.min(), np.median(losses)
        self._table = Table(pd.DataFrame(configs), pd.Series(losses).rank().to_numpy())
        self.problem = Problem(recipe.name, mode, EPOCHS, TRAININGS, recipe.space, self.curve, self.regret, recipe.use)

    def curve(self, config: Config, seed: int) -> np.ndarray:
        return np.asarray(self._curves[self._table.nearest(config)])

    def regret(self, config: Config, score: float) -> float:
        return float((self._sign * score - self._best) / (self._median - self._best))
