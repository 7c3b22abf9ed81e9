"""Whether ranks at a rung can be trusted, going by the trials that have finished since they passed it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

MIN_PAIRS = 3  # by which pairs that kept their order have to outnumber the others, so three curves at least
SIGNIFICANT = 2  # standard deviations, which takes four curves at least
SMALL_SHARE = 0.1  # of what training has yet to gain
MIN_TAKEOFF = 0.02  # of the score; a curve that gains less has never left the level of chance


class Passage(NamedTuple):
    """A finished trial that passed the rung. Its values are signed so that higher is better."""

    at_rung: float
    final: float
    noise: float
    is_flat_so_far: bool
    jumps_later: bool


def agreement(passages: Sequence[Passage]) -> int:
    """Returns Kendall's S: the pairs that kept their order at the rung, less those that swapped. Noise makes a tie."""
    total = 0
    for one, other in combinations(passages, 2):
        early = one.at_rung - other.at_rung
        late = one.final - other.final
        if min(abs(early), abs(late)) > one.noise + other.noise:
            total += 1 if (early > 0) == (late > 0) else -1
    return total


class Evidence:
    """What the finished trials say of one rung.

    Args:
        passages: Those that passed it. There is at least one.

    Attributes:
        misleads: Whether those that trailed there have ended ahead, more often than chance would have it.
    """

    def __init__(self, passages: Sequence[Passage]) -> None:
        count = len(passages)
        self._agreement = agreement(passages)
        # Trials that finish have all done well at the rung, so their order there may well say nothing. That is no
        # fault of the rung, and only a reversal counts against it. This is the variance of S for unrelated ranks.
        self.misleads = self._agreement < -SIGNIFICANT * math.sqrt(count * (count - 1) * (2 * count + 5) / 18)
        best = max(passages, key=lambda passage: passage.final)
        self._best_final = best.final
        self._is_flat_so_far = best.is_flat_so_far
        self._jumps_later = statistics.median_high(passage.jumps_later for passage in passages)

    def is_before_learning(self, top: float, median: float) -> bool:
        """Returns whether no trial has taken off by the rung, given the best and the median of all values there."""
        to_come = self._best_final - top
        return self._is_flat_so_far and to_come > max(MIN_TAKEOFF * abs(top), (top - median) / SMALL_SHARE)

    def allows_pruning(self, top: float, value: float) -> bool:
        """Returns whether a trial with this value at the rung can be given up for good, given the best value there.

        Until early ranks are seen to hold, it has to trail by more than all that training has yet to gain.
        """
        if self._agreement >= MIN_PAIRS:
            return True
        return self._agreement >= 0 and not self._jumps_later and top - value >= self._best_final - top
