"""Finds the base config in the search space, so that `auto` can start from what the user already knows."""

from __future__ import annotations

import math
from typing import Any

from tuner.spec.files.scalars import is_number
from tuner.spec.space.configs import Candidate, Configs
from tuner.spec.space.dimensions import Dimension, Point
from tuner.spec.space.distributions import Choice, Distribution
from tuner.spec.space.injection import Assignment

MIN_PRIOR_TAIL = 1e-4


def _holds(distribution: Distribution, value: Any) -> bool:
    """Within its bounds, a range holds only the multiples of its step, and nothing far out in the tail of its prior."""
    position = distribution.position_of(value)
    if position is None:
        return False
    if isinstance(distribution, Choice):
        return True
    if distribution.prior and min(position, 1 - position) < MIN_PRIOR_TAIL:
        return False
    return not distribution.step or math.isclose(distribution.value_at(position), value)


def base_candidate(configs: Configs) -> Candidate | None:
    """Returns the base as a point of the space, with its values exactly as written, or None if it is not one."""
    base = configs.assign([])
    point = configs.space.locate(base.value_at)
    if point is None or configs.allowed_at(point) is None:
        return None
    assignments = []
    for name in point:
        dimension = configs.space.dimensions[name]
        if dimension.target:
            value = base.value_at(dimension.target)
            if not _holds(dimension.distribution, value):
                return None
            assignments.append(Assignment(dimension.target, value, dimension.depth))
    candidate = configs.assign(assignments, point)
    # One key may reach several places, in which the base has different values.
    if candidate.config != base.config or configs.violation(candidate):
        return None
    return candidate


def _nearest_position(dimension: Dimension, value: Any) -> float | None:
    distribution = dimension.distribution
    if not is_number(value):
        return distribution.position_of(value)
    if not isinstance(distribution, Choice):
        return distribution.position_of(min(max(value, distribution.low), distribution.high))
    if distribution.is_ordered:
        value = min(distribution.options, key=lambda option: abs(option - value))
    return distribution.position_of(value)


def nearest_to_base(configs: Configs) -> Point:
    """Returns the position nearest to the base's value, for each dimension that has one.

    A weight decay of 0, say, lies just outside a log range, and the rest of that base is still worth starting from.
    The result is empty unless most of the base's values are in the space.
    """
    base = configs.assign([])
    nearest = {}
    inside = 0
    for dimension in configs.space.roots:
        if dimension.target is None:
            continue
        value = base.value_at(dimension.target)
        inside += _holds(dimension.distribution, value)
        position = _nearest_position(dimension, value)
        if position is not None:
            nearest[dimension.id] = position
    if 2 * inside <= len(configs.space.roots):
        return {}
    return nearest
