"""Follows a running command: passes on all that it gives, and stops it when its attempt has to end."""

from __future__ import annotations

import faulthandler
import os
import time
from collections import defaultdict

from tuner.core.decisions import Outcome
from tuner.runners.base import WorkerContext
from tuner.runners.command import endings
from tuner.runners.command.execution import Execution, Launch, Output
from tuner.runners.command.inbox import Message
from tuner.runners.command.listener import Listener
from tuner.runners.command.scorer import Scorer
from tuner.runners.command.startup.tuner_connection import GET_CHECKPOINT, REPORT
from tuner.runners.reported import ReportedAttempt
from tuner.search.attempts import Attempt
from tuner.search.reporter import Reporter
from tuner.secrets.redaction import LineRedactor
from tuner.spec.settings import Settings

UNWINDING_SECONDS = 3.0  # for a script's `finally` blocks after `tuner.report` has made it exit, before SIGTERM
SEARCHED_LINES = 200  # for the cause of a failure
STANDARD_OUTPUT = 1  # which the worker has pointed at the trial's log


def _write_to_log(output: bytes) -> None:
    while output:
        output = output[os.write(STANDARD_OUTPUT, output) :]


class _Follower:
    """Follows one attempt's command."""

    def __init__(
        self, settings: Settings, attempt: Attempt, execution: Execution, reported: ReportedAttempt, reporter: Reporter
    ) -> None:
        self._objective = settings.objective
        self._attempt = attempt
        self._execution = execution
        self._reported = reported
        self._reporter = reporter
        self._listener = Listener(settings.objective, attempt)
        self._scorer = Scorer(settings, attempt, self._listener.chooser, reported, reporter)
        self._stop_at: float | None = None
        self._redactors: dict[str, LineRedactor] = defaultdict(LineRedactor)  # by stream

    def follow(self) -> Outcome:
        """Returns how the attempt has ended, once all of the command's processes are gone."""
        for event in self._execution.events():
            if event is None:
                self._scorer.update()
                self._stop_if_due()
            elif isinstance(event, Output):
                _write_to_log(self._redactors[event.stream].feed(event.data))
                self._listener.on_output(event)
            else:
                self._on_message(event)
        for redactor in self._redactors.values():
            _write_to_log(redactor.finish())
        try:
            exit_code = self._execution.exit_code()
        except OSError as error:
            return endings.cannot_start(error)
        self._listener.finish()
        self._scorer.finish(has_failed=exit_code != 0)
        return self._scorer.outcome or self._own_ending(exit_code)

    def _on_message(self, message: Message) -> None:
        if message.source == GET_CHECKPOINT:
            message.answer(str(self._reported.resume() or ""))
        elif message.source == REPORT and message.metrics is not None:
            self._scorer.on_report(message.metrics, message.checkpoint, message.resume_state)
            message.answer(self._scorer.outcome is None)
            if self._scorer.outcome:
                self._stop_in(UNWINDING_SECONDS)
        else:
            self._listener.on_message(message)

    def _own_ending(self, exit_code: int) -> Outcome:
        """Returns the outcome of a command that nobody has stopped."""
        last_lines = self._listener.transcript.last_lines(SEARCHED_LINES)
        if exit_code:
            return endings.failure(exit_code, last_lines)
        if not self._reported.has_scores:
            names = [*self._listener.names, *self._execution.log_files.names]
            return endings.no_score(self._objective, self._attempt.series, names, last_lines)
        return self._reported.finish()

    def _stop_if_due(self) -> None:
        if self._stop_at is None:
            order = self._reported.outcome_if_out_of_time()
            if decision := self._reporter.decision:
                order = decision.outcome()
            if self._scorer.calls_for_a_stop or (order and self._scorer.on_order(order)):
                self._stop_in(0)
        if self._stop_at is not None and time.monotonic() >= self._stop_at:
            self._execution.stop()

    def _stop_in(self, seconds: float) -> None:
        if self._stop_at is None:
            self._stop_at = time.monotonic() + seconds
            faulthandler.cancel_dump_traceback_later()  # or the worker would count as hung during the grace period


def run_command(context: WorkerContext, attempt: Attempt, reporter: Reporter, launch: Launch) -> Outcome:
    """Runs a command until it ends or has to, and returns how its attempt has ended."""
    with (
        ReportedAttempt(context, attempt, reporter) as reported,
        Execution(launch, context.settings.objective.metric) as execution,
    ):
        return _Follower(context.settings, attempt, execution, reported, reporter).follow()
