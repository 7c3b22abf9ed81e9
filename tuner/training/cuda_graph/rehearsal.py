"""Runs a step eagerly, and observes whether a replay would have done the same."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tuner.training.cuda_graph.host_state import HostState, first_change, moving_values, watching
from tuner.training.cuda_graph.rates import DeviceRates
from tuner.training.cuda_graph.step_run import StepRun
from tuner.training.data.batches import Batches
from tuner.training.data.resident import plain_tensors
from tuner.training.optim.optimization import Optimization
from tuner.training.task import Task, overrides


class Rehearsal:
    """One observed step. What happens while it draws batches is left out, since a replay draws them too.

    Args:
        task: The task, whose `train_step` runs at once.
        optimization: The trial's.
        rates: The learning rates on the device.
        task_values: Returns the values on the host that a capture would build in.
        device: Where the trial trains.

    Attributes:
        step: What the step has drawn and updated.
        values: What `task_values` gave after it.
    """

    def __init__(
        self,
        task: Task,
        optimization: Optimization,
        rates: DeviceRates,
        task_values: Callable[[], HostState],
        device: torch.device,
    ) -> None:
        self._task = task
        self._optimization = optimization
        self._task_values = task_values
        self._device = device
        self._changed: str | None = None
        self._has_stepped_by_hand = False
        self._has_begun_an_epoch = False
        self._before = self._look()
        self.step = StepRun(optimization, rates, draw=self._draw)
        with watching(task.trial) as self._used, register_optimizer_step_pre_hook(self._on_optimizer_step):
            self.step.run(task)
        self._compare()

    def obstacle(self) -> str | None:
        """Returns why a replay would not have done the same, or None if it would."""
        if self._used:
            return f"a step uses trial.{self._used[0]}, which a replay would not"
        if self._has_stepped_by_hand or not (self.step.updates or self.step.has_waited):
            return "a step does not leave its optimizers to trial.update"
        if self.step.has_waited:
            return "the first updates were all skipped, or had to wait for the device"
        if self._changed:
            return f"a step changes {self._changed} on the host, which a replay would not"
        if self._has_begun_an_epoch:
            return "a step spans two epochs"
        if overrides(self._task, "train_step"):
            return self._obstacle_of_own_step()
        return None

    def _obstacle_of_own_step(self) -> str | None:
        for node in self._optimization.registry.graph:
            if isinstance(node.value, Iterator):  # whose position cannot be seen
                return f"a step may read from self.{node.name}, which a replay would not"
        if len(self.step.drawn) > 1:
            loader = self._optimization.stream.loader
            if not loader.num_workers and not plain_tensors(loader.template):
                return "a step draws several times, and the data set's code would run before the updates between"
        return None

    def _draw(self) -> Batches:
        stream = self._optimization.stream
        self._compare()
        self._has_begun_an_epoch |= stream.is_between_epochs
        used_before = len(self._used)
        batches = stream.next_batches()
        del self._used[used_before:]
        self._before = self._look()
        return batches

    def _look(self) -> HostState:
        self.values = self._task_values()
        return self.values | moving_values(self._optimization.registry, self._device)

    def _compare(self) -> None:
        now = self._look()
        self._changed = self._changed or first_change(self._before, now)

    def _on_optimizer_step(self, *_: Any) -> None:
        self._has_stepped_by_hand |= not self.step.is_updating
