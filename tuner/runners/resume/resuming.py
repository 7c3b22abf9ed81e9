"""What a trial's process knows of its resume: its own loop, or a callback's trainings and their models' lineage."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tuner.runners.resume.marks import mark_arrival
from tuner.runners.resume.state import ResumeState, read_resume_state
from tuner.runners.resume.training_loop import TrainingLoop

if TYPE_CHECKING:  # a script that reports imports this module, and should start quickly
    from tuner.runners.resume.forks import Takeover
    from tuner.runners.resume.framework import FrameworkTraining

MAX_MARKS = 16  # for each evaluation


def _marks(model: Any) -> list[int]:
    """Returns a checksum of the first values of each parameter. A lazy or a sharded one has none."""
    plain = [parameter for parameter in model.parameters() if type(parameter).__name__ == "Parameter"]
    starts = [parameter.detach().flatten()[:8].tolist() for parameter in plain if not parameter.is_meta]
    return [zlib.crc32(repr(start).encode()) for start in starts if start]


@dataclass
class Lineage:
    """Observes the weights. A training goes on from an earlier one if it starts with a value that one has produced.

    Attributes:
        produced: Marks of the values that training has given to parameters.
        first: Marks of the values that the present training started with.
        is_new_model: Whether the present training is of another model than those that have given scores.
        has_scores: Whether any training has given a score.
        has_several_models: Whether more than one model has.
        has_trained_several: Whether more than one model has been trained, with or without scores.
    """

    produced: list[int] = field(default_factory=list)
    first: list[int] = field(default_factory=list)
    is_new_model: bool = False
    has_scores: bool = False
    has_several_models: bool = False
    has_trained_several: bool = False

    def on_start(self, model: Any) -> None:
        """Notes the model that a training starts with."""
        self.first = _marks(model)
        if self.first and self.produced and set(self.produced).isdisjoint(self.first):
            self.has_trained_several = True
            self.is_new_model |= self.has_scores

    def on_weights(self, model: Any) -> None:
        """Notes weights that a later training may start from."""
        first = set(self.first)
        changed = [mark for mark in _marks(model) if mark not in first]
        self.produced += changed[:: 1 + len(changed) // MAX_MARKS]

    def on_score(self) -> None:
        """Notes that the present training has given a score."""
        self.has_scores = True
        self.has_several_models |= self.is_new_model


class Training(NamedTuple):
    """One `fit` or `train` under a callback.

    Attributes:
        number: Which of the trial's trainings it is, from 1.
        checkpoint: The folder that it resumes from.
        state: What came with that checkpoint.
    """

    number: int
    checkpoint: Path | None
    state: ResumeState


class Resumer:
    """What one attempt's code has asked for so far, and what its resume still owes it."""

    def __init__(self) -> None:
        self.lineage = Lineage()
        # Saves into a folder the model of a callback's training that has ended without giving the objective.
        self.save_unscored_model: Callable[[Path], object] | None = None
        self.loop: TrainingLoop | None = None  # once the code itself has called `get_checkpoint`
        self.takeover: Takeover | None = None  # in a function's first attempt as a fork
        # Hears the number of each callback's training that is ready, and may raise to end the call.
        self.watcher: Callable[[int, FrameworkTraining], None] = lambda number, training: None
        self._trainings = 0
        self._resumed_training = 0
        self._saved_at: float | None = None  # the time of the checkpoint, until its training is ready to go on

    @property
    def is_catching_up(self) -> bool:
        """Whether the code is repeating the trainings before its checkpoint's, whose reports are on record."""
        return self._trainings < self._resumed_training

    def start_training(self, folder: Path | None) -> Training:
        """Counts a callback's training, and gives it the checkpoint if that is its own.

        Earlier trainings run again, since the code may use their models in any way.
        """
        self._trainings += 1
        self.save_unscored_model = None
        if folder is None:
            return Training(self._trainings, None, {})
        state = read_resume_state(folder)
        self._resumed_training = state.get("training", 1)
        if self._trainings != self._resumed_training:
            return Training(self._trainings, None, {})
        self.lineage = Lineage(**state.get("lineage", {}))
        self._saved_at = state.get("time")
        return Training(self._trainings, folder, state)

    def on_ready(self, training: FrameworkTraining) -> None:
        """Notes that a training is about to take its first step, and gives a fork its own values."""
        mark_arrival(self._saved_at)
        self._saved_at = None
        self.watcher(self._trainings, training)
        if self.takeover and self._trainings == self._resumed_training:
            training.take_over(self.takeover)
