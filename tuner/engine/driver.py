"""One `tune-run`, from opening the run to its last event."""

from __future__ import annotations

import logging
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

from tuner.core.states import SearchState
from tuner.engine.cards.meter import CardMeter
from tuner.engine.interruption import Interruption, children_shielded
from tuner.engine.loop import DriverLoop, Executor
from tuner.engine.provenance import (
    has_code_changed,
    origin_of,
    package_versions,
    pickled_task,
    snapshot_of,
    source_digest,
    with_overrides_of_job,
)
from tuner.engine.steering import Steering
from tuner.errors import InputError, Interrupted, SearchFailed, StorageError
from tuner.planning.planner import Planner
from tuner.planning.recovery import forget_missing_files, reopen_after_a_fix, reopen_failed
from tuner.planning.resume_compatibility import changes_the_record, check_comparable, driver_event
from tuner.planning.status import SearchStatus
from tuner.record.code.archive import store_snapshot
from tuner.record.code.snapshot import Snapshot
from tuner.record.events import Event, SearchEnded
from tuner.record.formats.secrets import secrets_in_ledger
from tuner.record.recorder import Recorder
from tuner.record.run import Run, is_run
from tuner.runners.code.in_memory import PICKLE, store_pickled
from tuner.runners.code.task_code import code_of_run
from tuner.runners.working_folder.image import freeze, new_scratch
from tuner.secrets.jobs import job_secrets
from tuner.secrets.placeholders import activate
from tuner.spec.commands.command import Command
from tuner.spec.search_file import SearchFile
from tuner.storage.store import is_disk_full, open_store
from tuner.views.trackers.follower import Follower

logger = logging.getLogger(__name__)


class Display(Protocol):
    """Shows a search to the user as it runs."""

    def say(self, text: str) -> None:
        """Shows a line."""

    def warn(self, text: str) -> None:
        """Shows a warning."""

    def fail(self, text: str) -> None:
        """Shows the error that the process is about to end with."""

    def begin(self, status: Callable[[], SearchStatus], dashboard: str | None) -> None:
        """Is called once, when workers are about to start."""

    def show(self, event: Event) -> None:
        """Is called with each event, once it is on record."""

    def refresh(self) -> None:
        """Is called many times a second."""


class Backend(Protocol):
    """Where a real search gets its workers from."""

    def prepare(self, meanwhile: Callable[[], object]) -> None:
        """Checks what can be checked before anything starts, and calls `meanwhile` while it waits."""

    def connect(self) -> AbstractContextManager[str | None]:
        """Starts or joins whatever runs the workers, and gives the address of its dashboard."""

    def executor(self, run: Run, warn: Callable[[str], None], on_loss: Callable[[str], None]) -> Executor:
        """Returns the executor for the run. It calls `on_loss`, from any thread, if it has lost its cluster."""


class Driver:
    """Opens or creates a search's run, and works on it until it ends or is interrupted.

    Args:
        spec: The search file.
        backend: Provides the workers.
        display: Shows the progress.
        retry_failed: Whether trials that crashed earlier train again.
    """

    recorder: Recorder
    _steering: Steering

    def __init__(self, spec: SearchFile, backend: Backend, display: Display, *, retry_failed: bool = False) -> None:
        self._spec = with_overrides_of_job(spec)
        self._backend = backend
        self._display = display
        self._retry_failed = retry_failed
        self._store = open_store(spec.location)
        self._interruption = Interruption()
        self._has_begun = False
        self._cleanup = ExitStack()
        self._recording = threading.RLock()  # the thread that finds the cluster lost has to write the last event

    def run(self) -> Run:
        """Returns the run however it ended, unless it was interrupted."""
        try:
            with self._interruption, self._cleanup as stack:
                self._run(stack)
        except InputError:
            self._interruption.check()  # the signal may have ended the process that tries to import the task
            raise
        except SystemExit as error:
            if error.code == signal.SIGTERM:  # Ray's own handler took the signal while Ray was starting
                raise Interrupted(signal.SIGTERM) from None
            raise
        except OSError as error:
            if is_disk_full(error):
                raise StorageError(f"The disk is full: {error}.") from None
            raise
        run = self.recorder.run
        run.is_live = False
        if run.phase is SearchState.INTERRUPTED:
            self._interruption.check()
        return run

    def _run(self, stack: ExitStack) -> None:
        planner = self._open(stack) if is_run(self._store) else None
        if planner is None or planner.has_work():
            self._search(stack, planner)
            return
        ending = self.recorder.state.ending
        if self._has_begun or ending is None or ending.state is not planner.ending().state:
            self._finish(planner)
            self._write_report()
        else:
            self._display.say("This search has already finished. Raise a limit, or add to `runs`, to go on.")
            self._warn_of_unused_edits()

    @cached_property
    def _snapshot(self) -> Snapshot:
        return snapshot_of(self._spec)

    def _open(self, stack: ExitStack) -> Planner:
        self.recorder = Recorder(self._store, self._spec.name, self._display.say)
        stack.callback(self.recorder.close)
        self._store.restrict_to(self._spec.files)
        state = self.recorder.state
        logger.debug("Opened %s, which has %d trials", self._store, len(state.trials))
        for damage in self.recorder.run.damage:
            self._display.warn(damage)
        state.pause_running("interrupted")
        is_corrected = bool(state.drivers) and check_comparable(self._spec, state, str(self._store))
        if not state.drivers or is_corrected or changes_the_record(self._spec, state):
            self._begin()
        forget_missing_files(state, self._store, self._write, self._display.warn)
        reopen_after_a_fix(state, self._write, is_corrected=is_corrected)
        if self._retry_failed:
            reopen_failed(state, self._write)
        planner = Planner(self._spec, state, self._write, store=self._store)
        self._steering = Steering(self._spec, planner, self._store, self._write, self._display.say)
        self._steering.poll()
        return planner

    def _begin(self) -> None:
        """Records this driver. One that finds nothing to do leaves the run as it was, so this waits for a reason."""
        if self._has_begun:
            return
        self._has_begun = True
        drivers = self.recorder.state.drivers
        earlier = drivers[-1] if drivers else None
        event = replace(
            driver_event(self._spec),
            **origin_of(self._spec),
            code=store_snapshot(self._store, self._snapshot, earlier.code if earlier else None),
            source=source_digest(self._spec, self._snapshot),
            code_changed=earlier is not None and has_code_changed(self._spec, self._snapshot, earlier),
            packages=package_versions(),
        )
        self._store.restrict_to(self._snapshot.files.values())
        self._gather_secrets()
        event = replace(event, scratch=self._cleanup.enter_context(new_scratch()))
        if isinstance(self._spec.task, Command):
            event = replace(event, arguments=self._spec.task.passing.as_json())
        self.recorder.write(event)
        if event.code_changed:
            self._display.warn(
                "The task's code has changed since this run last ran. From here on, trials use the new code."
            )
        if warning := self._snapshot.size_warning():
            self._display.warn(warning)

    def _gather_secrets(self) -> None:
        """Gives this process all that its workers will need. The search file's values win over those in the ledger."""
        secrets = self._spec.secrets
        in_ledger = secrets_in_ledger(str(self._store))
        found = [in_ledger.values, job_secrets(), self._snapshot.secrets.values, secrets.values]
        secrets.values = {name: value for values in found for name, value in values.items()}
        secrets.key_files = self._snapshot.secrets.key_files
        activate(secrets, str(self._store))

    def _warn_of_unused_edits(self) -> None:
        with suppress(InputError, OSError):  # code that cannot be copied does not keep a result from being shown
            if has_code_changed(self._spec, self._snapshot, self.recorder.state.drivers[-1]):
                self._display.warn(
                    "The task's code has changed since this search ran, and these results are from the old code. "
                    "Add --name NEW to search with the new code."
                )

    def _write(self, event: Event) -> None:
        self._begin()
        with self._recording:
            self.recorder.write(event)
        logger.debug("Recorded %.400r", event)
        self._display.show(event)

    def _search(self, stack: ExitStack, planner: Planner | None) -> None:
        task = pickled_task(self._spec)
        self._backend.prepare(meanwhile=lambda: self._snapshot)
        self._interruption.check()
        with self._backend.connect() as dashboard:
            self._interruption.listen()
            self._interruption.check()
            planner = planner or self._open(stack)  # a new run's folder is made only now that nothing is wrong
            self._begin()
            if task:
                store_pickled(self._store, task)
                stack.callback(self._store.delete, PICKLE)
            self.recorder.delete_orphans()
            self.recorder.flush(now=True)
            driver = self.recorder.state.drivers[-1]
            assert driver.scratch
            freeze(code_of_run(self._store, driver), Path(driver.scratch))
            self._display.begin(planner.status, dashboard)
            tracking = self._spec.settings.tracking.model_dump(mode="json")
            with children_shielded():
                follower = stack.enter_context(closing(Follower(self.recorder.run, tracking, self._display.warn)))
            try:
                self._execute(planner)
            except SearchFailed:
                follower.close()
                self._write_report()  # or an open page would show the search as running for ever
                raise
            self._finish(planner)
            while_disconnecting = stack.enter_context(ThreadPoolExecutor(max_workers=1))
            while_disconnecting.submit(follower.finish)  # first, so that it cannot overwrite the last report
            while_disconnecting.submit(self._write_report)

    def _execute(self, planner: Planner) -> None:
        executor = self._backend.executor(self.recorder.run, self._display.warn, self._leave_without_cluster)
        cards = CardMeter(self._write)
        try:
            executor.execute(DriverLoop(planner, lambda: self._keep_house(planner), cards))
            cards.flush()
        except SearchFailed as error:
            with suppress(StorageError):
                cards.flush()
                self._write(SearchEnded(state=SearchState.FAILED, reason=str(error)))
            raise

    def _keep_house(self, planner: Planner) -> None:
        if self._interruption.signal and not planner.is_halted:
            self._display.say("Stopping: running trials are saving. Press Ctrl-C again to leave at once.")
            planner.halt(SearchState.INTERRUPTED, "interrupted")
        has_answered = self._steering.poll()
        with self._recording:
            self.recorder.flush(now=has_answered)
        self._display.refresh()

    def _leave_without_cluster(self, loss: str) -> None:
        """Closes the record and ends the process, whose main thread may be stuck in a call to Ray."""
        ending = SearchEnded(state=SearchState.FAILED, reason=loss)
        exit_code = SearchFailed.exit_code
        if self._interruption.signal:
            ending = SearchEnded(state=SearchState.INTERRUPTED, reason="interrupted")
            exit_code = Interrupted(self._interruption.signal).exit_code
        try:
            self._recording.acquire()
            self._display.fail(f"{loss}. Run the same command again, and trials resume from their last checkpoints.")
            self.recorder.write(ending)
            self.recorder.close()
        finally:
            os._exit(exit_code)

    def _finish(self, planner: Planner) -> None:
        self._write(planner.ending())
        self.recorder.flush(now=True)
        self.recorder.delete_orphans()

    def _write_report(self) -> None:
        try:
            from tuner.views.report.render import write_report

            write_report(self.recorder.run)
        except Exception as error:  # the search's results stand without it
            self._display.warn(f"The report could not be written ({error}). `tuner report` tries again.")
