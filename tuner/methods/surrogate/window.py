"""The trials that `auto` learns from where the search has further objectives."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tuner.core.front import Front
from tuner.record.state import RunState

LATEST_TRIALS = 150
OLDER_TRIALS = 50


class Window:
    """Picks the latest trials and an even cover of the older ones' front, so that a suggestion's cost stops growing.

    Args:
        state: The run's record.
    """

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._front = Front(1 + len(state.tradeoffs.also))
        self._passed = 0  # how many trials have dropped out of the latest
        self._unfinished: list[int] = []  # the places of those that may still improve

    def places(self, numbers: Sequence[int] | np.ndarray) -> list[int]:
        """Returns the places of the trials to learn from, in a list of trials' numbers that grows only at its end."""
        first_latest = max(0, len(numbers) - LATEST_TRIALS)
        older = [*self._unfinished, *range(self._passed, first_latest)]
        self._passed = first_latest
        self._unfinished = []
        for place in older:
            trial = self._state.trials[numbers[place]]
            if not trial.state.is_finished:
                self._unfinished.append(place)
            elif self._state.front([trial]):
                self._front.add(place, self._state.objective_values(trial) or ())
                if len(self._front) > OLDER_TRIALS:
                    self._front.discard(self._front.most_crowded_first()[0])
        return [*sorted(self._front.members + self._unfinished), *range(first_latest, len(numbers))]
