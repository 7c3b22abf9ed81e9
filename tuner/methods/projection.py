"""Finds where a config lies in a space that need not hold it, so that its result can still inform a sampler."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

from tuner.spec.files.references import MISSING
from tuner.spec.files.scalars import is_number
from tuner.spec.space.dimensions import Dimension, Point, Space
from tuner.spec.space.distributions import Choice, Distribution
from tuner.spec.space.injection import InjectionTarget

MAX_OVERHANG = 0.5  # of a range's width

ValueOf = Callable[[InjectionTarget], Any]


def _position_near(distribution: Distribution, value: Any) -> float | None:
    """Returns the position of a value or, for a number beyond a range, a position beyond 0 or 1."""
    position = distribution.position_of(value)
    if position is not None or not is_number(value):
        return position
    if isinstance(distribution, Choice):
        if not distribution.is_ordered:
            return None
        return distribution.position_of(min(distribution.options, key=lambda option: abs(option - value)))
    if distribution.log and value <= 0:
        return 0.0
    return min(max(distribution.extrapolated_position(value), -MAX_OVERHANG), 1 + MAX_OVERHANG)


def _place_value(dimension: Dimension, value: Any, is_tuned: bool, rng: random.Random) -> float | None:
    distribution = dimension.distribution
    if distribution.size == 1:
        is_other_branch = dimension.under and is_tuned and distribution.position_of(value) is None
        return None if is_other_branch else 0.5
    position = _position_near(distribution, value)
    if position is None and not is_tuned:
        return rng.random()  # which favours no option, and leaves what the result says about the other dimensions
    return position


def _place_all(
    dimensions: list[Dimension], value_of: ValueOf, is_tuned: Callable[[str], bool], rng: random.Random
) -> Point | None:
    point: Point = {}
    for dimension in dimensions:
        if target := dimension.target:
            value = value_of(target)
            position = _place_value(dimension, value, value is not MISSING and is_tuned(target.key), rng)
            if position is None:
                return None
            point[dimension.id] = position
            continue
        fitting = []
        for position in dimension.distribution.positions():
            inner = dimension.opened_at(position)
            branch = _place_all(inner, value_of, is_tuned, rng)
            if branch is not None:
                fitting.append((_exact_matches(inner, value_of), rng.random(), {dimension.id: position, **branch}))
        if not fitting:
            return None
        point |= max(fitting, key=lambda fit: fit[:2])[2]
    return point


def _exact_matches(dimensions: list[Dimension], value_of: ValueOf) -> int:
    return sum(
        dimension.distribution.position_of(value_of(dimension.target)) is not None
        for dimension in dimensions
        if dimension.target
    )


def place(space: Space, value_of: ValueOf, is_tuned: Callable[[str], bool], seed: int) -> Point | None:
    """Returns the point nearest to a config, or None if the config took a choice or a branch that the space lacks.

    Args:
        space: The search space as it is now.
        value_of: Gives the config's value for a key of the space, or MISSING.
        is_tuned: Says whether the config's own search chose the value of a key.
        seed: For the positions of the values that are unknown.
    """
    return space.locate(value_of) or _place_all(space.roots, value_of, is_tuned, random.Random(seed))
