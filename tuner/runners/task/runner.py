"""The runner of a `Task`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tuner.core.capabilities import BUILT_IN_LOOP
from tuner.core.decisions import Outcome
from tuner.planning.attempts import Attempt
from tuner.runners.base import WorkerContext
from tuner.runners.code.fresh_modules import FreshCode
from tuner.runners.reporter import Reporter
from tuner.runners.task.attempt import TaskAttempt
from tuner.runners.task.context import TaskContext
from tuner.runners.task.isolation import free_memory, isolated
from tuner.training.cache import drop_values_from
from tuner.training.devices import choose_device
from tuner.training.ranks import Ranks


class TaskRunner:
    """Trains a `Task` with the built-in loop.

    Args:
        context: The worker.
    """

    capabilities = BUILT_IN_LOOP

    def __init__(self, context: WorkerContext) -> None:
        resources = context.settings.resources
        self._code = FreshCode(context.code)  # first, since its imports may give torch another kind of device
        has_gpu = None if context.is_gpu_optional else bool(context.gpus)
        device = choose_device(has_gpu=has_gpu)
        ranks = Ranks(context.rank, resources.workers)
        self._context = TaskContext(
            self._code.task, context.settings, context.store, device, ranks, shares_frozen_tensors=True
        )
        self._threads = max(1, int(resources.cpu))
        torch.optim.SGD([torch.zeros(1, requires_grad=True)])  # the first optimizer imports for seconds

    def run(self, attempt: Attempt, reporter: Reporter) -> Outcome:
        drop_values_from(self._context.cache, self._code.stale_modules)
        with self._code.for_a_trial() as self._context.task_class:
            return TaskAttempt(self._context, attempt, reporter).run()

    @contextmanager
    def isolated(self, attempt: Attempt) -> Iterator[None]:
        with isolated(attempt.loop):
            torch.set_num_threads(self._threads)
            yield

    def free_memory(self) -> None:
        free_memory()
