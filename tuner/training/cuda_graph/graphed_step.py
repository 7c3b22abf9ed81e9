"""Decides for each step whether it is replayed, checked or run eagerly."""

from __future__ import annotations

import warnings
from contextlib import suppress
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from tuner.errors import TaskError
from tuner.training.cuda_graph.captured import CapturedStep, form_of
from tuner.training.cuda_graph.comparison import StateBackup, difference
from tuner.training.cuda_graph.host_state import HostState, first_change, taken_back_on_error, task_values
from tuner.training.cuda_graph.rates import DeviceRates, Group, fixed_options, groups_of
from tuner.training.cuda_graph.recorder import CudaRecorder
from tuner.training.cuda_graph.rehearsal import Rehearsal
from tuner.training.cuda_graph.step_run import StepRun
from tuner.training.data.batches import Batches
from tuner.training.optim.fusing import fuse, is_fused
from tuner.training.optim.optimization import Optimization
from tuner.training.optim.schedules import Schedule
from tuner.training.state.serializer import StateSerializer
from tuner.training.task import Task, overrides

RECORDERS = {"cuda": CudaRecorder}  # on another device, a task trains as usual
MAX_REHEARSALS = 20  # the first few make the optimizer's state and lazy layers, and find the scaler's scale
CHECK_SPACING = 4  # the replays numbered 1, 4, 16 and so on are checked, so a value that drifts is caught too


class GraphedStep:
    """Runs `Task.train_step`, or replays its kernels.

    It rehearses: it runs steps eagerly until one has left everything on the host as it was. Then it captures that
    step and replays it. Where either fails, the rest of the attempt is eager, and a warning gives the reason.

    Attributes:
        replays: The steps that were replayed, without those that were checked.
        obstacle: Why the attempt has gone back to eager steps, once it has.
    """

    def __init__(
        self, task: Task, *, device: torch.device, optimization: Optimization, serializer: StateSerializer
    ) -> None:
        self.replays = 0
        self.obstacle: str | None = None
        self._task = task
        self._device = torch.empty(0, device=device).device  # with its index, as a batch's has
        self._optimization = optimization
        self._updater = optimization.updater
        self._registry = optimization.registry
        self._serializer = serializer
        self._recorder = RECORDERS[device.type](self._device)
        self._rates = DeviceRates(self._device)
        self._groups: list[Group] = []
        self._captured: CapturedStep | None = None
        self._forms: list[Any] = []  # of each draw of the step that was rehearsed last, and then captured
        self._options: list[Group] = []  # the optimizers', likewise
        self._values: HostState = {}  # the task's, likewise
        self._rehearsals = 0
        self._since_capture = 0
        self._next_check = 1

    def run(self) -> None:
        """Makes one step."""
        if not self._captured and not self.obstacle:
            self._prepare()
        if self.obstacle and not self._groups:
            self._task.train_step(self._task.trial)
            return
        self._groups = groups_of(self._registry.current_optimizers())
        if self._captured and fixed_options(self._groups) != self._options:
            self.drop()
        if self.obstacle:
            self._eager([])
        elif self._captured:
            self._replay_if_alike()
        else:
            self._rehearse()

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
        if self._optimization.ranks.size > 1:
            self._give_up("the trial has several ranks")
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

    def _eager(self, drawn: list[Batches]) -> StepRun:
        step = StepRun(self._optimization, self._rates, drawn)
        if self.obstacle:
            return step.run(self._task)
        if self._captured:
            self._captured.are_gradients_shown = False
        with self._recorder.rehearsal():
            return step.run(self._task)

    def _rehearse(self) -> None:
        """Makes an eager step, and captures it if a replay would have done the same."""
        with self._recorder.rehearsal():
            rehearsal = Rehearsal(self._task, self._optimization, self._rates, self._task_values, self._device)
        self._groups = groups_of(self._registry.current_optimizers())
        forms = [form_of(batches, self._device) for batches in rehearsal.step.drawn]
        options = fixed_options(self._groups)
        obstacle = rehearsal.obstacle()
        if not obstacle and forms != self._forms:
            obstacle = "its batches differ in shape, or hold more than tensors"
        elif not obstacle and options != self._options:
            obstacle = "a schedule changes more of the optimizer than its learning rate"
        self._values = rehearsal.values
        self._forms = forms
        self._options = options
        self._rehearsals += 1
        if not obstacle:
            self._capture(rehearsal.step.drawn)
        elif self._rehearsals >= MAX_REHEARSALS:
            self._give_up(obstacle)

    def _capture(self, drawn: list[Batches]) -> None:
        def launch(own: list[Batches]) -> StepRun:
            step = StepRun(
                self._optimization, self._rates, own, draw=_refuse_to_draw, is_capturing=True, is_tallied=False
            )
            return step.run(self._task)

        parameters = self._parameters()
        gradients = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None  # or the kernels could hold the address of one that is about to be freed
        try:
            with taken_back_on_error(self._registry):
                self._captured = CapturedStep(self._recorder, launch, drawn, parameters)
        except Exception as error:  # the same code has just run eagerly, so the fault is the capture's
            if changed := first_change(self._values, self._task_values()):
                message = f"loop.graph: a capture broke off and left {changed} changed. Remove loop.graph."
                raise TaskError(message) from error
            self._give_up(f"the step cannot be captured: {_first_line(error)}")
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        self._since_capture = 0
        self._next_check = 1

    def _replay_if_alike(self) -> None:
        """Makes the step's draws. It stops at the first that the capture cannot take, and leaves the rest to Python."""
        stream = self._optimization.stream
        drawn: list[Batches] = []
        for form in self._forms:
            if stream.is_between_epochs:  # `start_epoch` has to see the updates that come before it
                break
            drawn.append(stream.next_batches())
            if form_of(drawn[-1], self._device) != form:
                break
        else:
            self._replay(drawn)
            return
        self._eager(drawn)
        if self._captured and overrides(self._task, "train_step") and self._task_values() != self._values:
            self.drop()

    def _replay(self, drawn: list[Batches]) -> None:
        assert self._captured
        self._rates.refresh(self._groups)
        self._since_capture += 1
        if self._since_capture < self._next_check:
            self.replays += 1
            for update, batches in self._captured.replay(drawn):
                self._updater.tally.add_queued(update, batches)
            return
        self._next_check *= CHECK_SPACING
        with suppress(torch.OutOfMemoryError):
            self._check(self._captured, drawn)
            return
        self._give_up("the card has no memory for the graph beside an eager step")
        self._eager(drawn)

    def _check(self, captured: CapturedStep, drawn: list[Batches]) -> None:
        """Replays the step, takes it back, and makes it eagerly. The eager one stands, whether or not they agree."""
        backup = None
        try:
            backup = StateBackup(self._registry, self._parameters(), self._updater.scaler, self._device)
            replayed = backup.measure(captured.replay(drawn))
            backup.restore()
            captured.are_gradients_shown = False
            with taken_back_on_error(self._registry), self._recorder.rehearsal():
                step = StepRun(self._optimization, self._rates, drawn, is_tallied=False).run(self._task)
            found = difference(replayed, backup.measure(step.updates))
        except torch.OutOfMemoryError:
            if backup:
                backup.restore()
            raise
        for update, batches in step.updates:
            self._updater.tally.add_queued(update, batches)
        if step.has_waited:
            self._give_up("an eager update had to wait for the device")
        elif found:
            self._give_up(found)

    def _task_values(self) -> HostState:
        return task_values(self._registry, self._serializer, self._device)

    def _parameters(self) -> list[torch.Tensor]:
        """Returns those that are trained, even if a step leaves them frozen."""
        held = (parameter for group in self._groups for parameter in group["params"])
        return [parameter for parameter in held if parameter.requires_grad or parameter.grad is not None]

    def _give_up(self, reason: str) -> None:
        self.drop()
        self.obstacle = reason
        warnings.warn(f"loop.graph: this trial's updates run eagerly, since {reason}.", stacklevel=1)


def _refuse_to_draw() -> Batches:
    raise TaskError("it draws more batches than it did eagerly")


def _first_line(error: BaseException) -> str:
    """Returns the first line of the error that came first. Ending a failed capture may raise another."""
    while error.__context__:
        error = error.__context__
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
