"""The runner of a `Task`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tuner.core.decisions import Outcome
from tuner.planning.attempts import Attempt
from tuner.runners.base import WorkerContext
from tuner.runners.code.fresh_modules import FreshCode
from tuner.runners.reporter import Reporter
from tuner.runners.task.attempt import TaskAttempt
from tuner.runners.task.context import TaskContext
from tuner.runners.task.isolation import isolated
from tuner.runners.working_folder.folder import WorkingFolder
from tuner.training.cache import drop_values_from
from tuner.training.devices import choose_device
from tuner.training.late_imports import imports_without_draws
from tuner.training.ranks import Ranks


class TaskRunner:
    """Trains a `Task` with the built-in loop.

    Args:
        context: The worker.
    """

    def __init__(self, context: WorkerContext) -> None:
        resources = context.settings.resources
        ranks = Ranks(context.rank, resources.workers)
        self._folder = WorkingFolder(context, ranks.gather if ranks.size > 1 else None)
        # Before the device is chosen, since the code's imports may give torch another kind.
        self._code = FreshCode(context.code, self._folder.importing)
        has_gpu = None if context.is_gpu_optional else bool(context.gpus)
        device = choose_device(has_gpu=has_gpu)
        self._context = TaskContext(
            self._code.task,
            context.settings,
            context.store,
            device,
            ranks,
            shares_frozen_tensors=True,
            while_caching=self._folder.lasting,
        )
        self._threads = max(1, int(resources.cpu))
        torch.optim.SGD([torch.zeros(1, requires_grad=True)])  # the first optimizer imports for seconds

    def run(self, attempt: Attempt, reporter: Reporter) -> Outcome:
        drop_values_from(self._context.cache, self._code.stale_modules)
        return self._folder.run(attempt, reporter, lambda: self._train(attempt, reporter))

    def _train(self, attempt: Attempt, reporter: Reporter) -> Outcome:
        with self._code.for_a_trial() as self._context.task_class, imports_without_draws(attempt.seed):
            return TaskAttempt(self._context, attempt, reporter).run()

    @contextmanager
    def isolated(self, attempt: Attempt) -> Iterator[None]:
        with isolated(attempt.loop):
            torch.set_num_threads(self._threads)
            yield
