"""What all samplers have in common, and the two that learn nothing."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from tuner.methods.history import History
from tuner.spec.space.configs import Candidate, Configs
from tuner.spec.space.dimensions import Point
from tuner.spec.space.grid import grid_points

STARTUP_TRIALS = 8  # random ones, before a sampler that learns takes over

IsUsable = Callable[[Point], bool]


@dataclass(frozen=True)
class Suggestion:
    """A point for the next trial. `source` is recorded as where it came from, in place of the method's name."""

    point: Point
    source: str | None = None
    candidate: Candidate | None = None  # with exact values, which a position only rounds to


def first_usable(points: Iterable[Point], is_usable: IsUsable, source: str | None = None) -> Suggestion | None:
    """Suggests the first of the points that is usable, if any is."""
    for point in points:
        if is_usable(point):
            return Suggestion(point, source)
    return None


class Sampler(Protocol):
    """Chooses the config of the next trial."""

    def suggest(self, history: History, rng: random.Random, is_usable: IsUsable) -> Suggestion | None:
        """Returns a point of `history.space`, or None to leave this trial to a random draw.

        Args:
            history: The trials so far.
            rng: The only source of randomness, seeded for this trial.
            is_usable: Says whether a point meets the constraints and is untried. The result must pass it.
        """


class RandomSampler:
    """Random search (Bergstra and Bengio 2012, "Random Search for Hyper-Parameter Optimization")."""

    def suggest(self, history: History, rng: random.Random, is_usable: IsUsable) -> Suggestion | None:
        return None


class GridSampler:
    """Goes through a finite space in the file's order."""

    def __init__(self, configs: Configs) -> None:
        self._points = grid_points(configs)

    def suggest(self, history: History, rng: random.Random, is_usable: IsUsable) -> Suggestion | None:
        return first_usable(self._points, is_usable)
