"""A `Task` as a Ray Tune Trainable, for use under a `Tuner` of one's own."""

from __future__ import annotations

import json
import math
from collections.abc import Hashable
from pathlib import Path
from typing import Any, ClassVar

import ray
from ray import tune

from tuner.methods.plateau import PlateauDetector
from tuner.runners.task.portable import PortableTask
from tuner.runners.task.standalone import StandaloneTrial
from tuner.training.devices import choose_device

PLATEAU = "plateau.json"


class TaskTrainable(tune.Trainable):
    """Trains one evaluation in each step, and is done at its length or on a plateau. See `tuner.trainable`."""

    task: ClassVar[PortableTask]
    cache: ClassVar[dict[Hashable, Any]]  # of `trial.cached`, which a reused actor keeps

    def setup(self, config: dict[str, Any]) -> None:
        """Injects the config's `allocate|` keys into the base, and sets the task up."""
        device = choose_device(has_gpu=ray.is_initialized() and bool(ray.get_gpu_ids()))
        self.trial = StandaloneTrial(self.task, config, folder=Path(self.logdir), device=device, cache=self.cache)
        self.plateau = PlateauDetector(self.task.plateau) if self.task.plateau else None

    def step(self) -> dict[str, Any]:
        """Trains until the next evaluation, and returns its metrics with the trial's counters and state."""
        result = self.trial.step()
        trainer = self.trial.trainer
        state = "running"
        if trainer.divergence:
            state = "diverged"
        elif trainer.is_finished:
            state = "completed"
        elif self._has_plateaued(result[self.task.objective.metric]):
            state = "plateaued"
        return {"state": state, "device": str(trainer.device), **result, "done": state != "running"}

    def _has_plateaued(self, score: float) -> bool:
        trainer = self.trial.trainer
        if self.plateau is None or not math.isfinite(score):
            return False
        # There is no reference trial here to show what a schedule does, so the default waits unless the task says.
        is_held = self.task.has_default_plateau and trainer.components.optimization.may_change_the_rate()
        return self.plateau.ends_trial(score, trainer.progress, is_held=is_held)

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Saves all that training needs to continue, and the plateau rule's average."""
        folder = Path(checkpoint_dir).absolute()
        self.trial.save(folder)
        (folder / PLATEAU).write_text(json.dumps(self.plateau and self.plateau.state_dict()))

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Resumes from a checkpoint. This config's hyperparameters take effect, even if it was saved under another."""
        folder = Path(checkpoint).absolute()
        self.trial.load(folder)
        saved = json.loads((folder / PLATEAU).read_text())
        if self.plateau and saved:
            self.plateau.load_state_dict(saved)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Starts another trial in the same actor."""
        self.cleanup()
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        """Stops the trial's loader processes."""
        if trial := vars(self).pop("trial", None):  # there is none if `setup` has raised
            trial.close()


def trainable_class(task: PortableTask) -> type[TaskTrainable]:
    """Returns the subclass for one task. Tune names its trials after the class."""
    return type(task.name, (TaskTrainable,), {"task": task, "cache": {}})
