"""Steps a task's learning-rate schedulers, and refuses one that nothing would ever step."""

from __future__ import annotations

import dis
import inspect
import warnings
from collections.abc import Iterable
from types import CodeType
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from tuner.errors import TaskError, suggest
from tuner.training.state.registry import StateRegistry
from tuner.training.state.symbols import nested_code

CADENCES = ("step", "epoch", "evaluation")


class SchedulerStepper:
    """Holds the schedulers that `trial.schedule` was given, by how often they are stepped.

    Args:
        mode: The objective's `max` or `min`, which a `ReduceLROnPlateau` takes over.
    """

    def __init__(self, mode: str) -> None:
        self.by_cadence: dict[str, list[Any]] = {cadence: [] for cadence in CADENCES}
        self._mode = mode
        self._unscheduled: dict[str, tuple[Any, int]] = {}  # each with the `last_epoch` that it had after setup
        self._in_use: set[str] = set()  # those of them that the task's code mentions

    def add(self, scheduler: Any, every: str) -> None:
        if every not in CADENCES:
            raise TaskError(f"trial.schedule: every={every!r} is not known. {suggest(str(every), CADENCES)}")
        if isinstance(scheduler, ReduceLROnPlateau):
            every = "evaluation"
            self._point_at_objective(scheduler)
        if not self._has(scheduler):
            self.by_cadence[every].append(scheduler)

    def step(self, cadence: str) -> None:
        """Steps the schedulers of `step` or `epoch`."""
        for scheduler in self.by_cadence[cadence]:
            optimizer = getattr(scheduler, "optimizer", None)
            if getattr(optimizer, "_opt_called", True):
                scheduler.step()
                continue
            with warnings.catch_warnings():  # torch suspects the order of calls when the first update was skipped
                warnings.simplefilter("ignore", UserWarning)
                scheduler.step()

    def after_evaluation(self, score: float, evaluations: int) -> None:
        """Steps the schedulers of `evaluation`, and any `ReduceLROnPlateau` that the task leaves alone."""
        for scheduler in self.by_cadence["evaluation"]:
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(score)
            else:
                scheduler.step()
        for scheduler, count in self._unscheduled.values():
            # One that the task steps by itself has kept up with the evaluations.
            if isinstance(scheduler, ReduceLROnPlateau) and scheduler.last_epoch - count < evaluations:
                self._point_at_objective(scheduler)
                scheduler.step(score)

    def find_unscheduled(self, registry: StateRegistry, code_owners: Iterable[Any]) -> None:
        """Notes the schedulers that the task holds but has not passed to `trial.schedule`.

        Args:
            registry: The task's state after setup.
            code_owners: The classes and modules whose functions might step them.
        """
        chained = {id(inner) for outer in registry.schedulers for inner in getattr(outer, "_schedulers", ())}
        for scheduler in registry.schedulers:
            if not self._has(scheduler) and id(scheduler) not in chained:
                self._unscheduled[registry.names[id(scheduler)]] = scheduler, getattr(scheduler, "last_epoch", 0)
        if self._unscheduled:
            read = _attributes_read(code_owners)
            self._in_use = {name for name in self._unscheduled if read.intersection(name.split("."))}

    def check_all_stepped(self, *, is_over: bool = False) -> None:
        """Refuses a scheduler that nothing steps. One that the task's code uses may start late, as SWA's does."""
        for name, (scheduler, count) in self._unscheduled.items():
            if getattr(scheduler, "last_epoch", 0) != count or isinstance(scheduler, ReduceLROnPlateau):
                continue
            fix = f'Write `self.{name} = trial.schedule({type(scheduler).__name__}(...), every="step")`, or "epoch".'
            if name not in self._in_use:
                raise TaskError(
                    f"Nothing steps the scheduler self.{name}, so the learning rate would never change. {fix}"
                )
            if is_over:
                warnings.warn(f"Nothing stepped the scheduler self.{name} in the whole trial. {fix}", stacklevel=1)

    def _has(self, scheduler: Any) -> bool:
        return any(scheduler is stepped for schedulers in self.by_cadence.values() for stepped in schedulers)

    def _point_at_objective(self, scheduler: Any) -> None:
        if scheduler.mode != self._mode:
            scheduler.mode = self._mode
            scheduler.mode_worse = -scheduler.mode_worse
            scheduler.best = scheduler.mode_worse


def _attributes_read(code_owners: Iterable[Any]) -> set[str]:
    """Returns the attributes that the functions of these classes and modules read after setup."""
    codes: list[CodeType] = []
    for owner in code_owners:
        for name, function in vars(owner).items():
            if inspect.isfunction(function):
                code = inspect.unwrap(function).__code__
                codes += nested_code(code)
                if name != "setup":
                    codes.append(code)
    instructions = [instruction for code in codes for instruction in dis.get_instructions(code)]
    return {instruction.argval for instruction in instructions if instruction.opname == "LOAD_ATTR"}
