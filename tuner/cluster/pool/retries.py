"""Gives a trial another try on a new worker, when its failure may have been its worker's fault.

That is so if earlier trials have used the worker's process, or if other trials share its GPU. A failure that comes
again on a new worker, with a card to itself, is the trial's own.
"""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Collection

from tuner.cluster.pool.worker_pool import Slot
from tuner.core.decisions import Outcome
from tuner.core.states import Cause, TrialState
from tuner.engine.cards.monitor import FULL_CARD_WORDS
from tuner.planning.attempts import Attempt

LOSSES_BEFORE_NEW_WORKER = 2  # one lost worker is usually a lost node, and a restart costs seconds
MAX_WAIT_SECONDS = 60  # for a worker on a card that has been cleared; after that, the other cards are cleared too
_GPU_WORDS = re.compile(r"cuda|cublas|cudnn|\bhip\b|\bgpu\b", re.IGNORECASE)


def is_out_of_gpu_memory(outcome: Outcome) -> bool:
    """Returns whether the attempt failed for lack of memory on a GPU, and not on the host."""
    return outcome.cause is Cause.OUT_OF_MEMORY and _GPU_WORDS.search(outcome.reason or "") is not None


def may_stem_from_sharing(outcome: Outcome) -> bool:
    """Returns whether others on its card could have made the attempt end badly, by what the attempt has shown."""
    is_named = _GPU_WORDS.search(outcome.reason or "") or FULL_CARD_WORDS.search(
        f"{outcome.reason} {outcome.traceback}"
    )
    return outcome.state.has_crashed and bool(outcome.cause is Cause.OUT_OF_MEMORY or outcome.lacked_memory or is_named)


def retry_alone(failure: str | None) -> Outcome:
    """Returns the outcome to record in place of a failure beside others."""
    reason = f"it is tried again with a card to itself, after {failure}"
    return Outcome(TrialState.PAUSED, reason, Cause.FAULTY_WORKER)


class Retries:
    """Remembers which trials need a new worker, and holds their attempts until one has started.

    Attributes:
        held: The attempts that wait, with the oldest first.
    """

    def __init__(self) -> None:
        self.held: list[Attempt] = []
        self._need_new_worker: set[int] = set()
        self._need_whole_gpu: set[int] = set()  # some of those
        self._retried: set[int] = set()
        self._losses: Counter[int] = Counter()
        self._card_to_clear: str | None = None
        self._in_use_at = 0.0  # when that card was last seen with a worker on it

    def on_new_worker(self, trial: int, reason: str | None) -> Outcome:
        """Orders a retry, and returns the outcome to record in place of the failure."""
        self._need_new_worker.add(trial)
        self._retried.add(trial)
        return Outcome(TrialState.PAUSED, f"it is tried again on a fresh worker, after {reason}", Cause.FAULTY_WORKER)

    def on_whole_gpu(self, trial: int, card: str, failure: str | None) -> Outcome:
        """Orders a retry for which this card is cleared, and returns the outcome to record in place of the failure."""
        if not self._need_whole_gpu:
            self._card_to_clear = card
            self._in_use_at = time.monotonic()
        self._need_new_worker.add(trial)
        self._need_whole_gpu.add(trial)
        return retry_alone(failure)

    def count_loss(self, trial: int) -> bool:
        """Notes that a worker died under the trial, as at a container's memory limit. Returns whether that recurs."""
        self._losses[trial] += 1
        if self._losses[trial] >= LOSSES_BEFORE_NEW_WORKER:
            self._need_new_worker.add(trial)
        return self._losses[trial] >= LOSSES_BEFORE_NEW_WORKER

    def was_retried(self, trial: int) -> bool:
        """Returns whether `on_new_worker` has been called for the trial before."""
        return trial in self._retried

    def suits(self, slot: Slot, attempt: Attempt) -> bool:
        """Returns whether the attempt may run in this slot."""
        if attempt.number in self._need_whole_gpu and slot.share.shares_gpu:
            return False
        return slot.is_new or attempt.number not in self._need_new_worker

    def take(self, slot: Slot) -> Attempt | None:
        """Returns a held attempt that suits a new slot. Those that need a whole card go first."""
        suited = [attempt for attempt in self.held if slot.is_new and self.suits(slot, attempt)]
        attempt = max(suited, key=lambda attempt: attempt.number in self._need_whole_gpu, default=None)
        if attempt:
            self.held.remove(attempt)
        return attempt

    def note_start(self, trial: int) -> None:
        """Notes that the trial has got the worker that it needed."""
        self._need_new_worker.discard(trial)
        self._need_whole_gpu.discard(trial)

    @property
    def is_clearing_a_card(self) -> bool:
        """Whether a held attempt waits for a whole card."""
        return any(attempt.number in self._need_whole_gpu for attempt in self.held)

    def note_cards_in_use(self, cards: Collection[str]) -> None:
        """Takes the cards of all the workers that have started."""
        if self._card_to_clear in cards:
            self._in_use_at = time.monotonic()

    def needs_card(self, card: str) -> bool:
        """Returns whether a free worker on this card has to close, to make room for a held attempt."""
        if not self.is_clearing_a_card:
            return False
        # The cleared card may have been lost with its node, or taken by another job.
        return card == self._card_to_clear or time.monotonic() - self._in_use_at > MAX_WAIT_SECONDS
