"""What a worker needs of anything that it can run as a trial."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from tuner.core.decisions import Outcome
from tuner.planning.attempts import Attempt
from tuner.runners.code.task_code import TaskCode
from tuner.runners.reporter import Reporter
from tuner.spec.settings.blocks import Settings
from tuner.storage.store import Store


@dataclass(frozen=True)
class WorkerContext:
    """What stays the same from one attempt to the next on a worker."""

    settings: Settings
    store: Store  # the run's folder
    code: TaskCode  # the run's copy of the user's code
    gpus: float = 0  # that this worker was granted
    rank: int = 0
    is_gpu_optional: bool = False  # whether `gpus` only allows one, since nothing has counted them
    was_signal_intercepted: Callable[[], bool] = lambda: False  # by a SIGTERM handler of the user's own


class TrialRunner(Protocol):
    """Runs attempts, one after another, in the process that created it."""

    def run(self, attempt: Attempt, reporter: Reporter) -> Outcome:
        """Trains until the reporter says to stop or the trial ends. An exception fails the trial."""

    def isolated(self, attempt: Attempt) -> AbstractContextManager[None]:
        """Returns the context for `run`, which puts back whatever the trial has changed in the process."""
