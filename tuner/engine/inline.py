"""`--address inline`: one trial at a time in the driver's own process, without Ray, so that a debugger works."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from tuner.core.capabilities import BUILT_IN_LOOP
from tuner.core.decisions import Decision, Outcome
from tuner.core.states import TrialState
from tuner.core.usage import UsageMeter
from tuner.engine.cards.monitor import CardMonitor
from tuner.engine.interruption import SharedSignals
from tuner.engine.loop import DirectLink, DriverLoop
from tuner.engine.output import InlineLog
from tuner.engine.provenance import declared_variables
from tuner.errors import DeviceError, SearchFailed
from tuner.planning.attempts import Attempt
from tuner.planning.messages import Report
from tuner.record.run import Run
from tuner.runners.base import TrialRunner, WorkerContext
from tuner.runners.code.task_code import code_of_run
from tuner.runners.factory import create_runner
from tuner.runners.failures import outcome_of, users_traceback
from tuner.runners.processes.leftovers import Leftovers
from tuner.runners.reporter import INTERRUPTED, Reporter
from tuner.secrets.redaction import output_copied, redacted_streams
from tuner.spec.search_file import SearchFile

ADDRESS = "inline"
POLL_SECONDS = 0.5


class _PollingLink(DirectLink):
    """Gives the driver its turn between training steps, since nothing else runs beside the attempt."""

    _polled_at = 0.0

    def __init__(self, loop: DriverLoop, attempt: Attempt, cards: CardMonitor) -> None:
        super().__init__(loop, attempt)
        self.usage = UsageMeter()
        self._cards = cards

    def deliver(self, report: Report) -> None:
        report.cards = self._cards.collect()
        if report.cards:
            report.usage = self.usage.read()
        self._loop.cards.on_report(self._attempt, report)
        with output_copied(None):  # what the driver says is no part of the trial's log
            super().deliver(report)

    @property
    def decision(self) -> Decision | None:
        if time.monotonic() - self._polled_at > POLL_SECONDS:
            self._polled_at = time.monotonic()
            self.deliver(Report(at=self.at))
        return self._decision


class InlineExecutor:
    """Runs each attempt to its end before it asks for the next.

    Args:
        spec: The search file.
        run: The run, whose latest driver is this one.
    """

    def __init__(self, spec: SearchFile, run: Run) -> None:
        self._settings = spec.settings
        gpus = spec.settings.resources.gpu
        self._is_gpu_optional = isinstance(gpus, str)
        self._gpus = 1 if isinstance(gpus, str) else gpus
        self._store = run.store
        self._code = code_of_run(run.store, run.state.drivers[-1])

    def execute(self, loop: DriverLoop) -> None:
        with (
            contextlib.closing(CardMonitor(self._gpus, is_optional=self._is_gpu_optional)) as cards,
            contextlib.chdir(self._code.working_folder),
            redacted_streams(),
            SharedSignals() as signals,
        ):
            runner = self._create_runner(signals)
            with contextlib.closing(Leftovers()) as leftovers:
                while attempt := loop.planner.next_attempt(slot=0):
                    link = _PollingLink(loop, attempt, cards)
                    with leftovers.ended_afterwards(), cards.measuring(link.usage):
                        outcome = self._run(runner, attempt, link)
                    if signals.pass_on() and outcome.state is TrialState.FAILED:  # as Lightning ends on SIGTERM
                        outcome = replace(INTERRUPTED, at=outcome.at)
                    link.deliver(Report(outcome=outcome))

    def _create_runner(self, signals: SharedSignals) -> TrialRunner:
        context = WorkerContext(
            self._settings,
            self._store,
            self._code,
            self._gpus,
            is_gpu_optional=self._is_gpu_optional,
            was_signal_intercepted=signals.was_intercepted,
        )
        try:
            return create_runner(context)
        except DeviceError as error:
            raise SearchFailed(f"No trial can start: {error}") from error
        except Exception as error:
            raise SearchFailed(f"The task cannot be imported:\n{self._code.at_home(users_traceback(error))}") from error

    def _run(self, runner: TrialRunner, attempt: Attempt, link: _PollingLink) -> Outcome:
        time.sleep(attempt.delay)
        try:
            with (
                contextlib.closing(InlineLog(self._store, attempt)) as log,
                output_copied(log.write),
                runner.isolated(attempt),
            ):
                return runner.run(attempt, Reporter(attempt, self._settings, link, link.usage))
        except (Exception, SystemExit) as error:
            outcome = outcome_of(error)
            return replace(outcome, traceback=outcome.traceback and self._code.at_home(outcome.traceback), at=link.at)


class InlineBackend:
    """Offers the driver this process as its only worker.

    Args:
        spec: The search file.
    """

    def __init__(self, spec: SearchFile) -> None:
        if spec.settings.resources.workers > 1:
            raise spec.error("an inline search has one process. Remove this, or --address.", "resources", "workers")
        self._spec = spec

    def prepare(self, meanwhile: Callable[[], object]) -> None:
        os.environ.update(declared_variables(self._spec))
        self._check_has_gpu()
        meanwhile()

    @contextlib.contextmanager
    def connect(self) -> Iterator[str | None]:
        yield None

    def executor(self, run: Run, warn: Callable[[str], None], on_loss: Callable[[str], None]) -> InlineExecutor:
        return InlineExecutor(self._spec, run)

    def _check_has_gpu(self) -> None:
        """Refuses a task that asks for a GPU where there is none. Other code chooses its device by itself."""
        gpus = self._spec.settings.resources.gpu
        if isinstance(gpus, str) or not gpus or self._spec.capabilities is not BUILT_IN_LOOP:
            return
        from tuner.training.devices import why_no_gpu

        if reason := why_no_gpu():
            fix = "Write `auto` to use a GPU only where there is one, or run the search on a machine that has one."
            raise self._spec.error(f"each trial asks for {gpus:g} GPU, but {reason}. {fix}", "resources", "gpu")
