"""What a trainer needs from whoever runs it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from tuner.core.progress import Progress
from tuner.core.usage import UsageMeter
from tuner.spec.settings.blocks import Loop, Objective

Metrics = dict[str, Any]  # numbers, and figures or other media


@dataclass(frozen=True)
class TrainerConfig:
    """What to train, and how."""

    config: dict[str, Any]  # for the task's `setup`
    loop: Loop
    objective: Objective
    seed: int
    number: int = 0  # of the trial
    fold: int = 0
    folds: int = 1
    is_loading: bool = False  # whether the task is only set up to be given trained weights
    total_steps: int | None = None  # as recorded with those weights, since `setup` may then skip its data
    while_caching: Callable[[], AbstractContextManager[None]] = nullcontext  # entered while `trial.cached` works
    usage: UsageMeter = field(default_factory=UsageMeter, compare=False)  # is told what the time is spent on


@dataclass(frozen=True)
class LogEntry:
    """The training metrics since the entry before."""

    at: Progress
    numbers: dict[str, float | None]
    media: dict[str, Any]
    histograms: dict[str, Any]


class TrialFiles(Protocol):
    """The files that a task can reach through its `trial`."""

    @property
    def folder(self) -> Path:
        """The folder for the task's own files. It need not exist before it is first asked for."""

    def read_snapshots(self) -> Iterator[dict[str, Any]]:
        """Yields the weights of each snapshot so far, reading one at a time."""

    def read_winner(self, location: str) -> dict[str, Any]:
        """Returns the weights of an earlier search's winner, for a warm start."""


class TrainerCallback:
    """Follows a trainer's loop, and may interrupt it. This base class lets it run undisturbed."""

    def on_step_timed(self, seconds: float) -> float:
        """Takes the time that a step took, and returns the time to count. All ranks have to return the same."""
        return seconds

    def on_step(self, at: Progress) -> None:
        """Runs after each step, before anything is logged or evaluated."""

    def on_log(self, entry: LogEntry) -> None:
        """Takes an entry of the training log."""

    def on_snapshot(self, number: int) -> None:
        """Runs when a schedule asks for the weights to be kept. The first snapshot has the number 1."""

    def on_evaluation(self, metrics: Metrics, score: float, at: Progress) -> float:
        """Takes an evaluation, and returns the score that the task's schedulers are to see."""
        return score

    def should_interrupt(self, before: Progress, at: Progress) -> bool:
        """Returns whether to return without an evaluation. It is asked after each step that has none due."""
        return False
