"""Builds the config and loop settings that a trial gets, from a point of the space or an entry of `runs`."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from tuner.record.values import fingerprint
from tuner.spec.files.references import LOOP_ROOT, MISSING, Resolver, has_references, look_up
from tuner.spec.settings.blocks import SCORING_KEYS, Loop
from tuner.spec.settings.validation import validated
from tuner.spec.space.constraints import Constraint
from tuner.spec.space.dimensions import Point, Space
from tuner.spec.space.distributions import Choice
from tuner.spec.space.injection import BASE, LOOP, Assignment, InjectionTarget, inject

MAX_DRAWS = 20_000
MAX_LISTED_POINTS = 200_000
DRAWS_BEFORE_LISTING = 200


def identity(config: dict[str, Any], loop: dict[str, Any], *, is_exact: bool = False) -> bytes:
    """Returns a digest that is equal for two trials that would train the same thing. If exact, 1 is not 1.0."""
    scoring_settings = [loop.get(key) for key in SCORING_KEYS]
    return hashlib.sha1(fingerprint([config, scoring_settings], is_exact=is_exact).encode()).digest()


@dataclass(frozen=True)
class Candidate:
    """A config that may become a trial.

    Attributes:
        params: The injected values, by key.
        config: The base with those values, and with its references resolved. It shares parts with the base, so copy
            it before it goes to a user's code.
        written_loop: The loop settings, injected and resolved but not yet validated.
        point: Its place in the space, if it has one.
        name: Its name under `runs`, if it has one.
        written_config: The config before its references were resolved.
        is_exact: Whether its identity tells 1 from 1.0.
    """

    params: dict[str, Any]
    config: dict[str, Any]
    written_loop: dict[str, Any]
    point: Point | None = None
    name: str | None = None
    written_config: dict[str, Any] = field(default_factory=dict)
    is_exact: bool = False

    @cached_property
    def loop(self) -> dict[str, Any]:
        """The validated loop settings, with their defaults, as JSON."""
        return Loop.model_validate(self.written_loop).model_dump(mode="json")

    @cached_property
    def identity(self) -> bytes:
        """A digest that is equal for two candidates that would train the same thing."""
        return identity(self.config, self.loop, is_exact=self.is_exact)

    def value_at(self, target: InjectionTarget) -> Any:
        """Returns the value in the first place that a key sets, or MISSING."""
        return target.value_in(self.config, self.written_loop)


class Violation(NamedTuple):
    """A constraint that a config breaks. `error` says why it could not be worked out, and is empty if it was false."""

    constraint: Constraint
    error: str = ""


class Configs:
    """Builds the candidates of one search, and tests them against its constraints.

    Args:
        base: The base config, with its references unresolved.
        loop: The loop settings as written.
        space: The search space.
        constraints: The conditions that every trial's config meets.

    Attributes:
        is_exact: Whether 1 and 1.0 make different configs, as they do once a choice lists such a pair.
    """

    def __init__(self, base: dict[str, Any], loop: dict[str, Any], space: Space, constraints: list[Constraint]) -> None:
        self.base = base
        self.loop = loop
        self.space = space
        self.constraints = constraints
        self.targets = {entry.target.key: entry.target for entry in space.dimensions.values() if entry.target}
        distributions = (dimension.distribution for dimension in space.dimensions.values())
        self.is_exact = any(isinstance(entry, Choice) and entry.has_equal_values for entry in distributions)
        self._tree = {BASE: base, LOOP: loop}
        self._has_references = has_references(self._tree)

    def assign(self, assignments: list[Assignment], point: Point | None = None, name: str | None = None) -> Candidate:
        """Returns the candidate that has these values. With none, it is the base.

        Raises:
            BadReference: If its references form a circle, or expand past a limit.
        """
        tree, params = inject(self._tree, assignments)
        config = tree[BASE]
        loop = tree[LOOP]
        if self._has_references or has_references(params):
            resolver = Resolver(config)
            config = resolver.resolve(config)
            loop = resolver.resolve(loop, LOOP_ROOT)
        return Candidate(params, config, loop, point, name, written_config=tree[BASE], is_exact=self.is_exact)

    def at(self, point: Point) -> Candidate:
        """Returns the candidate at a point, whether or not it is allowed."""
        return self.assign(self.space.assignments(point), point)

    def allowed_at(self, point: Point) -> Candidate | None:
        """Returns the candidate at a point, or None if it breaks a constraint or its loop settings are invalid."""
        candidate = self.at(point)
        return candidate if self.allows(candidate) else None

    def allows(self, candidate: Candidate) -> bool:
        """Returns whether a candidate meets the constraints, and has valid loop settings."""
        return not self.violation(candidate) and validated(Loop, candidate.written_loop)[0] is not None

    def value_of(self, candidate: Candidate, name: str) -> Any:
        """Returns the value of a name in a constraint: a full path, a key of the space, or a loop setting."""
        value = look_up(candidate.config, name)
        if value is not MISSING:
            return value
        if name in self.targets:
            return candidate.params.get(name, candidate.value_at(self.targets[name]))
        return look_up({LOOP: candidate.written_loop}, name)

    def violation(self, candidate: Candidate) -> Violation | None:
        """Returns the first constraint that a candidate breaks, if any."""
        for constraint in self.constraints:
            try:
                if not constraint.holds(partial(self.value_of, candidate)):
                    return Violation(constraint)
            except ValueError as error:
                return Violation(constraint, str(error))
        return None

    def random_points(self, rng: random.Random) -> Iterator[Point]:
        """Yields random points. A small space is then listed whole, so that its last untried point is found."""
        if self.space.size > MAX_LISTED_POINTS:
            yield from self._draws(rng, MAX_DRAWS)
            return
        yield from self._draws(rng, DRAWS_BEFORE_LISTING)
        points = list(self.space.every_point())
        rng.shuffle(points)
        yield from points

    def _draws(self, rng: random.Random, count: int) -> Iterator[Point]:
        for _ in range(count):
            yield self.space.draw(lambda dimension: dimension.distribution.random_position(rng.random()))
