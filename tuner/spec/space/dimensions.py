"""The search space: dimensions, some of which exist only under a branch of another."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tuner.record.values import KeyPath
from tuner.spec.files.document import Document
from tuner.spec.space.distribution_syntax import parse_distribution
from tuner.spec.space.distributions import Choice, Distribution
from tuner.spec.space.injection import Assignment, InjectionTarget, TargetIndex

ALLOCATE = "allocate|"
NESTED = "nested|"
Point = dict[str, float]  # a position from 0 to 1 for each active dimension, by id


@dataclass
class Dimension:
    """One thing that a sampler chooses: the value of an `allocate|` entry, or the branch of a `nested|` choice.

    Attributes:
        id: A name that is unique in the space, such as `nested|tokens/1/ngram`.
        label: The entry's key without its prefix, such as `ngram`.
        distribution: Its values. For a choice of branches, these are the branches' indices.
        path: Where it is in the search file.
        depth: The number of `nested|` entries around it.
        under: The branch that each enclosing choice has to take for it to be active, by the choice's id.
        target: For an `allocate|` entry, the places that it sets.
        branches: For a `nested|` choice, the dimensions of each branch.
    """

    id: str
    label: str
    distribution: Distribution
    path: KeyPath
    depth: int
    under: dict[str, int]
    target: InjectionTarget | None = None
    branches: list[list[Dimension]] = field(default_factory=list)

    def opened_at(self, position: float) -> list[Dimension]:
        """Returns the dimensions that become active when this one takes a position."""
        if not self.branches:
            return []
        return self.branches[int(self.distribution.value_at(position))]


def _count_points(dimensions: list[Dimension]) -> float:
    count = 1.0
    for dimension in dimensions:
        if dimension.branches:
            count *= sum(map(_count_points, dimension.branches))
        else:
            count *= dimension.distribution.size
    return count


def _all_dimensions(dimensions: list[Dimension]) -> Iterator[Dimension]:
    for dimension in dimensions:
        yield dimension
        for branch in dimension.branches:
            yield from _all_dimensions(branch)


class _Step(NamedTuple):
    """A dimension that `Space.walk` is part of the way through."""

    point_before: Point
    dimension: Dimension
    positions_left: Iterator[float | None]
    later_dimensions: list[Dimension]


class Space:
    """A tree of dimensions.

    Attributes:
        roots: The dimensions that are always active.
        dimensions: All of them by id, in the file's order.
        size: The number of points, which is infinite if any range is continuous.
    """

    def __init__(self, roots: list[Dimension]) -> None:
        self.roots = roots
        self.dimensions = {dimension.id: dimension for dimension in _all_dimensions(roots)}
        self.size = _count_points(roots)

    def distributions_of(self, key: str) -> list[Distribution]:
        """Returns the distribution of each `allocate|` entry with this key. Each branch may have one."""
        entries = (dimension for dimension in self.dimensions.values() if dimension.target)
        return [entry.distribution for entry in entries if entry.label == key]

    def draw(self, pick: Callable[[Dimension], float]) -> Point:
        """Returns a point, with a position from `pick` for each active dimension that has more than one value.

        Example:
            >>> space.draw(lambda dimension: random.random())
        """
        point: Point = {}
        waiting = self.roots[::-1]
        while waiting:
            dimension = waiting.pop()
            position = 0.5
            if dimension.distribution.size > 1:
                position = pick(dimension)
            point[dimension.id] = position
            waiting += reversed(dimension.opened_at(position))
        return point

    def every_point(self) -> Iterator[Point]:
        """Yields each point of a finite space, in the file's order with the last key changing fastest."""
        return (
            point
            for point in self.walk(lambda _, dimension, __: dimension.distribution.positions())
            if point is not None
        )

    def walk(
        self, positions_of: Callable[[Point, Dimension, Dimension | None], Iterator[float | None]]
    ) -> Iterator[Point | None]:
        """Yields the points as `every_point` does, but one None for all that begin in a way that is ruled out.

        Args:
            positions_of: Gets the beginning of a point, its next dimension, and the one that follows that and its
                branches. It yields each position of the next dimension, or None in the place of one that is ruled out.
        """
        if not self.roots:
            yield {}
            return

        def step_into(beginning: Point, waiting: list[Dimension]) -> _Step:
            first, *later = waiting
            return _Step(beginning, first, positions_of(beginning, first, later[0] if later else None), later)

        # An explicit stack, since a space may have more dimensions than Python allows nested calls.
        stack = [step_into({}, self.roots)]
        while stack:
            step = stack[-1]
            for position in step.positions_left:
                if position is None:
                    yield None
                    continue
                point = {**step.point_before, step.dimension.id: position}
                if waiting := step.dimension.opened_at(position) + step.later_dimensions:
                    stack.append(step_into(point, waiting))
                    break
                yield point
            else:
                stack.pop()

    def assignments(self, point: Point) -> list[Assignment]:
        """Returns the values that a point injects."""
        assignments = []
        for name, position in point.items():
            dimension = self.dimensions[name]
            if dimension.target:
                value = dimension.distribution.value_at(position)
                assignments.append(Assignment(dimension.target, value, dimension.depth))
        return assignments

    def locate(self, value_of: Callable[[InjectionTarget], Any]) -> Point | None:
        """Returns the point that gives these values, or None if there is none. This lets samplers learn from `runs`."""
        return _locate_all(self.roots, value_of)


def _locate_all(dimensions: list[Dimension], value_of: Callable[[InjectionTarget], Any]) -> Point | None:
    point: Point = {}
    for dimension in dimensions:
        found = _locate_one(dimension, value_of)
        if found is None:
            return None
        point |= found
    return point


def _locate_one(dimension: Dimension, value_of: Callable[[InjectionTarget], Any]) -> Point | None:
    if dimension.target:
        position = dimension.distribution.position_of(value_of(dimension.target))
        if position is None:
            return None
        return {dimension.id: position}
    for position in dimension.distribution.positions():
        branch = _locate_all(dimension.opened_at(position), value_of)
        if branch is not None:
            return {dimension.id: position, **branch}
    return None


@dataclass(frozen=True)
class _Scope:
    """The `nested|` entries around the one that is being parsed. See `Dimension` for `depth` and `under`."""

    id_prefix: str = ""
    depth: int = 0
    under: dict[str, int] = field(default_factory=dict)


class _Parser:
    """Parses the entries of `space`. An entry with an error is reported to the document and left out."""

    def __init__(self, document: Document, index: TargetIndex | None) -> None:
        self._document = document
        self._index = index

    def parse_entries(self, written: Any, path: KeyPath, scope: _Scope) -> list[Dimension]:
        if not isinstance(written, dict | None):
            message = f"expected a mapping of allocate|KEY and nested|LABEL entries, got {written!r:.60}."
            self._document.fault(path, message)
            return []
        dimensions = []
        for key, value in (written or {}).items():
            label = str(key).partition("|")[2].strip()
            if str(key).startswith(ALLOCATE) and label:
                dimensions += self._parse_allocate(value, (*path, key), label, scope)
            elif str(key).startswith(NESTED) and label:
                dimensions += self._parse_nested(value, (*path, key), label, scope)
            else:
                prefix = ALLOCATE
                if str(key).lower().startswith("nest"):
                    prefix = NESTED
                meant = f"{prefix}{label or key}"
                self._document.fault(
                    (*path, key), f"a key here is allocate|KEY or nested|LABEL. Did you mean {meant!r}?"
                )
        return dimensions

    def _parse_allocate(self, written: Any, path: KeyPath, key: str, scope: _Scope) -> list[Dimension]:
        distribution = None
        try:
            distribution = parse_distribution(written)
        except ValueError as error:
            self._document.fault(path, str(error))
        if self._index is None:
            return []
        try:
            target = self._index.find(key)
        except ValueError as error:
            self._document.fault(path, str(error))
            return []
        if target.reaches_list and isinstance(written, list):
            self._document.fault(
                path,
                "the base has a list here, so a bare list is ambiguous. "
                "Write {choice: [...]} to pick one of its items, or {value: [...]} to set the whole list.",
            )
        if distribution is None:
            return []
        return [Dimension(scope.id_prefix + key, key, distribution, path, scope.depth, scope.under, target)]

    def _parse_nested(self, written: Any, path: KeyPath, label: str, scope: _Scope) -> list[Dimension]:
        name = f"{scope.id_prefix}{NESTED}{label}"
        inner = _Scope(f"{name}/", scope.depth + 1, scope.under)
        if isinstance(written, list):
            self._document.fault(path, "a list of branches goes under `choice:`. Add that key above the list.")
            return []
        if not isinstance(written, dict) or "choice" not in written:
            return self.parse_entries(written, path, inner)

        options = written["choice"]
        if len(written) > 1 or not isinstance(options, list) or not options:
            self._document.fault(
                path, "expected only `choice:`, with a list of mappings. Move other entries out or in."
            )
            return []
        branches = []
        for index, option in enumerate(options):
            branch_scope = replace(inner, id_prefix=f"{name}/{index}/", under={**scope.under, name: index})
            branches.append(self.parse_entries(option, (*path, "choice", index), branch_scope))
        indices = Choice(tuple(range(len(options))))
        return [Dimension(name, label, indices, path, scope.depth, scope.under, branches=branches)]


def _can_both_be_active(first: Dimension, second: Dimension) -> bool:
    return all(first.under.get(name, branch) == branch for name, branch in second.under.items())


def _check_ties(document: Document, space: Space) -> None:
    """Reports the entries that set one key at one depth, where injection could not say which wins."""
    earlier: dict[tuple[str, int], list[Dimension]] = defaultdict(list)
    for dimension in space.dimensions.values():
        if dimension.target is None:
            continue
        rivals = earlier[dimension.target.key, dimension.depth]
        for rival in rivals:
            if _can_both_be_active(dimension, rival):
                message = f"{document.place(rival.path)} sets this key at the same depth, so neither wins."
                document.fault(dimension.path, f"{message} Remove one of the two.")
        rivals.append(dimension)


def parse_space(document: Document, index: TargetIndex | None) -> Space:
    """Returns the space of a search file, without any entries that have errors.

    Args:
        document: The search file. Errors are added to it.
        index: The injection targets of its base. If that could not be read, all but the targets are checked.
    """
    roots = _Parser(document, index).parse_entries(document.data.get("space"), ("space",), _Scope())
    space = Space(roots)
    _check_ties(document, space)
    return space
