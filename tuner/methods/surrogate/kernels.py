"""The Matérn 5/2 kernel, which the models of scores and of crashes share."""

from __future__ import annotations

import numpy as np


def matern_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns the distance from each row of `a` to each row of `b`, times the square root of 5."""
    squared = a @ (-10 * b.T)
    squared += 5 * (a * a).sum(axis=1)[:, None]
    squared += 5 * (b * b).sum(axis=1)
    return np.asarray(np.sqrt(np.maximum(squared, 0)))


def matern(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns the correlation of each row of `a` with each row of `b`. Both are in units of the length scales."""
    r = matern_distances(a, b)
    return np.asarray((1 + r * (1 + r / 3)) * np.exp(-r))
