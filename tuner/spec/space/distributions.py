"""The values that a key may take.

Every method picks a position from 0 to 1 and the distribution turns it into a value, so all methods draw from
the same set and follow the same priors.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from itertools import accumulate
from statistics import NormalDist
from typing import Any

from tuner.record.values import fingerprint
from tuner.spec.files.references import MISSING
from tuner.spec.files.scalars import is_number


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


Prior = NormalDist | Beta


@dataclass(frozen=True)
class Choice:
    """A list of values, each of which has an equal share of the positions. `weights` bear on random draws only."""

    options: tuple[Any, ...]
    weights: tuple[float, ...] | None = None

    @property
    def size(self) -> float:
        """The number of values."""
        return len(self.options)

    @cached_property
    def is_ordered(self) -> bool:
        """Whether the values are numbers written in order, so that a surrogate may treat neighbours as alike."""
        if not all(map(is_number, self.options)):
            return False
        return list(self.options) in (sorted(self.options), sorted(self.options, reverse=True))

    @cached_property
    def has_equal_values(self) -> bool:
        """Whether it lists values like 1 and 1.0, which code such as scikit-learn's tells apart."""
        return len(set(map(fingerprint, self.options))) < len(self.options)

    def random_position(self, draw: float) -> float:
        """Returns the position that a uniform draw from 0 to 1 picks."""
        if self.weights is None:
            return draw
        *boundaries, total = accumulate(self.weights)
        return (bisect_right(boundaries, draw * total) + 0.5) / len(self.options)

    def index_at(self, position: float) -> int:
        """Returns the index of the value at a position."""
        return min(int(position * len(self.options)), len(self.options) - 1)

    def value_at(self, position: float) -> Any:
        """Returns the value at a position from 0 to 1."""
        return self.options[self.index_at(position)]

    def position_of(self, value: Any) -> float | None:
        """Returns the position of a value, or None if it is not one of the options."""
        if value is MISSING:
            return None
        wanted = fingerprint(value, is_exact=self.has_equal_values)
        for position, option in zip(self.positions(), self.options, strict=True):
            if fingerprint(option, is_exact=self.has_equal_values) == wanted:
                return position
        return None

    def positions(self) -> Iterator[float]:
        """Yields one position for each value, in order."""
        for index in range(len(self.options)):
            yield (index + 0.5) / len(self.options)


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`.

    Attributes:
        low: The smallest value. If there is a step, both ends are multiples of it.
        high: The largest value.
        log: Whether positions are spread evenly over the values' logarithms.
        step: If set, only its multiples are values. A step that is an int gives ints.
        prior: If set, positions are spread by this distribution of the values, or of their logarithms.
    """

    low: float
    high: float
    log: bool = False
    step: float | None = None
    prior: Prior | None = None

    @property
    def size(self) -> float:
        """The number of values, which is infinite for a continuous range."""
        if self.step:
            return round((self.high - self.low) / self.step) + 1
        if self.low == self.high:
            return 1
        return math.inf

    def random_position(self, draw: float) -> float:
        """Returns the position that a uniform draw from 0 to 1 picks."""
        return draw

    def _to_scale(self, value: float) -> float:
        """Maps a value to the scale on which positions are evenly spread."""
        if self.log:
            value = math.log(value)
        if self.prior:
            value = self.prior.cdf(value)
        return value

    def _from_scale(self, value: float) -> float:
        if self.prior:
            value = self.prior.inv_cdf(min(max(value, 1e-300), 1 - 1e-16))  # it is undefined at 0 and 1
        if self.log:
            value = math.exp(value)
        return value

    @cached_property
    def ends(self) -> tuple[float, float]:
        """Positions 0 and 1, on the scale on which positions are evenly spread."""
        # Half a step on each side gives the two end values as much room as their neighbours.
        margin = (self.step or 0) / 2
        return self._to_scale(self.low - margin), self._to_scale(self.high + margin)

    def value_at(self, position: float) -> float:
        """Returns the value at a position from 0 to 1."""
        start, end = self.ends
        value = self._from_scale(start + position * (end - start))
        value = min(max(value, self.low), self.high)
        if self.step:
            return multiple(round(value / self.step), self.step)
        return float(value)

    def position_of(self, value: Any) -> float | None:
        """Returns the position of a value, or None if it is not a number within the bounds."""
        if not is_number(value) or not self.low <= value <= self.high:
            return None
        return self.extrapolated_position(value)

    def extrapolated_position(self, value: float) -> float:
        """Returns the position of a number, which is below 0 or above 1 for one beyond the bounds."""
        start, end = self.ends
        if end <= start:
            return 0.5
        return (self._to_scale(value) - start) / (end - start)

    def positions(self) -> Iterator[float]:
        """Yields one position for each value of a finite range, in order."""
        for index in range(int(self.size)):
            value = min(self.low + index * (self.step or 0), self.high)
            yield self.position_of(value) or 0.0


Distribution = Choice | Range


def multiple(count: int, step: float) -> float:
    """Returns `count * step` as it would be written, so that three steps of 0.1 give 0.3."""
    if isinstance(step, int):
        return count * step
    return float(count * Decimal(repr(step)))
