"""Follows a running command: passes its scores on, and stops it when its attempt has to end."""

from __future__ import annotations

import faulthandler
import os
import time

from tuner.core.decisions import Outcome
from tuner.core.states import TrialState
from tuner.core.tradeoffs import Tradeoffs
from tuner.runners.base import WorkerContext
from tuner.runners.command import endings
from tuner.runners.command.execution import Execution, Launch
from tuner.runners.command.inbox import Message
from tuner.runners.command.printed import PrintedScores
from tuner.runners.command.sources import ScoreSources
from tuner.runners.command.startup.tuner_connection import GET_CHECKPOINT, REPORT
from tuner.runners.reported import ReportedAttempt
from tuner.search.attempts import Attempt
from tuner.search.reporter import Reporter

UNWINDING_SECONDS = 3.0  # for a script's `finally` blocks after `tuner.report` has made it exit, before SIGTERM
SEARCHED_LINES = 200  # for the cause of a failure
STANDARD_OUTPUT = 1  # which the worker has pointed at the trial's log


def _write_to_log(output: bytes) -> None:
    while output:
        output = output[os.write(STANDARD_OUTPUT, output) :]


class _Follower:
    """Passes a running command's evaluations on, and stops the command once its attempt has to end.

    Attributes:
        outcome: How the attempt ends, if the search has decided that and not the command.
    """

    def __init__(self, execution: Execution, reported: ReportedAttempt, reporter: Reporter) -> None:
        self._execution = execution
        self._reported = reported
        self._reporter = reporter
        self._stop_at: float | None = None
        self.outcome: Outcome | None = None

    def follow(self) -> None:
        """Returns once all of the command's processes are gone."""
        for message in self._execution.messages():
            if message is None:
                self._check_for_orders()
            elif message.source == GET_CHECKPOINT:
                folder = self._reported.resume()
                message.answer(str(folder or ""))
            else:
                self._on_evaluation(message)

    def _on_evaluation(self, message: Message) -> None:
        was_over = self.outcome is not None
        if not was_over:
            self.outcome = self._reported.report(message.metrics or {}, message.checkpoint)
        message.answer(self.outcome is None)
        if self.outcome is None:
            return
        if message.source == REPORT:
            self._stop_in(UNWINDING_SECONDS)
        # A script that has just reached `loop.length` may be about to save its model. It runs on until its next score.
        elif was_over or self.outcome.state is not TrialState.COMPLETED:
            self._stop_in(0)

    def _check_for_orders(self) -> None:
        if self._stop_at is not None:
            if time.monotonic() >= self._stop_at:
                self._execution.stop()
            return
        ending = self._reported.outcome_if_out_of_time()
        if decision := self._reporter.decision:
            ending = decision.outcome()
        if ending:
            self.outcome = self.outcome or ending
            self._stop_in(0)

    def _stop_in(self, seconds: float) -> None:
        if self._stop_at is None:
            self._stop_at = time.monotonic() + seconds
            faulthandler.cancel_dump_traceback_later()  # or the worker would count as hung during the grace period
            self._check_for_orders()


def run_command(context: WorkerContext, attempt: Attempt, reporter: Reporter, launch: Launch) -> Outcome:
    """Runs a command until it ends or has to, and returns how its attempt has ended."""
    objective = context.settings.objective
    others = Tradeoffs.of(objective.model_dump()).metrics
    printed = PrintedScores(objective.metric, objective.pattern, others)
    sources = ScoreSources(objective.metric, None, others)
    with (
        ReportedAttempt(context, attempt, reporter) as reported,
        Execution(launch.arguments, launch.folder, launch.environment, printed, sources, _write_to_log) as execution,
    ):
        follower = _Follower(execution, reported, reporter)
        follower.follow()
        try:
            exit_code = execution.exit_code()
        except OSError as error:
            return endings.cannot_start(error)
        if follower.outcome:
            return follower.outcome
        if exit_code:
            return endings.failure(exit_code, printed.last_lines(SEARCHED_LINES))
        if not reported.has_scores:
            names = list(dict.fromkeys([*sources.names, *printed.names_seen()]))
            return endings.no_score(objective, names, printed.last_lines(SEARCHED_LINES))
        return reported.finish()
