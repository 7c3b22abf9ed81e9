"""Learns how long a function or a command trains, and in which counter, from the trainings that have ended."""

from __future__ import annotations

import math
import statistics
from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from tuner.core.progress import Progress
from tuner.core.states import TrialState

COUNTERS = ("epochs", "own_epochs", "steps")  # of those that are equally constant, the first is used
PLATEAU_FACTOR = 2  # a training that plateaued is taken to have been halfway
MAX_ESTIMATED_FRACTION = 0.99  # only the training itself can say that it is complete
MAX_TRAININGS = 25  # that are compared, after which the length stays as it is
TOLERANCE = 0.05  # lengths and positions that differ by a smaller share count as the same


@dataclass(frozen=True, slots=True)
class Length:
    """The usual length of a training.

    Attributes:
        counter: The field of `Progress` that says how far a training is.
        total: Its value at the end.
        first_share: The share of the length at which the first trained score came.
        has_an_end: Whether a training has ended by itself. If none has, `total` is a guess.
    """

    counter: str
    total: float
    first_share: float
    has_an_end: bool


def with_fraction(at: Progress, length: Length | None) -> Progress:
    """Returns a position in a training without `loop.length`, with its fraction. That is 0 if no length is known."""
    if at.is_complete:
        return replace(at, is_open_ended=True)
    share = at[length.counter] / length.total if length else 0.0
    return replace(at, fraction=min(max(0.0, share), MAX_ESTIMATED_FRACTION), is_open_ended=True)


def _spread(values: Sequence[float]) -> float:
    """Returns the mean distance from the median, as a share of the median."""
    median = statistics.median(values)
    return statistics.fmean(abs(value - median) for value in values) / median


def _counts_up(positions: Sequence[Progress], counter: str) -> bool:
    """An inner counter beside an epoch does not, and nor does one that a second phase starts again."""
    values = [at[counter] for at in positions]
    return values[-1] > max(0, values[0]) and all(earlier <= later for earlier, later in pairwise(values))


class LengthEstimate:
    """Finds the counter whose last value is the same in every training.

    Under a tuned batch size that is the epoch, and in reinforcement learning it is the step.

    Attributes:
        usual: The length, or None before any training has ended. It is replaced only when it changes by much.
    """

    def __init__(self) -> None:
        self.usual: Length | None = None
        self._completed: list[int] = []
        self._longest_plateaued = 0
        self._totals: dict[str, list[float]] = {counter: [] for counter in COUNTERS}
        self._constant: list[str] = []  # the counters that may be the constant one
        self._longest: Sequence[Progress] = ()  # where the training with the most reports made them

    @property
    def reports(self) -> int | None:
        """The median number of reports in a completed training, or None before any training has ended."""
        if self._completed:
            return self._completed[len(self._completed) // 2]
        return PLATEAU_FACTOR * self._longest_plateaued or None

    def add(self, ending: TrialState, positions: Sequence[Progress]) -> None:
        """Takes note of a training that has completed or plateaued after reports at these positions."""
        if not positions:
            return
        if ending is TrialState.PLATEAUED:
            self._longest_plateaued = max(self._longest_plateaued, len(positions))
            if self.usual is None:
                total = PLATEAU_FACTOR * len(positions)
                self.usual = Length("epochs", total, 1 / total, has_an_end=False)
            return
        insort(self._completed, len(positions))
        if len(self._completed) <= MAX_TRAININGS:
            self._compare(positions)

    def can_place(self, index: int, at: Progress) -> bool:
        """Returns whether it is known how far a training is at its report of this index.

        One training cannot show which counter is constant. That matters only for one that reports at other steps.
        """
        if len(self._constant) < 2:
            return True
        if index >= len(self._longest):
            return False
        return all(
            math.isclose(at[counter], self._longest[index][counter], rel_tol=2 * TOLERANCE)
            for counter in self._constant
        )

    def _compare(self, positions: Sequence[Progress]) -> None:
        if len(positions) > len(self._longest):
            self._longest = positions
        for counter in list(self._totals):
            if counter == "epochs" or _counts_up(positions, counter):
                self._totals[counter].append(positions[-1][counter])
            elif len(positions) > 1:
                del self._totals[counter]
        spreads = {counter: _spread(totals) for counter, totals in self._totals.items() if totals}
        least = min(spreads.values())
        self._constant = [counter for counter, spread in spreads.items() if spread <= least + TOLERANCE / 2]
        counter = self._constant[0]
        total = statistics.median_high(self._totals[counter])
        held = self.usual
        if held and held.has_an_end and held.counter == counter and math.isclose(held.total, total, rel_tol=TOLERANCE):
            return
        first = next((at[counter] for at in self._longest if at.steps and at[counter] > 0), total)
        self.usual = Length(counter, total, min(1.0, first / total), has_an_end=True)
