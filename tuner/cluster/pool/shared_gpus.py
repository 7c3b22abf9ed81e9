"""Gives a trial that ran out of memory on a shared GPU another try, with a whole card to itself."""

from __future__ import annotations

import re
import time
from collections import deque
from collections.abc import Collection

from tuner.core.decisions import Outcome
from tuner.core.states import Cause, TrialState
from tuner.planning.attempts import Attempt

MAX_WAIT_SECONDS = 60  # for a worker on a card that has been cleared; after that, the other cards are cleared too
_GPU_WORDS = re.compile(r"cuda|cublas|cudnn|\bhip\b|\bgpu\b", re.IGNORECASE)


def is_out_of_gpu_memory(outcome: Outcome) -> bool:
    """Returns whether the attempt failed for lack of memory on a GPU, and not on the host."""
    return outcome.cause is Cause.OUT_OF_MEMORY and _GPU_WORDS.search(outcome.reason or "") is not None


class WholeGpuRetries:
    """Remembers which trials are owed a whole card, and holds their attempts while one is cleared.

    The card's other trials are not disturbed: each of their workers closes when its attempt ends.
    """

    def __init__(self) -> None:
        self.held: deque[Attempt] = deque()
        self._owed: set[int] = set()
        self._card_to_clear: str | None = None
        self._in_use_at = 0.0  # when that card was last seen with a worker on it

    def excuse(self, trial: int, card: str | None) -> Outcome:
        """Returns the outcome to record in place of the trial's failure on this shared card."""
        if not self._owed:
            self._card_to_clear = card
            self._in_use_at = time.monotonic()
        self._owed.add(trial)
        reason = "it ran out of memory on a shared GPU, and is tried again with a card to itself"
        return Outcome(TrialState.PAUSED, reason, Cause.FAULTY_WORKER)

    def is_owed(self, trial: int) -> bool:
        """Returns whether the trial's next attempt has to wait for a whole card."""
        return trial in self._owed

    def take(self) -> Attempt | None:
        """Returns the attempt that has waited longest, for a worker that has a whole card."""
        if not self.held:
            return None
        attempt = self.held.popleft()
        self._owed.discard(attempt.number)
        return attempt

    def note_cards_in_use(self, cards: Collection[str | None]) -> None:
        """Takes the cards of all the workers that have started."""
        if self._card_to_clear in cards:
            self._in_use_at = time.monotonic()

    def needs_card(self, card: str | None) -> bool:
        """Returns whether an idle worker on this card has to close, to make room for a held attempt."""
        if not self.held:
            return False
        # The cleared card may have been lost with its node, or taken by another job.
        return card == self._card_to_clear or time.monotonic() - self._in_use_at > MAX_WAIT_SECONDS
