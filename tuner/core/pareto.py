"""The Pareto front of points whose every coordinate is better when it is higher."""

from __future__ import annotations

from collections.abc import Mapping, Sequence


def pareto_front(points: Mapping[int, Sequence[float]]) -> list[int]:
    """Returns the keys of the points that no other dominates, with the highest first coordinate first.

    Example:
        >>> pareto_front({0: (1, 5), 1: (2, 2), 2: (1, 1)})
        [1, 0]
    """
    from tuner.core.front import Front  # reading a run with one objective need not wait for NumPy

    front = Front(max(map(len, points.values()), default=0))
    for key in sorted(points, key=lambda key: tuple(points[key]), reverse=True):
        front.add(key, points[key])
    return front.members
