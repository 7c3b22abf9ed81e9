"""How much trying a config is worth."""

from __future__ import annotations

import math

import numpy as np
from scipy.special import ndtr


def expected_improvement(mean: np.ndarray, sd: np.ndarray, best: float) -> np.ndarray:
    """Returns the mean amount by which a normal variable exceeds `best` (Jones et al. 1998)."""
    z = (mean - best) / sd
    density = np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return np.asarray(sd * (z * ndtr(z) + density))
