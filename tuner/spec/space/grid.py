"""Walks a grid, and skips the points that the constraints rule out without building their configs.

A constraint is tested as soon as the dimensions behind its names are set, so one test may rule out a whole part of the
grid. Building a config takes far longer than a test, so the values of each name are remembered. So are the
verdicts on a dimension's positions, which repeat for as long as only dimensions change that no constraint names.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from tuner.spec.files.document import Document
from tuner.spec.files.references import Reference, references_in, with_referenced
from tuner.spec.space.configs import MAX_DRAWS, Configs
from tuner.spec.space.constraints import Constraint
from tuner.spec.space.dimensions import Dimension, Point, Space
from tuner.spec.space.distributions import Choice
from tuner.spec.space.injection import BASE, LOOP

PREVIEW_STEPS = 100_000  # about a second


def _references(configs: Configs) -> list[Reference]:
    """Returns every reference that a config may hold: in the base, in the loop, or in an option that is injected."""
    references = [*references_in(configs.base), *references_in(configs.loop, (LOOP,))]
    for dimension in configs.space.dimensions.values():
        if dimension.target and isinstance(dimension.distribution, Choice):
            for path in dimension.target.paths:
                for option in dimension.distribution.options:
                    references += references_in(option, path[1:] if path[0] == BASE else path)
    return references


class _Name:
    """A name in a constraint.

    Attributes:
        dimensions: The ids of the dimensions that can change its value, through any chain of references.
        size: The most values that it can have.
    """

    def __init__(self, name: str, configs: Configs, references: list[Reference]) -> None:
        self._name = name
        self._configs = configs
        self._values: dict[tuple[float | None, ...], Any] = {}
        own_paths = configs.targets[name].names if name in configs.targets else []
        paths = with_referenced([name, *own_paths], references)
        behind = [
            dimension
            for dimension in configs.space.dimensions.values()
            if dimension.target and dimension.target.overlaps_any(paths)
        ]
        self.dimensions = [dimension.id for dimension in behind]
        self.size = math.prod(dimension.distribution.size for dimension in behind)

    def value_at(self, beginning: Point) -> Any:
        """Returns its value in the points that begin in this way."""
        key = tuple(map(beginning.get, self.dimensions))
        if key not in self._values:
            point = self._configs.space.draw(lambda dimension: beginning.get(dimension.id, 0.0))
            self._values[key] = self._configs.value_of(self._configs.at(point), self._name)
        return self._values[key]


class _Screen:
    """Tests one constraint on the beginnings of points."""

    def __init__(self, constraint: Constraint, configs: Configs, references: list[Reference]) -> None:
        self.names = [_Name(name, configs, references) for name in constraint.names]
        self._evaluate = constraint.evaluator()
        self._order = {name: index for index, name in enumerate(configs.space.dimensions)}
        self._last_needed = max((self._order[behind] for name in self.names for behind in name.dimensions), default=0)

    def is_viable(self, beginning: Point, latest: Dimension, following: Dimension | None) -> bool:
        """Returns False if this step of the walk has settled the constraint's names, and they break it."""
        was_settled = self._order[latest.id] > self._last_needed
        is_settled = following is None or self._order[following.id] > self._last_needed
        if was_settled or not is_settled:
            return True
        values = [name.value_at(beginning) for name in self.names]
        try:
            return self._evaluate(values)
        except ValueError:
            return False


def grid_points(configs: Configs, max_steps: int | None = None) -> Iterator[Point]:
    """Yields the grid's points that may be allowed, in order. Some may still be ruled out.

    Args:
        configs: Has the space and the constraints.
        max_steps: Where to give up. A step is a point, or a part of the grid that one test has ruled out.
    """
    references = _references(configs) if configs.constraints else []
    screens = [_Screen(constraint, configs, references) for constraint in configs.constraints]
    # A name with more values than this is no quicker to screen than to build.
    screens = [screen for screen in screens if all(name.size <= MAX_DRAWS for name in screen.names)]
    dimensions = configs.space.dimensions
    deciding = {behind for screen in screens for name in screen.names for behind in name.dimensions}
    deciding |= {dimension.id for dimension in dimensions.values() if dimension.branches}

    def screened(beginning: Point, dimension: Dimension, later: Dimension | None) -> Iterator[float | None]:
        for position in dimension.distribution.positions():
            point = {**beginning, dimension.id: position}
            following = next(iter(dimension.opened_at(position)), later)
            yield position if all(screen.is_viable(point, dimension, following) for screen in screens) else None

    @lru_cache(MAX_DRAWS)
    def remembered(beginning: tuple[tuple[str, float], ...], dimension: str, later: str | None) -> list[float | None]:
        return list(screened(dict(beginning), dimensions[dimension], dimensions[later] if later else None))

    def positions_of(beginning: Point, dimension: Dimension, later: Dimension | None) -> Iterator[float | None]:
        if dimension.distribution.size > MAX_DRAWS:
            return screened(beginning, dimension, later)
        what_matters = tuple((name, position) for name, position in beginning.items() if name in deciding)
        return iter(remembered(what_matters, dimension.id, later.id if later else None))

    return (point for point in islice(configs.space.walk(positions_of), max_steps) if point is not None)


def preview_points(configs: Configs, wanted: int, rng: random.Random) -> Iterator[Point]:
    """Yields points in which to look for `wanted` allowed ones: the grid's in order, then draws if that takes long."""
    yield from islice(grid_points(configs, wanted + PREVIEW_STEPS), wanted + MAX_DRAWS)
    if configs.space.size > wanted + MAX_DRAWS:
        yield from islice(configs.random_points(rng), MAX_DRAWS)


def check_grid_is_finite(document: Document, space: Space) -> None:
    """Reports the dimensions whose values cannot be listed."""
    for dimension in space.dimensions.values():
        if dimension.distribution.size == math.inf:
            document.fault(dimension.path, "a grid cannot list a continuous range. Give a list of values, or a step.")
