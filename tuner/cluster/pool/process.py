"""A worker inside a Ray actor, with what concerns its process and its node."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from dataclasses import replace

import psutil
import ray

from tuner.cluster.runtime.environment import collector_paused
from tuner.core.decisions import Decision
from tuner.core.memory import available_memory
from tuner.core.states import Cause, TrialState
from tuner.engine.interruption import WorkerSignals
from tuner.engine.mailbox import WorkerReport
from tuner.engine.worker import Worker
from tuner.engine.worker_config import WorkerConfig
from tuner.planning.attempts import Attempt
from tuner.planning.messages import Reply

SIGNALLED = Decision.pause("interrupted", Cause.INTERRUPTED)
MAX_UNWEIGHED_SECONDS = 10  # finding a worker's processes takes the interpreter from training for milliseconds


def _resident_bytes() -> int:
    """Returns the host memory of this process and its descendants, such as a loader's workers or a command."""
    own = psutil.Process()
    size = 0
    for process in [own, *own.children(recursive=True)]:
        with suppress(psutil.Error):
            size += process.memory_info().rss
    return size


class WorkerProcess:
    """Starts a `Worker` in this process, and pauses its trial when the process is signalled.

    Args:
        config: What the driver tells every worker.
        rank: Which of a trial's ranks this is.
    """

    def __init__(self, config: WorkerConfig, rank: int = 0) -> None:
        os.environ.update(config.variables)
        self._node = ray.get_runtime_context().get_node_id()
        self._signals = WorkerSignals(self._pause)  # first, since the training thread inherits the signal mask
        with collector_paused():
            self._worker = Worker(config, rank)
        self._began = self._weigh_at = time.monotonic()

    def start(self, attempt: Attempt) -> None:
        """Begins the attempt, and returns at once."""
        self._worker.start(attempt)
        if self._signals.signal:
            self._pause()

    def tell(self, reply: Reply) -> None:
        """Answers the running attempt, or orders it to end."""
        self._worker.tell(reply)

    def collect(self, seconds: float) -> WorkerReport:
        """Returns what has happened since the last call, after waiting at most these seconds for news."""
        report = self._worker.collect(seconds)
        report.nodes = [self._node]
        if report.cards and (now := time.monotonic()) >= self._weigh_at:
            self._weigh_at = now + min(MAX_UNWEIGHED_SECONDS, (now - self._began) / 2)  # a young worker still grows
            report.host_memory = _resident_bytes(), available_memory()
        if self._signals.signal:
            report.needs_restart = True
            if report.outcome and report.outcome.state is TrialState.FAILED:
                # The signal may have ended processes that the trial relied on.
                report.outcome = replace(SIGNALLED.outcome(report.outcome.at), was_raised=report.outcome.was_raised)
        return report

    def _pause(self) -> None:
        """Has the trial save now. The driver's order may come too late, if the signal also ended a loader's workers."""
        if hasattr(self, "_worker"):
            self._worker.tell(SIGNALLED)
