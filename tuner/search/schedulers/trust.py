"""Whether ranks at a rung can be trusted, going by the trials that have finished since they passed it."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from enum import Enum, auto
from itertools import combinations
from typing import NamedTuple

MIN_PAIRS = 3  # by which one order has to outnumber the other, so three curves at least
SMALL_SHARE = 0.1  # of what training gains


class Trust(Enum):
    """What is known of the ranks at a rung."""

    HOLDS = auto()  # nothing speaks against them
    UNPROVEN = auto()  # the curves give reason for doubt, and too few have finished to settle it
    MISLEADS = auto()


class Passage(NamedTuple):
    """A finished trial that passed the rung. Its values are signed so that higher is better."""

    at_rung: float
    final: float
    noise: float
    is_flat_so_far: bool
    jumps_later: bool


def count_pairs(passages: Sequence[Passage]) -> tuple[int, int]:
    """Returns how many pairs kept the order that they had at the rung, and how many swapped, by more than noise."""
    kept = swapped = 0
    for one, other in combinations(passages, 2):
        early = one.at_rung - other.at_rung
        late = one.final - other.final
        if min(abs(early), abs(late)) > one.noise + other.noise:
            kept += (early > 0) == (late > 0)
            swapped += (early > 0) != (late > 0)
    return kept, swapped


class Evidence:
    """What the finished trials say of one rung.

    Args:
        passages: Those that passed it. There is at least one.
    """

    def __init__(self, passages: Sequence[Passage]) -> None:
        self._kept, self._swapped = count_pairs(passages)
        self._best = max(passages, key=lambda passage: passage.final)
        self._jumps_later = statistics.median_high(passage.jumps_later for passage in passages)

    def trust(self, lead: float, gap: float, *, is_final: bool) -> Trust:
        """Returns the verdict.

        Args:
            lead: How far the best of all trials at the rung is ahead of the median one.
            gap: How far it is ahead of the trial in question.
            is_final: Whether a trial that stops there could never resume, which calls for more care.
        """
        kept, swapped, best = self._kept, self._swapped, self._best
        if swapped - kept >= MIN_PAIRS and swapped >= 2 * kept:
            return Trust.MISLEADS
        to_come = best.final - best.at_rung
        if best.is_flat_so_far and lead < SMALL_SHARE * to_come:
            return Trust.UNPROVEN  # no trial has begun to learn, as in a warm-up
        if kept - swapped >= MIN_PAIRS:
            return Trust.HOLDS
        if not self._jumps_later and gap >= (1 if is_final else SMALL_SHARE) * to_come:
            return Trust.HOLDS
        return Trust.MISLEADS if swapped >= max(kept, MIN_PAIRS) else Trust.UNPROVEN
