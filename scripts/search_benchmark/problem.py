"""What a benchmark problem offers to a search method."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

Range = tuple[str, float, float]  # a distribution's name in the search file, and its bounds
Curve = Callable[[Mapping[str, Any], int], Iterator[float]]  # (config, seed) -> the score after each epoch

WORKERS = 4
FULL_TRAININGS = 20


@dataclass(frozen=True)
class Problem:
    name: str
    mode: str
    epochs: int
    ranges: Mapping[str, Range]
    curve: Curve
    # The values of the key `branch`, each with the ranges that exist only under it.
    branches: Mapping[str, Mapping[str, Range]] = field(default_factory=dict)

    @property
    def budget(self) -> int:
        return FULL_TRAININGS * self.epochs

    @property
    def all_ranges(self) -> dict[str, Range]:
        return {**self.ranges, **{key: span for branch in self.branches.values() for key, span in branch.items()}}


class Meter:
    """Trains configs one epoch at a time, and keeps each score in the order in which it was paid for."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self.problem, self.seed = problem, seed
        self.scores: list[float] = []
        self._curves: dict[int, Iterator[float]] = {}

    def train_epoch(self, number: int, config: Mapping[str, Any]) -> float:
        if number not in self._curves:
            self._curves[number] = self.problem.curve(config, 100_000 * self.seed + number)
        self.scores.append(next(self._curves[number]))
        return self.scores[-1]
