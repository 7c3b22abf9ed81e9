"""When a task's own schedulers are stepped."""

from __future__ import annotations

import warnings
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from tuner.errors import TaskError, suggest
from tuner.training.holdings import Holdings

CADENCES = ("step", "epoch", "evaluation")


class Stepper:
    def __init__(self, mode: str) -> None:
        self.mode = mode
        self._every: dict[str, list[Any]] = {cadence: [] for cadence in CADENCES}
        self._unscheduled: dict[str, tuple[Any, int]] = {}  # with the count that it had after setup

    def add(self, scheduler: Any, every: str) -> None:
        if every not in CADENCES:
            raise TaskError(f"trial.schedule: every={every!r} is not known. {suggest(str(every), CADENCES)}")
        if isinstance(scheduler, ReduceLROnPlateau):
            every = "evaluation"
            self._point_at_objective(scheduler)
        if not self._has(scheduler):
            self._every[every].append(scheduler)

    def _has(self, scheduler: Any) -> bool:
        return any(scheduler is each for schedulers in self._every.values() for each in schedulers)

    def _point_at_objective(self, scheduler: Any) -> None:
        if scheduler.mode != self.mode:
            scheduler.mode, scheduler.mode_worse = self.mode, -scheduler.mode_worse
            scheduler.best = scheduler.mode_worse

    def find_unscheduled(self, holdings: Holdings, *, may_step_by_hand: bool) -> None:
        inner = [each for outer in holdings.schedulers for each in getattr(outer, "_schedulers", ())]
        for scheduler in holdings.schedulers:
            if not self._has(scheduler) and not any(scheduler is each for each in inner):
                self._unscheduled[holdings.names[id(scheduler)]] = scheduler, getattr(scheduler, "last_epoch", 0)
        if not may_step_by_hand:
            self.check_all_move()

    def check_all_move(self) -> None:
        for name, (scheduler, count) in self._unscheduled.items():
            if getattr(scheduler, "last_epoch", 0) == count and not isinstance(scheduler, ReduceLROnPlateau):
                raise TaskError(
                    f"Nothing steps the scheduler self.{name}, so the learning rate would never change. "
                    f'Write `self.{name} = trial.schedule({type(scheduler).__name__}(...), every="step")`, or "epoch".'
                )

    def step(self, cadence: str) -> None:
        for scheduler in self._every[cadence]:
            if getattr(getattr(scheduler, "optimizer", None), "_opt_called", True):
                scheduler.step()
                continue
            with warnings.catch_warnings():  # torch suspects the order of calls when the first update was skipped
                warnings.simplefilter("ignore", UserWarning)
                scheduler.step()

    def after_evaluation(self, score: float, evaluations: int) -> None:
        for scheduler in self._every["evaluation"]:
            scheduler.step(score) if isinstance(scheduler, ReduceLROnPlateau) else scheduler.step()
        for scheduler, count in self._unscheduled.values():
            # One that the task steps by itself has kept up with the evaluations.
            if isinstance(scheduler, ReduceLROnPlateau) and scheduler.last_epoch - count < evaluations:
                self._point_at_objective(scheduler)
                scheduler.step(score)
