"""Runs one attempt after another in a thread of its own, so that its process stays free to report and take orders."""

from __future__ import annotations

import contextvars
import faulthandler
import gc
import json
import os
import queue
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import BinaryIO

from tuner.core.decisions import Outcome
from tuner.core.files import MARKER
from tuner.core.states import TrialState
from tuner.engine.cards.monitor import FULL_CARD_WORDS, CardMonitor, refused_allocations
from tuner.engine.health import ProcessHealth, may_stem_from_process
from tuner.engine.mailbox import Mailbox, WorkerReport
from tuner.engine.output import TrialOutput
from tuner.engine.worker_config import HANG_GRACE_SECONDS, WorkerConfig
from tuner.errors import TunerError
from tuner.planning.attempts import Attempt
from tuner.planning.messages import Answer, Reply
from tuner.runners.base import WorkerContext
from tuner.runners.code.task_code import code_of_run
from tuner.runners.factory import create_runner
from tuner.runners.failures import outcome_of, users_traceback
from tuner.runners.processes.leftovers import Leftovers
from tuner.runners.processes.state import free_memory
from tuner.runners.reporter import Reporter
from tuner.secrets.placeholders import activate
from tuner.secrets.redaction import redacted_streams
from tuner.storage.store import Store, open_store


def _check_storage(store: Store, run_id: str) -> None:
    try:
        is_visible = json.loads(store.read(MARKER))["id"] == run_id
    except (OSError, TunerError, ValueError):
        is_visible = False
    if not is_visible:
        raise TunerError(
            f"it cannot see the storage at {store}. Set `storage` to a folder that all nodes share, or to a URI "
            "that they all have credentials for."
        )


def _outcome_of_raised(error: BaseException) -> Outcome:
    return replace(outcome_of(error), was_raised=True, may_be_workers_fault=may_stem_from_process(error))


class Worker:
    """One rank of one slot. It takes over its process: the working directory, the output and the thread count.

    Args:
        config: What the driver tells every worker.
        rank: Which of a trial's ranks this is.
    """

    def __init__(self, config: WorkerConfig, rank: int = 0) -> None:
        self._settings = config.settings
        self._rank = rank
        self._cards = CardMonitor(config.gpus)  # first, so that one reading comes before the task takes any memory
        self._mailbox = Mailbox(speaks=False)
        self._mailbox.has_ended = True  # there is no attempt yet
        self._attempts: queue.SimpleQueue[tuple[Attempt, Mailbox]] = queue.SimpleQueue()
        self._startup_error: str | None = None
        self._needs_restart = False
        self._fatal_error: BaseException | None = None
        self._thread = threading.Thread(target=self._work, name="training", daemon=True)
        try:
            self._prepare(config)
        except TunerError as error:
            self._startup_error = str(error)
        except BaseException as error:
            self._startup_error = f"it cannot import the task:\n{users_traceback(error)}"
        else:
            self._thread.start()

    def start(self, attempt: Attempt) -> None:
        """Begins the attempt, and returns at once."""
        self._mailbox = Mailbox(speaks=self._rank == 0)
        self._attempts.put((attempt, self._mailbox))

    def tell(self, reply: Reply) -> None:
        """Answers the running attempt's question, or orders it to end."""
        if isinstance(reply, Answer):
            self._mailbox.answer = reply
        else:
            self._mailbox.decision = reply

    def collect(self, seconds: float) -> WorkerReport:
        """Returns what has happened since the last call, after waiting at most these seconds for news."""
        if self._startup_error:
            return WorkerReport(startup_error=self._startup_error)
        if not self._thread.is_alive():
            self._needs_restart = True
            if not self._mailbox.has_ended:
                error = self._fatal_error or RuntimeError("earlier trials left this process damaged")
                self._mailbox.end(replace(_outcome_of_raised(error), may_be_workers_fault=True))
        report = self._mailbox.collect(seconds)
        report.needs_restart = self._needs_restart
        report.cards = self._cards.collect()
        if report.cards:
            report.usage = self._mailbox.usage.read()
            report.is_resident = self._cards.is_resident
        self._output.forward()
        return report

    def _prepare(self, config: WorkerConfig) -> None:
        store = open_store(config.location)
        activate(config.secrets, str(store))
        _check_storage(store, config.run_id)
        self._output = TrialOutput(store, self._rank)
        self._code = code_of_run(store, config.driver)
        os.chdir(self._code.working_folder)
        context = WorkerContext(config.settings, store, self._code, config.gpus, self._rank)
        with redacted_streams():  # what the import prints goes to Ray's own log
            self._runner = create_runner(context)
        self._leftovers = Leftovers()
        # Dynamo and inductor keep their settings in context variables, which the training thread would not inherit.
        self._after_import = contextvars.copy_context()
        gc.freeze()  # collecting between trials then has little to look through

    def _work(self) -> None:
        """Runs attempts for as long as the process is healthy. Once this returns, the worker is replaced."""
        try:
            health = ProcessHealth()
            while not self._needs_restart:
                self._run_next(health)
        except BaseException as error:
            self._fatal_error = error

    def _run_next(self, health: ProcessHealth) -> None:
        attempt, mailbox = self._attempts.get()
        time.sleep(attempt.delay)
        refused = refused_allocations()
        try:
            with self._output.capture(attempt) as log, self._leftovers.ended_afterwards():
                outcome = self._after_import.copy().run(self._run, attempt, mailbox, log)
        except BaseException as error:  # the trial's log could not be opened
            outcome = _outcome_of_raised(error)
        if outcome.traceback:
            outcome = replace(outcome, traceback=self._code.at_home(outcome.traceback))
        if outcome.state.has_crashed and (
            refused_allocations() > refused or FULL_CARD_WORDS.search(self._output.last_words)
        ):
            outcome = replace(outcome, lacked_memory=True)
        health.count_ending(has_failed=outcome.state is TrialState.FAILED)
        if "CUDA error" in str(outcome.reason) or health.is_damaged():
            self._needs_restart = True
        mailbox.end(outcome)
        if not self._needs_restart:
            free_memory()  # after the outcome was sent, so that it overlaps with the driver's answer
            if health.has_leaked_memory():
                self._needs_restart = True

    def _run(self, attempt: Attempt, mailbox: Mailbox, log: BinaryIO) -> Outcome:
        if attempt.seconds_left is not None:
            # This fires even while C code holds the interpreter, and leaves the stuck stack in the log.
            faulthandler.dump_traceback_later(max(0, attempt.seconds_left) + HANG_GRACE_SECONDS, file=log, exit=True)
        outcome: Outcome | None = None
        try:
            with self._runner.isolated(attempt), self._cards.measuring(mailbox.usage):
                outcome = self._runner.run(attempt, Reporter(attempt, self._settings, mailbox, mailbox.usage))
        except BaseException as error:
            with suppress(OSError, ValueError):  # a full disk, which the outcome reports, or a closed log
                log.write(self._code.at_home(users_traceback(error)).encode(errors="replace"))
            if outcome is None:
                return replace(_outcome_of_raised(error), at=mailbox.at)
            self._needs_restart = True  # the trial is sound, but the process could not be put back as it was
        finally:
            faulthandler.cancel_dump_traceback_later()
        return outcome
