"""Gives a trial another try in a fresh process when its failure could be the fault of a used worker."""

from __future__ import annotations

from collections import Counter, deque

from tuner.core.decisions import Outcome
from tuner.core.states import Cause, TrialState
from tuner.planning.attempts import Attempt

LOSSES_BEFORE_FRESH = 2  # one lost worker is usually a lost node, and a restart costs seconds


class FreshRetries:
    """Remembers which trials are owed a fresh worker, and holds their attempts until one has started.

    A failure that comes again on the fresh worker is the trial's own, so each failure is retried at most once.
    """

    def __init__(self) -> None:
        self.held: deque[Attempt] = deque()
        self._owed: set[int] = set()
        self._losses: Counter[int] = Counter()
        self._excused: set[int] = set()

    def excuse(self, trial: int, reason: str | None) -> Outcome:
        """Returns the outcome to record in place of a failure that may not be the trial's own."""
        self._owed.add(trial)
        self._excused.add(trial)
        return Outcome(TrialState.PAUSED, f"it is tried again on a fresh worker, after {reason}", Cause.FAULTY_WORKER)

    def was_excused(self, trial: int) -> bool:
        """Returns whether the trial has been given another try before."""
        return trial in self._excused

    def count_loss(self, trial: int) -> None:
        """Notes that a used worker died under the trial, as one does at a container's memory limit."""
        self._losses[trial] += 1
        if self._losses[trial] >= LOSSES_BEFORE_FRESH:
            self._owed.add(trial)

    def is_owed(self, trial: int) -> bool:
        """Returns whether the trial's next attempt has to wait for a fresh worker."""
        return trial in self._owed

    def settle(self, trial: int) -> None:
        """Notes that the trial has got its fresh worker."""
        self._owed.discard(trial)
