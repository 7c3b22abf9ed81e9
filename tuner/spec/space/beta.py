"""The beta distribution, as a prior on a range."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Beta:
    """A beta distribution, with the part of `statistics.NormalDist`'s interface that a range uses.

    SciPy is imported on first use, so that reading any other search file stays quick.
    """

    a: float
    b: float

    @property
    def mean(self) -> float:
        """The mean."""
        return self.a / (self.a + self.b)

    @property
    def stdev(self) -> float:
        """The standard deviation."""
        return math.sqrt(self.mean * (1 - self.mean) / (self.a + self.b + 1))

    def cdf(self, value: float) -> float:
        """Returns the probability of a value up to this one."""
        from scipy.special import betainc

        return float(betainc(self.a, self.b, min(max(value, 0), 1)))

    def inv_cdf(self, probability: float) -> float:
        """Returns the value at which `cdf` reaches a probability."""
        from scipy.special import betaincinv

        return float(betaincinv(self.a, self.b, probability))
