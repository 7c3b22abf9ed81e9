"""`tuner train`: one trial in this process, with aids for finding out what is wrong with it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from tuner.core.decisions import Decision, Outcome
from tuner.core.progress import Progress
from tuner.planning.attempts import Attempt
from tuner.planning.messages import Message
from tuner.record.events import CheckpointSaved, Evaluated, Event
from tuner.runners.code.task_code import TaskCode
from tuner.runners.reporter import Reporter
from tuner.runners.task.attempt import TaskAttempt
from tuner.runners.task.context import TaskContext
from tuner.runners.task.isolation import isolated
from tuner.spec.settings.blocks import Settings
from tuner.storage.store import LocalStore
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


class _Watcher:
    """The link of an attempt that has no planner. It shows each event, and deletes files once they are replaced."""

    decision: Decision | None = None
    at: Progress | None = None

    def __init__(self, show: Callable[[Event], None], store: LocalStore) -> None:
        self._show = show
        self._store = store
        self._latest: dict[type, str] = {}

    def send(self, message: Message) -> None:
        match message:
            case Evaluated(weights=file) | CheckpointSaved(file=file) if file:
                if earlier := self._latest.get(type(message)):
                    self._store.delete(earlier)
                self._latest[type(message)] = file.path
        if isinstance(message, Event):
            self._show(message)

    def ask(self) -> None:
        pass


def train_here(
    code: TaskCode,
    task_class: type,
    settings: Settings,
    attempt: Attempt,
    output: Path,
    aids: Aids,
    show: Callable[[Event], None],
) -> Result:
    """Trains the attempt in this process. Exceptions propagate."""
    store = LocalStore(str(output))
    if aids.overfit:
        settings = settings.model_copy(update={"plateau": None})
    trace = aids.profile and aids.profile.absolute()
    reached: set[torch.Tensor] = set()
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(code.working_folder))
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
            reached.update(each for each in parameters if each.grad is not None)
            if profiler:
                profiler.step()

        reporter = Reporter(attempt, settings, _Watcher(show, store))
        context = TaskContext(task_class, settings, store, choose_device())
        running = TaskAttempt(context, attempt, reporter, is_debugging=True)
        running.trainer.parts.stream.repeats_first_batch = aids.overfit
        running.trainer.parts.updater.after_backward = after_backward
        outcome = running.run()
    parameters = running.trainer.parts.registry.parameters()
    unused = [name for name, each in parameters.items() if each.requires_grad and each not in reached]
    return Result(outcome, reporter.score, unused)
