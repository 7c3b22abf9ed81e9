"""Walks a grid, and skips the points that the constraints rule out without building their configs.

Building a config takes about a hundred times as long as testing a condition. Each top-level entry of the space is an
axis. Where a constraint's names each depend on one axis, their values are tabulated once, and it is tested on those.
"""

from __future__ import annotations

import math
import random
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, compress, cycle, islice, product, repeat
from typing import Any, NamedTuple

from tuner.record.values import KeyPath, dotted, walk
from tuner.spec.files.references import referenced_names
from tuner.spec.space.configs import Configs
from tuner.spec.space.constraints import Constraint
from tuner.spec.space.dimensions import Point, Space
from tuner.spec.space.distributions import Choice
from tuner.spec.space.injection import BASE, LOOP, InjectionTarget

MAX_AXIS_POINTS = 20_000
MAX_PREVIEW_SCREENED = 2_000_000
MAX_PREVIEW_BUILT = 5_000


def _overlap(path: str, other: str) -> bool:
    """Returns whether two dotted paths are the same, or one lies inside the other."""
    return f"{path}.".startswith(f"{other}.") or f"{other}.".startswith(f"{path}.")


def _merged(parts: Iterable[Point]) -> Point:
    return {name: position for part in parts for name, position in part.items()}


def _option_values(target: InjectionTarget, choice: Choice) -> Iterator[tuple[KeyPath, Any]]:
    """Yields every value in a choice's options, with each path that it would have once it is injected."""
    for path in target.paths:
        if path[0] == BASE:
            path = path[1:]
        for option in choice.options:
            yield path, option
            yield from walk(option, path)


def _references(configs: Configs) -> list[tuple[str, str]]:
    """Returns each dotted path that may hold a reference, with the path that it refers to."""
    values = [*walk(configs.base), *walk({LOOP: configs.loop})]
    for dimension in configs.space.dimensions.values():
        if dimension.target and isinstance(dimension.distribution, Choice):
            values += _option_values(dimension.target, dimension.distribution)
    references = []
    for path, value in values:
        if isinstance(value, str):
            references += [(dotted(path), name) for name in referenced_names(value, path)]
    return references


class _Column(NamedTuple):
    """The values of one name along its axis. Each holds for `run_length` points in a row, and then they repeat."""

    values: list[Any]
    run_length: int

    def in_grid_order(self) -> Iterator[Any]:
        return chain.from_iterable(map(repeat, cycle(self.values), repeat(self.run_length)))


class _Screen:
    """Tests constraints on tables of values, with one table for each name that they mention."""

    def __init__(self, configs: Configs, axes: list[Space]) -> None:
        self._configs = configs
        self._axes = axes
        self._axis_points = [list(axis.every_point()) for axis in axes]
        self._references = _references(configs)

    def points(self, limit: int | None) -> Iterator[Point]:
        screenable = filter(self._can_screen, self._configs.constraints)
        results = [self._results(constraint) for constraint in screenable]
        combinations: Iterator[tuple[Point, ...]] = islice(product(*self._axis_points), limit)
        if len(results) == 1:
            combinations = compress(combinations, results[0])
        elif results:
            combinations = compress(combinations, map(all, zip(*results, strict=False)))
        return map(_merged, combinations)

    def _can_screen(self, constraint: Constraint) -> bool:
        return bool(constraint.names) and all(len(self._axes_behind(name)) <= 1 for name in constraint.names)

    def _results(self, constraint: Constraint) -> Iterator[bool]:
        """Yields whether the constraint holds, for each point of the grid in order."""
        columns = [self._column(name) for name in constraint.names]
        all_integers = all(type(value) is int for column in columns for value in column.values)
        test = constraint.compiled(for_integers=all_integers)
        return map(test, *(column.in_grid_order() for column in columns))

    def _paths_read(self, name: str) -> set[str]:
        """Returns the paths that the value of a name depends on, through any chain of references."""
        paths = {name}
        if name in self._configs.targets:
            paths.update(self._configs.targets[name].names)
        waiting = list(paths)
        while waiting:
            path = waiting.pop()
            for holder, target in self._references:
                if _overlap(path, holder) and target not in paths:
                    paths.add(target)
                    waiting.append(target)
        return paths

    def _axes_behind(self, name: str) -> list[int]:
        """Returns the axes that can change the value of a name."""
        read = self._paths_read(name)
        found = []
        for index, axis in enumerate(self._axes):
            targets = [dimension.target for dimension in axis.dimensions.values() if dimension.target]
            written = [path for target in targets for path in target.names]
            if axis.size > 1 and any(_overlap(path, other) for path in read for other in written):
                found.append(index)
        return found

    def _column(self, name: str) -> _Column:
        """Tabulates a name that depends on at most one axis."""
        parts = [points[0] for points in self._axis_points]
        axes = self._axes_behind(name)
        if not axes:
            return _Column([self._value_at(parts, name)], sys.maxsize)
        (axis,) = axes
        values = []
        for point in self._axis_points[axis]:
            parts[axis] = point
            values.append(self._value_at(parts, name))
        run_length = math.prod(len(points) for points in self._axis_points[axis + 1 :])
        return _Column(values, min(run_length, sys.maxsize))

    def _value_at(self, parts: list[Point], name: str) -> Any:
        return self._configs.value_of(self._configs.at(_merged(parts)), name)


def grid_points(configs: Configs, limit: int | None = None) -> Iterator[Point]:
    """Yields the points among the grid's first `limit` that may be allowed, in order. Some may still be ruled out."""
    axes = [Space([root]) for root in configs.space.roots]
    if not configs.constraints or any(axis.size > MAX_AXIS_POINTS for axis in axes):
        return islice(configs.space.every_point(), limit)
    return _Screen(configs, axes).points(limit)


def preview_points(configs: Configs, wanted: int, rng: random.Random) -> Iterator[Point]:
    """Yields points in which to look for `wanted` allowed ones: the grid's in order, then draws if that takes long."""
    built = 0
    for point in islice(grid_points(configs, MAX_PREVIEW_SCREENED), wanted + MAX_PREVIEW_BUILT):
        built += 1
        yield point
    if built == wanted + MAX_PREVIEW_BUILT or configs.space.size > MAX_PREVIEW_SCREENED:
        yield from configs.random_points(rng)
