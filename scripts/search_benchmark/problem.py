"""What a benchmark problem offers to a search method, and the record of one search."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

WORKERS = 4
Config = Mapping[str, Any]
Trace = list[tuple[float, float]]  # the share of the budget that was spent, and the loss of the winner from then on


@dataclass(frozen=True)
class Range:
    """A numeric range. `kind` is the distribution's name in a search file."""

    kind: str
    low: float
    high: float

    @property
    def is_log(self) -> bool:
        return self.kind.startswith("log")

    @property
    def is_integer(self) -> bool:
        return self.kind.endswith("int")

    def position_of(self, value: float) -> float:
        if self.is_log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def draw(self, rng: np.random.Generator) -> float:
        value = rng.uniform(self.low, self.high)
        if self.is_log:
            value = self.low * (self.high / self.low) ** rng.random()
        return round(value) if self.is_integer else value


@dataclass(frozen=True)
class Options:
    """A choice between listed values."""

    values: tuple[Any, ...]

    def position_of(self, value: Any) -> float:
        return self.values.index(value) / max(1, len(self.values) - 1)

    def draw(self, rng: np.random.Generator) -> Any:
        return self.values[rng.integers(len(self.values))]


Space = Mapping[str, Range | Options]


@dataclass(frozen=True)
class Problem:
    """One task of a suite."""

    name: str
    mode: str
    epochs: int  # in a full training, with an evaluation after each
    trainings: int  # the budget, in full trainings of a typical config
    space: Space
    curve: Callable[[Config, int], Iterable[float]]  # from a config and a seed, each score; NaN is a crash
    loss: Callable[[Config, float], float]  # how bad a winner is, from its config and its score
    use: str = "best"  # which evaluation gives a trial its score
    base: Config | None = None  # by default a random config
    seconds: Callable[[Config], float] | None = None  # for an epoch, if the budget is a time; 1 for a typical config
    # The values of the key `branch`, each with the keys that exist only under it.
    branches: Mapping[str, Space] = field(default_factory=dict)

    @property
    def budget(self) -> int:
        return self.trainings * self.epochs

    @property
    def sign(self) -> int:
        return 1 if self.mode == "max" else -1

    @property
    def flat_space(self) -> Space:
        """Every key of every branch."""
        space = dict(self.space)
        for branch in self.branches.values():
            space |= branch
        if self.branches:
            space["branch"] = Options(tuple(self.branches))
        return space


class Meter:
    """Trains configs one epoch at a time, counts the cost, and notes each change of the winner."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self.problem = problem
        self.spent = 0.0
        self.trace: Trace = []
        rng = np.random.default_rng(seed)
        self.base = dict(
            problem.base or {key: distribution.draw(rng) for key, distribution in problem.flat_space.items()}
        )
        self._seed = seed
        self._trainings: dict[int, tuple[Iterator[float], float]] = {}  # each with the cost of its epochs
        self._best = -math.inf

    def seconds(self, config: Config) -> float:
        return self.problem.seconds(config) if self.problem.seconds else 1.0

    def train_epoch(self, number: int, config: Config, epoch: int) -> float:
        problem = self.problem
        if epoch == 1:
            curve = problem.curve(config, 100_003 * self._seed + number)
            self._trainings[number] = iter(curve), self.seconds(config)
        scores, seconds = self._trainings[number]
        score = float(next(scores))
        self.spent += seconds
        can_win = problem.use == "best" or epoch == problem.epochs
        if can_win and problem.sign * score > self._best:
            self._best = problem.sign * score
            self.trace.append((min(1.0, self.spent / problem.budget), problem.loss(config, score)))
        return score
