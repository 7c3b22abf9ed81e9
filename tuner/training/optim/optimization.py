"""What `trial.optimizers`, `trial.schedule` and `trial.update` do."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import MultiStepLR, ReduceLROnPlateau, StepLR

from tuner.core.progress import Progress
from tuner.core.states import Phase
from tuner.errors import TaskError
from tuner.training.counters import Counters, Requests
from tuner.training.data.batches import Batches
from tuner.training.data.stream import BatchStream
from tuner.training.optim.optimizers import build_optimizers, checked
from tuner.training.optim.reductions import LossFunction, Terms
from tuner.training.optim.scheduler_stepper import SchedulerStepper
from tuner.training.optim.schedules import Schedule, ScheduleBlock
from tuner.training.optim.update import Updater
from tuner.training.ranks import Ranks
from tuner.training.state.registry import StateRegistry

# Guesses at the size of the first step, for a warm-up in units that cannot be known before it.
GUESSED_BATCHES_PER_EPOCH = 1000
GUESSED_STEP_SECONDS = 0.01


def _has_a_drop_ahead(scheduler: Any) -> bool:
    """Returns whether one of torch's schedulers says so. What the others do shows only in the rates that they set."""
    if isinstance(scheduler, MultiStepLR):
        return any(milestone >= scheduler.last_epoch for milestone in scheduler.milestones)
    if isinstance(scheduler, ReduceLROnPlateau):
        groups = zip(scheduler.optimizer.param_groups, scheduler.min_lrs, strict=False)
        return any(group["lr"] - max(group["lr"] * scheduler.factor, least) > scheduler.eps for group, least in groups)
    return isinstance(scheduler, StepLR)


class StandIn(Protocol):
    """Takes the place of the stream and the updater during a step, as `loop.graph` does."""

    def next_batches(self) -> Batches: ...

    def update(self, loss_function: LossFunction, optimizers: Sequence[Optimizer], batches: Batches) -> Terms: ...


@dataclass(kw_only=True)
class Optimization:
    """Makes a task's optimizers and schedules known to the loop, and runs the updates that the task asks for."""

    registry: StateRegistry
    stepper: SchedulerStepper
    updater: Updater
    stream: BatchStream
    counters: Counters
    requests: Requests
    ranks: Ranks
    count: Callable[[Any], int]  # the examples in a batch
    warm_start: Callable[[nn.Module, str], None]
    stand_in: StandIn | None = None

    def add_scheduler(self, scheduler: Any, every: str) -> None:
        self.stepper.add(scheduler, every)
        self.registry.registered.append(scheduler)

    def add_optimizers(self, module: nn.Module, block: Mapping[str, Any]) -> list[Optimizer]:
        """Builds the optimizers that a block of the config describes, with their schedule and warm start."""
        if not isinstance(block, Mapping):
            raise TaskError(f"trial.optimizers takes a mapping like {{name: AdamW, lr: 0.001}}, got {block!r}.")
        optimizers = build_optimizers(module, block)
        self.registry.registered.extend(optimizers)
        if written := block.get("schedule"):
            if isinstance(written, str):
                written = {"kind": written}
            settings = checked(ScheduleBlock, written, "schedule")
            schedule = Schedule(settings, optimizers, self.counters.progress, self.requests.request_snapshot)
            self.add_scheduler(schedule, "step")
        if source := block.get("warm_start"):
            self.warm_start(module, str(source))
        return optimizers

    def begin_schedules(self, accumulate: int) -> None:
        """Gives the schedules from the config their first learning rates, now that the training data is known."""
        schedules = self._schedules()
        if not schedules:
            return
        batch_size = 1
        batches_per_epoch = GUESSED_BATCHES_PER_EPOCH
        if self.stream.has_data:
            batch_size = self.stream.loader.batch_size or batch_size
            batches_per_epoch = self.stream.loader.known_length or batches_per_epoch
        first_step = Progress(1, accumulate * batch_size, accumulate / batches_per_epoch, GUESSED_STEP_SECONDS)
        for schedule in schedules:
            schedule.begin(first_step)

    def refresh_schedules(self) -> None:
        """Has the schedules from the config set the learning rates for the current position."""
        for schedule in self._schedules():
            schedule.step()

    def rate(self) -> float | None:
        """Returns the highest learning rate, or None if no optimizer has one."""
        rates = [group.get("lr") for optimizer in self.registry.optimizers for group in optimizer.param_groups]
        finite = [float(rate) for rate in rates if rate is not None and math.isfinite(rate)]
        return max(finite, default=None)

    def phase(self) -> Phase | None:
        """Returns where the schedules stand, or None if the task does not say."""
        declared = {schedule.phase() for schedule in self._schedules()}
        if Phase.WARMUP in declared:
            return Phase.WARMUP
        if Phase.CHANGING in declared or any(map(_has_a_drop_ahead, self.registry.schedulers)):
            return Phase.CHANGING
        return Phase.SETTLED if declared and not self.registry.schedulers else None

    def may_change_the_rate(self) -> bool:
        """Returns whether the task has a schedule that is not known to be over."""
        has_schedule = bool(self.registry.schedulers) or any(self.stepper.by_cadence.values())
        return has_schedule and self.phase() is not Phase.SETTLED

    def _schedules(self) -> list[Schedule]:
        return [held for held in self.registry.registered if isinstance(held, Schedule)]

    def next_batches(self) -> Batches:
        """Draws the batches of one update."""
        return (self.stand_in or self.stream).next_batches()

    def update(self, loss_function: LossFunction, given: Sequence[Any], batches: Sequence[Any] | None) -> Terms:
        """Updates the given optimizers, which may come in lists, or else all. By default it draws the next batches."""
        optimizers: list[Optimizer] = []
        for argument in given:
            if isinstance(argument, list | tuple):
                optimizers.extend(argument)
            else:
                optimizers.append(argument)
        held = self.registry.current_optimizers()  # which also names new ones for the log
        optimizers = optimizers or held
        if not optimizers:
            raise TaskError("The task holds no optimizer. In setup, set `self.optimizer = torch.optim.AdamW(...)`.")
        if batches is None:
            batches = self.next_batches()
        elif not isinstance(batches, Batches):
            sizes = [self.count(batch) for batch in batches]
            batches = Batches(batches, sizes, self.ranks.total(sum(sizes)))
        return (self.stand_in or self.updater).update(loss_function, optimizers, batches)
