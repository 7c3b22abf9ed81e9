"""A Pareto front that is kept up to date one point at a time. Every coordinate is better when it is higher."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np


class Front:
    """The points that no other dominates, each under a key.

    A point dominates another if it is at least as good in every way, and better in some.

    Args:
        dimensions: The number of coordinates of a point.
    """

    def __init__(self, dimensions: int) -> None:
        self._keys = np.empty(0, dtype=int)
        self._points = np.empty((dimensions, 0))  # a column for each key

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, key: int) -> bool:
        return key in self._keys

    @property
    def members(self) -> list[int]:
        """The keys, in the order in which they were added."""
        return list(self._keys.tolist())

    def add(self, key: int, point: Sequence[float]) -> list[int]:
        """Adds a point unless it is dominated, and returns the keys of the members that it pushes out."""
        column = np.array(point, dtype=float)[:, None]
        is_no_worse = (self._points >= column).all(axis=0)
        is_no_better = (self._points <= column).all(axis=0)
        if (is_no_worse & ~is_no_better).any():
            return []
        is_dominated = np.asarray(is_no_better & ~is_no_worse)
        dominated = self._keys[is_dominated]
        if len(dominated):
            self._keep(~is_dominated)
        self._keys = np.concatenate([self._keys, [key]])
        self._points = np.concatenate([self._points, column], axis=1)
        return list(dominated.tolist())

    def discard(self, key: int) -> None:
        """Takes a point out, if it is a member. Those that it pushed out do not come back."""
        self._keep(self._keys != key)

    def most_crowded_first(self) -> list[int]:
        """Returns the keys by their crowding distance (Deb et al. 2002), so that the ends of the front come last."""
        distances = np.zeros(len(self))
        for values in self._points if len(self) else ():
            order = np.argsort(values, kind="stable")
            ordered = values[order]
            distances[order[1:-1]] += (ordered[2:] - ordered[:-2]) / (ordered[-1] - ordered[0] or 1)
            distances[order[[0, -1]]] = np.inf
        return list(self._keys[np.argsort(distances, kind="stable")].tolist())

    def _keep(self, is_kept: np.ndarray) -> None:
        self._keys = self._keys[is_kept]
        self._points = self._points.compress(is_kept, axis=1)


def pareto_front(points: Mapping[int, Sequence[float]]) -> list[int]:
    """Returns the keys of the points that no other dominates, with the highest first coordinate first.

    Example:
        >>> pareto_front({0: (1, 5), 1: (2, 2), 2: (1, 1)})
        [1, 0]
    """
    front = Front(max(map(len, points.values()), default=0))
    for key in sorted(points, key=lambda key: tuple(points[key]), reverse=True):
        front.add(key, points[key])
    return front.members
