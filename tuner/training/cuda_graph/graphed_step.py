"""Decides for each step whether it is replayed, checked or run eagerly."""

from __future__ import annotations

import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from tuner.spec.settings.blocks import Loop
from tuner.training.cuda_graph.captured import CapturedUpdate, form_of
from tuner.training.cuda_graph.comparison import StateBackup, difference
from tuner.training.cuda_graph.host_state import HostState, first_change, generator_values, task_values, watching
from tuner.training.cuda_graph.rates import DeviceRates, Group, fixed_options, groups_of
from tuner.training.cuda_graph.recorder import CudaRecorder
from tuner.training.data.batches import Batches
from tuner.training.optim.fusing import fuse, is_fused
from tuner.training.optim.optimization import Optimization
from tuner.training.optim.schedules import Schedule
from tuner.training.optim.tally import QueuedUpdate
from tuner.training.state.serializer import StateSerializer
from tuner.training.task import Task, overrides

RECORDERS = {"cuda": CudaRecorder}  # on another device, a task trains as usual
MAX_REHEARSALS = 20  # the first few make the optimizer's state and lazy layers, and find the scaler's scale
CHECK_SPACING = 4  # the replays numbered 1, 4, 16 and so on are checked, so a value that drifts is caught too


class GraphedStep:
    """Takes the place of `Task.train_step`.

    It rehearses: it runs updates eagerly until one has left everything on the host as it was. Then it captures that
    update and replays it. Where either fails, the rest of the attempt is eager, and a warning gives the reason.

    Attributes:
        replays: The updates that were replayed, without those that were checked.
        obstacle: Why the attempt has gone back to eager updates, once it has.
    """

    def __init__(
        self, task: Task, *, loop: Loop, device: torch.device, optimization: Optimization, serializer: StateSerializer
    ) -> None:
        self.replays = 0
        self.obstacle: str | None = None
        self._task = task
        self._loop = loop
        self._device = torch.empty(0, device=device).device  # with its index, as a batch's has
        self._optimization = optimization
        self._updater = optimization.updater
        self._registry = optimization.registry
        self._serializer = serializer
        self._recorder = RECORDERS[device.type](self._device)
        self._rates = DeviceRates(self._device)
        self._groups: list[Group] = []
        self._captured: CapturedUpdate | None = None
        self._form: Any = None  # of the batch that was rehearsed last, and then captured
        self._options: list[Group] = []  # the optimizers', likewise
        self._values: HostState = {}  # the task's, likewise
        self._rehearsals = 0
        self._since_capture = 0
        self._next_check = 1

    def run(self) -> None:
        """Makes one update on the next batch."""
        if not self._captured and not self.obstacle:
            self._prepare()
        if self.obstacle and not self._groups:
            self._task.train_step(self._task.trial)
            return
        batches = self._optimization.stream.next_batches()
        self._groups = groups_of(self._registry.current_optimizers())
        self._rates.refresh(self._groups)
        options = fixed_options(self._groups)
        form = [batches.sizes, form_of(batches, self._device)]
        if self._captured and options != self._options:
            self.drop()

        if self.obstacle or (self._captured and form != self._form):
            update = self._eager(batches)
        elif self._captured:
            update = self._replay(batches)
        else:
            update = self._rehearse(batches, form, options)
        if update:
            self._updater.tally.add_queued(update, batches)

    def review(self, method: str) -> None:
        """Drops the capture if the method of the task that has just run may have changed what it has built in."""
        if not self._captured:
            return
        if overrides(self._task, method) or self._task_values() != self._values:
            self.drop()

    def drop(self) -> None:
        """Lets go of the capture and its memory. The next steps rehearse and capture again."""
        self._captured = None
        self._rehearsals = 0

    def _prepare(self) -> None:
        """Fuses the task's new optimizers, and gives up at once on what can never be captured."""
        optimizers = self._registry.current_optimizers()
        stepped = self._optimization.stepper.by_cadence.values()
        if overrides(self._task, "train_step"):
            self._give_up("the task has its own train_step, whose Python a replay would not run")
        elif self._loop.accumulate > 1 or self._optimization.ranks.size > 1:
            self._give_up("an update has several batches or ranks")
        elif self._updater.after_backward or not optimizers:
            self._give_up("the task is being debugged" if optimizers else "the task holds no optimizer")
        elif not all(isinstance(scheduler, LRScheduler | Schedule) for group in stepped for scheduler in group):
            self._give_up("a scheduler is not one of torch's, and may change more than learning rates")
        else:
            for optimizer in optimizers:
                if not optimizer.state and not is_fused(optimizer):
                    fuse(optimizer)
                if not is_fused(optimizer):
                    self._give_up(f"its {type(optimizer).__name__} is not fused, as Adam, AdamW and SGD can be")
                    return

    def _launch(self, batches: Batches, *, is_capturing: bool = False) -> QueuedUpdate | None:
        with self._rates.in_use(self._groups, is_capturing=is_capturing):
            return self._updater.launch(self._task.loss, self._registry.optimizers, batches)[1]

    def _eager(self, batches: Batches) -> QueuedUpdate | None:
        if self.obstacle:
            return self._launch(batches)
        if self._captured:
            self._captured.are_gradients_shown = False
        with self._recorder.rehearsal():
            return self._launch(batches)

    def _rehearse(self, batches: Batches, form: Any, options: list[Group]) -> QueuedUpdate | None:
        """Makes an eager update, and captures it if a replay would have done the same."""
        before = self._task_values() | generator_values(self._registry, self._device)
        with watching(self._task.trial) as used:
            update = self._eager(batches)
        self._values = self._task_values()
        changed = first_change(before, self._values | generator_values(self._registry, self._device))

        obstacle = None
        if used:
            obstacle = f"the loss uses trial.{used[0]}, which a replay would not"
        elif update is None:
            obstacle = "the first updates were all skipped, or had to wait for the device"
        elif changed:
            obstacle = f"an update changes {changed} on the host, which a replay would not"
        elif form != self._form:
            obstacle = "its batches differ in shape, or hold more than tensors"
        elif options != self._options:
            obstacle = "a schedule changes more of the optimizer than its learning rate"
        self._form = form
        self._options = options
        self._rehearsals += 1
        if not obstacle:
            self._capture(batches)
        elif self._rehearsals >= MAX_REHEARSALS:
            self._give_up(obstacle)
        return update

    def _capture(self, batches: Batches) -> None:
        parameters = self._parameters()
        gradients = [parameter.grad for parameter in parameters]
        launch = partial(self._launch, is_capturing=True)
        try:
            self._captured = CapturedUpdate(self._recorder, launch, batches, parameters)
        except Exception as error:  # the same code has just run eagerly, so the fault is the capture's
            self._give_up(f"the update cannot be captured: {_first_line(error)}")
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        self._since_capture = 0
        self._next_check = 1

    def _replay(self, batches: Batches) -> QueuedUpdate | None:
        assert self._captured
        self._since_capture += 1
        if self._since_capture < self._next_check:
            self.replays += 1
            return self._captured.replay(batches)
        self._next_check *= CHECK_SPACING
        with suppress(torch.OutOfMemoryError):
            return self._check(self._captured, batches)
        self._give_up("the card has no memory for the graph beside an eager update")
        return self._eager(batches)

    def _check(self, captured: CapturedUpdate, batches: Batches) -> QueuedUpdate | None:
        """Replays the update, takes it back, and makes it eagerly. The eager one stands, whether or not they agree."""
        backup = StateBackup(self._registry, self._parameters(), self._updater.scaler, self._device)
        try:
            replayed = backup.measure(captured.replay(batches))
            backup.restore()
            update = self._eager(batches)
        except torch.OutOfMemoryError:
            backup.restore()
            raise
        if update is None:
            self._give_up("an eager update had to wait for the device")
        elif found := difference(replayed, backup.measure(update)):
            self._give_up(found)
        return update

    def _task_values(self) -> HostState:
        return task_values(self._registry, self._serializer, self._device)

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self._groups for parameter in group["params"] if parameter.requires_grad]

    def _give_up(self, reason: str) -> None:
        self.drop()
        self.obstacle = reason
        warnings.warn(f"loop.graph: this trial's updates run eagerly, since {reason}.", stacklevel=1)


def _first_line(error: BaseException) -> str:
    """Returns the first line of the error that came first. Ending a failed capture may raise another."""
    while error.__context__:
        error = error.__context__
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
