"""`tuner train`: one trial in this process, with aids for finding out what is wrong with it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from tuner.core.decisions import Outcome
from tuner.planning.attempts import Attempt
from tuner.record.events import Event
from tuner.runners.base import WorkerContext
from tuner.runners.local_link import LocalLink
from tuner.runners.reporter import Reporter
from tuner.runners.task.attempt import TaskAttempt
from tuner.runners.task.context import TaskContext
from tuner.runners.task.isolation import isolated
from tuner.runners.working_folder.folder import WorkingFolder
from tuner.training.devices import choose_device

PROFILED_UPDATES = 20


@dataclass(frozen=True)
class Aids:
    """The options of `tuner train` that change or watch the training."""

    overfit: bool = False
    anomalies: bool = False
    unused: bool = False
    profile: Path | None = None


@dataclass(frozen=True)
class Result:
    """How a training ended, and what the aids found."""

    outcome: Outcome
    score: float | None
    unused: list[str]  # the parameters that got no gradient


def train_here(
    worker: WorkerContext,
    folder: WorkingFolder,
    task_class: type,
    attempt: Attempt,
    aids: Aids,
    show: Callable[[Event], None],
) -> Result:
    """Trains the attempt in this process. Exceptions propagate."""
    store = worker.store
    settings = worker.settings
    if aids.overfit:
        settings = settings.model_copy(update={"plateau": None})
    trace = aids.profile and aids.profile.absolute()
    reached: set[torch.Tensor] = set()
    reporter = Reporter(attempt, settings, LocalLink(show, store))
    with contextlib.ExitStack() as stack:
        stack.enter_context(folder.lent_to(attempt, reporter))
        stack.enter_context(contextlib.chdir(folder.path))
        stack.enter_context(isolated(attempt.loop))
        stack.enter_context(torch.autograd.set_detect_anomaly(aids.anomalies))
        profiler = None
        if trace:
            trace.parent.mkdir(parents=True, exist_ok=True)
            plan = torch.profiler.schedule(wait=0, warmup=1, active=PROFILED_UPDATES, repeat=1)
            profiler = torch.profiler.profile(
                schedule=plan, on_trace_ready=lambda done: done.export_chrome_trace(str(trace))
            )
            stack.enter_context(profiler)

        def after_backward(parameters: list[torch.Tensor]) -> None:
            reached.update(parameter for parameter in parameters if parameter.grad is not None)
            if profiler:
                profiler.step()

        context = TaskContext(task_class, settings, store, choose_device())
        running = TaskAttempt(context, attempt, reporter, is_debugging=True)
        running.trainer.components.stream.repeats_first_batch = aids.overfit
        running.trainer.components.updater.after_backward = after_backward
        outcome = running.run()
    parameters = running.trainer.components.registry.parameters()
    unused = [name for name, parameter in parameters.items() if parameter.requires_grad and parameter not in reached]
    return Result(outcome, reporter.score, unused)
