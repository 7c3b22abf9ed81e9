"""Keeps a failure or a divergence on a shared card off the record, until it is known not to stem from sharing."""

from __future__ import annotations

import re

from tuner.cluster.pool.retries import may_stem_from_sharing
from tuner.core.decisions import Outcome
from tuner.core.states import Cause, TrialState
from tuner.engine.mailbox import WorkerReport
from tuner.planning.messages import Message
from tuner.record.events import Evaluated, FinalEvaluated


class BadEndings:
    """Withholds the messages that sharing may have spoilt, and knows which kinds of bad ending to believe.

    Args:
        is_own_loop: Whether trials train in the built-in loop, which catches no error, so it hides none.
        ends_at_nan: Whether a score that is not a number ends its trial.
    """

    def __init__(self, *, is_own_loop: bool, ends_at_nan: bool) -> None:
        self._is_own_loop = is_own_loop
        self._ends_at_nan = ends_at_nan
        self._believed: set[str] = set()  # the kinds that have come alone, with memory to spare
        self._divergences: dict[int, list[Message]] = {}  # of slots whose attempts have yet to end
        self._failed_finals: dict[int, Outcome] = {}  # likewise

    def withhold_failed_final(self, slot: int, report: WorkerReport) -> None:
        """Turns a final evaluation that sharing may have spoilt into the attempt's failure, so that it runs again."""
        for message in list(report.messages):
            if isinstance(message, FinalEvaluated) and message.error:
                failure = Outcome(TrialState.FAILED, message.error)
                if may_stem_from_sharing(failure):
                    report.messages.remove(message)
                    self._failed_finals[slot] = failure
        if report.outcome:
            report.outcome = self._failed_finals.pop(slot, report.outcome)

    def withhold_divergence(self, slot: int, report: WorkerReport) -> None:
        """Keeps a score that ends its trial off the record, until the outcome shows whether it counts."""
        messages, report.messages = report.messages, []
        for message in messages:
            if isinstance(message, Evaluated) and message.score is None and (message.is_returned or self._ends_at_nan):
                self._divergences.setdefault(slot, [])
            self._divergences.get(slot, report.messages).append(message)

    def take_withheld(self, slot: int) -> list[Message]:
        """Returns the messages that were kept back from the slot's attempt, which has ended."""
        return self._divergences.pop(slot, [])

    def forget(self, slot: int) -> None:
        """Takes a slot that has closed."""
        self._failed_finals.pop(slot, None)
        self._divergences.pop(slot, None)

    def is_doubted(self, outcome: Outcome) -> bool:
        """The user's code may have caught the error in silence, so each kind is doubted until it comes alone."""
        return _could_hide_an_error(outcome) and not self._is_own_loop and _kind_of(outcome) not in self._believed

    def believe(self, outcome: Outcome) -> None:
        """Takes an ending that has come without a sign that memory was short, and that stands."""
        if _could_hide_an_error(outcome):
            self._believed.add(_kind_of(outcome))


def _could_hide_an_error(outcome: Outcome) -> bool:
    return outcome.state is TrialState.DIVERGED or outcome.cause in (Cause.EXCEPTION, Cause.BAD_REPORT)


def _kind_of(outcome: Outcome) -> str:
    return re.sub(r"\d+", "", (outcome.reason or "").partition("\n")[0])
