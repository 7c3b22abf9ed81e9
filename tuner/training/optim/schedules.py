"""Learning-rate schedules from a block of the config, with lengths in any unit."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator
from torch.optim import Optimizer

from tuner.core.progress import START, Progress
from tuner.core.states import Phase
from tuner.spec.settings.amounts import ROUNDING
from tuner.spec.settings.types import Delay, Span
from tuner.spec.settings.validation import Block
from tuner.training.counters import progress_from_dict, progress_to_dict

_REQUIRED = {"multistep": ("milestones",), "exponential": ("gamma", "every"), "cosine_restarts": ("period",)}


class ScheduleBlock(Block):
    """The `schedule` of an optimizer's block."""

    kind: Literal["constant", "linear", "multistep", "exponential", "cosine", "cosine_restarts"] = "constant"
    warmup: Delay | None = None
    floor: Annotated[float, Field(ge=0, le=1)] = 0.0
    milestones: list[Span] | None = None
    gamma: Annotated[float, Field(gt=0)] | None = None
    every: Span | None = None
    start: Delay | None = None
    period: Span | None = None
    growth: Annotated[float, Field(ge=1)] = 1.0
    snapshots: bool = False

    @model_validator(mode="after")
    def _has_what_its_kind_needs(self) -> ScheduleBlock:
        # Keys of other kinds may stay, so that `kind` itself can be searched.
        for key in _REQUIRED.get(self.kind, ()):
            if getattr(self, key) is None:
                raise ValueError(f"a {self.kind} schedule needs `{key}`. Add it.")
        return self


class Schedule:
    """Multiplies each group's first learning rate by a factor that depends on how far training is.

    Args:
        block: The schedule's kind and lengths.
        optimizers: The optimizers whose rates it sets.
        position: Returns how far training is.
        on_restart: Called at each warm restart (Loshchilov and Hutter 2017), if the block asks for snapshots.
    """

    only_trains = True

    def __init__(
        self,
        block: ScheduleBlock,
        optimizers: Sequence[Optimizer],
        position: Callable[[], Progress],
        on_restart: Callable[[], None],
    ) -> None:
        self.block = block
        self._optimizers = optimizers
        self._position = position
        self._on_restart = on_restart
        self._first_rates = [[group["lr"] for group in optimizer.param_groups] for optimizer in optimizers]
        self._warm_at: Progress | None = None
        self._decay_from: Progress | None = None
        self._cycle = 0
        self._stride = START

    def begin(self, first_step: Progress) -> None:
        """Sets the first rates, given where one step will lead. A warm-up gives each update the rate of its end."""
        self._stride = first_step
        self.step()

    def step(self) -> None:
        factor = self._factor(self._position())
        for optimizer, rates in zip(self._optimizers, self._first_rates, strict=True):
            for group, rate in zip(optimizer.param_groups, rates, strict=False):
                group["lr"] = rate * factor

    def phase(self) -> Phase:
        """Returns where the schedule stands. A warm-up includes its own end, as nothing has had the full rate yet."""
        block = self.block
        at = self._position()
        if block.warmup and block.warmup.share(at) <= 1 + ROUNDING:
            return Phase.WARMUP
        if block.kind == "multistep":
            ahead = [milestone for milestone in block.milestones or () if milestone.share(at) <= 1 + ROUNDING]
            # A milestone that training will not reach changes nothing.
            is_settled = all(milestone.share(at) <= at.fraction + ROUNDING for milestone in ahead)
        elif block.kind == "exponential":
            is_settled = block.gamma == 1 or self._factor(at) <= block.floor
        else:
            is_settled = block.kind == "constant" or block.floor == 1
        return Phase.SETTLED if is_settled else Phase.CHANGING

    def _factor(self, at: Progress) -> float:
        block = self.block
        if block.warmup and not block.warmup.has_passed(at):
            unit = block.warmup.unit
            return min(1.0, (at[unit] + self._stride[unit]) / block.warmup.value)
        if self._warm_at is None:
            self._warm_at = at if block.warmup else START
        decayed = min(1.0, (at.fraction - self._warm_at.fraction) / max(1 - self._warm_at.fraction, ROUNDING))
        if block.kind == "multistep":
            return float((block.gamma or 0.1) ** sum(milestone.has_passed(at) for milestone in block.milestones or ()))
        if block.kind == "exponential":
            return max(block.floor, self._exponential(at, self._warm_at))
        if block.kind == "cosine_restarts":
            decayed = self._within_cycle(at, self._warm_at)
        if block.kind == "constant":
            shape = 1.0
        elif block.kind == "linear":
            shape = 1 - decayed
        else:
            shape = (1 + math.cos(math.pi * decayed)) / 2
        return block.floor + (1 - block.floor) * shape

    def _exponential(self, at: Progress, warm_at: Progress) -> float:
        block = self.block
        assert block.gamma and block.every
        if block.start and not block.start.has_passed(at):
            return 1.0
        if self._decay_from is None:
            self._decay_from = at if block.start else warm_at
        unit = block.every.unit
        periods = (at[unit] - self._decay_from[unit]) / block.every.value
        return float(block.gamma**periods)

    def _within_cycle(self, at: Progress, warm_at: Progress) -> float:
        """Returns the share of the current cycle that is done, and notes a restart."""
        period = self.block.period
        assert period
        done = at[period.unit] - warm_at[period.unit]
        length = period.value
        cycle = 0
        while done >= length - ROUNDING:
            done -= length
            length *= self.block.growth
            cycle += 1
        if cycle > self._cycle and self.block.snapshots:
            self._on_restart()
        self._cycle = cycle
        return max(0.0, done) / length

    def state_dict(self) -> dict[str, Any]:
        return {
            "_warm_at": self._warm_at and progress_to_dict(self._warm_at),
            "_decay_from": self._decay_from and progress_to_dict(self._decay_from),
            "_cycle": self._cycle,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._warm_at = state["_warm_at"] and progress_from_dict(state["_warm_at"])
        self._decay_from = state["_decay_from"] and progress_from_dict(state["_decay_from"])
        self._cycle = state["_cycle"]
