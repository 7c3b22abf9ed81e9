"""Supervises a running command: hands all that it gives to the scorer and the keeper, and says how it has ended."""

from __future__ import annotations

import os
import shutil
import socket
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

from tuner.core.decisions import Outcome
from tuner.core.states import Cause, TrialState
from tuner.core.usage import Activity
from tuner.planning.attempts import Attempt
from tuner.runners.base import WorkerContext
from tuner.runners.command import endings
from tuner.runners.command.execution import Execution, Launch, Output
from tuner.runners.command.inbox import Message
from tuner.runners.command.models.keeper import ModelKeeper
from tuner.runners.command.models.packing import Folders
from tuner.runners.command.models.restoring import SavedWeights
from tuner.runners.command.scores.listener import Listener
from tuner.runners.command.scores.scorer import Scorer
from tuner.runners.command.startup.tuner_connection import (
    GET_CHECKPOINT,
    NEXT_PASS,
    REPORT,
    SAVED_WEIGHTS,
    TERMINATED,
    USAGE,
    WAITING,
)
from tuner.runners.command.startup.tuner_hooks.probe import SAMPLE_SECONDS
from tuner.runners.command.stopping import Stopper
from tuner.runners.reporter import Reporter
from tuner.runners.reports.attempt import ReportedAttempt
from tuner.secrets.redaction import LineRedactor, copy_output
from tuner.spec.settings.blocks import Settings

MIN_FREE_BYTES = 1 << 16
STANDARD_OUTPUT = 1  # which the worker has pointed at the trial's log


def _write_to_log(output: bytes) -> None:
    copy_output(output)  # an inline search has the terminal there
    with suppress(BrokenPipeError):  # a trial outlives the reader of that, such as `head`
        while output:
            output = output[os.write(STANDARD_OUTPUT, output) :]


def _is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < MIN_FREE_BYTES


class _Supervisor:
    """Supervises one attempt's command."""

    def __init__(
        self,
        settings: Settings,
        attempt: Attempt,
        execution: Execution,
        reported: ReportedAttempt,
        reporter: Reporter,
        keeper: ModelKeeper,
    ) -> None:
        self._objective = settings.objective
        self._attempt = attempt
        self._execution = execution
        self._reported = reported
        self._reporter = reporter
        self._keeper = keeper
        self._listener = Listener(settings.objective, attempt)
        self._scorer = Scorer(settings, attempt, self._listener.chooser, reported, reporter)
        self._redactors: dict[str, LineRedactor] = defaultdict(LineRedactor)  # by stream
        self._stopper = Stopper(execution, self._scorer, keeper, has_timeout=settings.search.timeout is not None)
        self._has_just_reported = False
        self._scoring_process: socket.socket | None = None  # the connection of the one that waits at its scores
        self._terminated_at: int | None = None  # how many scores it had given when it had a SIGTERM from outside
        keeper.unrecorded = self._scorer.curve.unrecorded

    def run(self, folders: Folders) -> Outcome:
        """Returns how the attempt has ended, once all of the command's processes are gone."""
        for event in self._execution.events(lambda: self._keeper.patience):
            if event is None:
                self._scorer.update()
                self._stop_if_due()
                self._keeper.update()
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
        unclean = None if self._stopper.has_stopped else self._unclean_ending(exit_code, folders)
        self._scorer.finish(has_failed=exit_code != 0 or unclean is not None)
        outcome = self._ending(unclean)
        if outcome.state is not TrialState.DIVERGED:
            last_lines = self._listener.transcript.last_lines()
            has_ended = not (unclean or self._stopper.has_stopped)
            self._keeper.finish(last_lines, has_ended=has_ended, is_quiet=self._stopper.was_between_saves)
        return outcome

    def _on_message(self, message: Message) -> None:
        if message.source == GET_CHECKPOINT:
            message.answer(str(self._reported.resume() or ""))
        elif message.source == NEXT_PASS or (message.source == REPORT and message.metrics is not None):
            self._on_report(message)
        elif message.source == WAITING:
            self._on_waiting(message)
        elif message.source == SAVED_WEIGHTS:
            self._keeper.saved_weights.append(SavedWeights.of(message))
        elif message.source == USAGE and message.metrics:
            self._reporter.usage.note_memory(int(message.metrics["peak_bytes"]))
            if message.context:
                self._reporter.usage.attribute(SAMPLE_SECONDS, Activity(message.context))
        elif message.source == TERMINATED:
            if message.sender is self._scoring_process and not self._stopper.has_stopped:
                self._terminated_at = self._keeper.count()
        else:
            self._listener.on_message(message)

    def _on_report(self, message: Message) -> None:
        had_ended = self._scorer.outcome is not None
        if message.metrics is None:
            self._scorer.on_next_pass(message.resume_state or {})
        else:
            self._scorer.on_report(message.metrics, message.checkpoint, message.resume_state)
            self._has_just_reported = True
        outcome = self._scorer.outcome
        # A script that saves by itself may still have to, after the report that reaches its length.
        is_last = outcome and outcome.state is TrialState.COMPLETED and not self._reported.has_checkpoints
        goes_on = outcome is None or bool(is_last and not had_ended)
        with self._keeper.in_step():
            if not goes_on:
                self._stopper.on_exit_at_report()
        message.answer(goes_on)

    def _on_waiting(self, message: Message) -> None:
        self._scorer.update()
        with self._keeper.in_step(is_order_known=not self._scorer.curve.is_from_a_file) as has_new_score:
            if has_new_score or self._has_just_reported:
                self._scoring_process = message.sender
            self._has_just_reported = False
            self._stop_if_due()
        message.answer(None)

    def _unclean_ending(self, exit_code: int, folders: Folders) -> Outcome | None:
        """Returns the outcome of a command that has crashed, or that something outside the search has ended."""
        if exit_code:
            last_lines = self._listener.transcript.last_lines()
            return endings.failure(exit_code, last_lines, is_disk_full=_is_full(folders.own) or _is_full(folders.copy))
        if self._terminated_at is not None and self._keeper.count() <= self._terminated_at + 1:
            return endings.terminated()
        if self._scoring_process is None:
            # It cannot tell us of a signal. One that has reached the search too has most likely ended it.
            self._scorer.update()
            decision = self._reporter.await_decision()
            if decision and decision.cause is Cause.INTERRUPTED:
                return decision.outcome()
        return None

    def _ending(self, unclean: Outcome | None) -> Outcome:
        """Returns how the attempt has ended. Training is complete only if the command had time for its last save."""
        outcome = self._scorer.outcome
        if unclean and (outcome is None or outcome.state.is_trained):
            return unclean
        if outcome and self._stopper.order and self._stopper.has_stopped:
            return self._stopper.order
        if outcome:
            return outcome
        if not self._reported.has_scores:
            names = [*self._listener.names, *self._execution.log_files.names]
            last_lines = self._listener.transcript.last_lines()
            return endings.no_score(self._objective, self._attempt.series, names, last_lines)
        return self._reported.finish()

    def _stop_if_due(self) -> None:
        decision = self._reporter.decision
        self._stopper.update(decision.outcome() if decision else self._reported.outcome_if_out_of_time())


def run_command(
    context: WorkerContext, attempt: Attempt, reporter: Reporter, launch: Launch, folders: Folders
) -> Outcome:
    """Runs a command until it ends or has to, and returns how its attempt has ended."""
    settings = context.settings
    with (
        ReportedAttempt(context, attempt, reporter, may_return=False) as reported,
        closing(ModelKeeper(folders, settings.objective.primary, reported)) as keeper,
        Execution(launch, settings.objective.metric) as execution,
    ):
        return _Supervisor(settings, attempt, execution, reported, reporter, keeper).run(folders)
