"""Stops a command when its attempt has to end, and never inside a save."""

from __future__ import annotations

import faulthandler
import math
import time

from tuner.core.decisions import Outcome
from tuner.core.states import Cause, TrialState
from tuner.runners.command.execution import Execution
from tuner.runners.command.models.keeper import ModelKeeper
from tuner.runners.command.scores.scorer import Scorer

UNWINDING_SECONDS = 3.0  # for a script's `finally` blocks after `tuner.report` has made it exit, before SIGTERM
SAVE_SECONDS = 120.0  # for which a stop waits for a save to end
SIGNAL_SECONDS = 0.03  # for SIGTERM to arrive, before a script that waits for us goes on to its next save


class Stopper:
    """Decides when one attempt's command gets its SIGTERM.

    Args:
        execution: The command.
        scorer: Says when its scores call for a stop.
        keeper: Says when it is between saves.
        has_timeout: Whether the search has a `timeout`, which waits for no last save.

    Attributes:
        has_stopped: Whether the command has been told to end.
        was_between_saves: Whether no save was under way then.
        order: The order for which a command that had reached its length is stopped, if any.
    """

    def __init__(self, execution: Execution, scorer: Scorer, keeper: ModelKeeper, *, has_timeout: bool) -> None:
        self._execution = execution
        self._scorer = scorer
        self._keeper = keeper
        self._has_timeout = has_timeout
        self._due_at = math.inf  # from then on, the command is stopped as soon as it is between saves
        self.has_stopped = False
        self.was_between_saves = False
        self.order: Outcome | None = None

    def on_exit_at_report(self) -> None:
        """Takes the news that `tuner.report` is about to make the script exit."""
        if not self.has_stopped:
            self._note_stop(is_between_saves=True)
            self._stop_in(UNWINDING_SECONDS)

    def update(self, order: Outcome | None) -> None:
        """Stops the command if that is due and safe. `order` is the planner's, or that of the trial's time limit."""
        if self._due_at == math.inf:
            if self._scorer.calls_for_a_stop:
                self._stop_in(0)
            elif order and self._scorer.on_order(order):
                self._obey(order)
        if self._scorer.calls_for_a_stop and self.order and self.order.cause is Cause.LIMIT:
            self.order = None  # it has gone on beyond its length, so there is no last save to wait for
            self._stop_in(0)
        waited = time.monotonic() - self._due_at
        if waited < 0:
            return
        if self.has_stopped:
            self._execution.stop()
            return
        outcome = self.order or self._scorer.outcome
        is_between_saves = self._keeper.is_between_saves()
        if is_between_saves or waited > SAVE_SECONDS or (outcome and outcome.state.has_crashed):
            self._note_stop(is_between_saves=is_between_saves)
            self._execution.stop()
            time.sleep(SIGNAL_SECONDS)

    def _obey(self, order: Outcome) -> None:
        outcome = self._scorer.outcome
        if outcome is None or outcome.state is not TrialState.COMPLETED:
            self._stop_in(0)
            return
        # It has reached its length, and all that is left is its last save.
        self.order = order
        self._stop_in(SAVE_SECONDS if order.cause is Cause.LIMIT and not self._has_timeout else 0)

    def _note_stop(self, *, is_between_saves: bool) -> None:
        self.has_stopped = True
        self.was_between_saves = is_between_saves
        self._keeper.freeze()

    def _stop_in(self, seconds: float) -> None:
        faulthandler.cancel_dump_traceback_later()  # or the worker would count as hung during the grace period
        self._due_at = min(self._due_at, time.monotonic() + seconds)
