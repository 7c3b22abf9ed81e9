"""Makes a resume exact for code with its own loop, from inside that code's process."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tuner.runners.resume.lineage import Lineage
from tuner.runners.resume.state import ResumeState, read_resume_state
from tuner.runners.resume.training_loop import TrainingLoop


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
        self._trainings = 0
        self._resumed_training = 0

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
        return Training(self._trainings, folder, state)
