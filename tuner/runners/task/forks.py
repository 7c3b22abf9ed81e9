"""Starts a task from another trial's checkpoint, with its own values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from tuner.planning.attempts import Attempt
from tuner.runners.processes.state import free_memory
from tuner.runners.resume.forks import Retuning, Sighting
from tuner.runners.resume.probe import Trained
from tuner.runners.resume.variables import Variables
from tuner.runners.task.artifacts import TrialArtifacts
from tuner.runners.task.context import TaskContext
from tuner.training.trainer import Trainer

_Seen = TypeVar("_Seen")


def _variables(trainer: Trainer, *, with_optimizers: bool = True) -> Variables:
    """Returns what the task holds. The trainer's own objects follow the config by themselves."""
    owners = trainer.components.registry.optimizers_and_schedulers()
    left_out = set() if with_optimizers else set(map(id, owners.values()))

    def skips(path: str, value: Any) -> bool:
        return id(value) in left_out or type(value).__module__.startswith("tuner.")

    named = {name.replace("trial.", "optimizers.", 1): owner for name, owner in owners.items()}  # for messages
    return Variables({"task:": vars(trainer.task), "trainer:": named}, skips, is_thorough=True)


def sighting_of(trainer: Trainer) -> Sighting:
    """Returns what the task of a trainer that is about to train holds now."""
    return Sighting.of(_variables(trainer), will_train=True)


def take_over(trainer: Trainer, saved: dict[str, Any], retuning: Retuning) -> None:
    """Loads a parent's checkpoint, and replaces the values that its config had given."""
    trainer.load_retuned(saved)  # which sees to the optimizers and the schedulers
    variables = _variables(trainer)
    settled = variables.snapshot.values.keys() - _variables(trainer, with_optimizers=False).snapshot.values.keys()
    retuning.apply(variables, set(variables.snapshot.differences(retuning.new.snapshot)), settled)


class Setups:
    """Sets a task up under other values, with a trainer that is used for nothing else.

    Args:
        context: What all attempts on this worker share.
        artifacts: The trial's files.
    """

    def __init__(self, context: TaskContext, artifacts: TrialArtifacts) -> None:
        self._context = context
        self._artifacts = artifacts

    def set_up(self, attempt: Attempt) -> Sighting:
        """Returns what a fresh task holds."""
        return self._look(attempt, None, lambda trainer: Sighting.of(_variables(trainer)))

    def load(self, attempt: Attempt, retuning: Retuning) -> Sighting:
        """Returns what a task holds that has taken over the attempt's checkpoint."""
        return self._look(attempt, retuning, lambda trainer: Sighting.of(_variables(trainer)))

    def train(self, attempt: Attempt, retuning: Retuning) -> Trained | None:
        """Returns what such a task holds at its next evaluation, and the score."""

        def trained(trainer: Trainer) -> Trained:
            score = trainer.components.evaluator.score_of(trainer.train_until_evaluation())
            return Sighting.of(_variables(trainer)), score

        if self._context.ranks.size > 1:  # each would decide by itself what to train, and wait for the others
            return None
        return self._look(attempt, retuning, trained)

    def _look(self, attempt: Attempt, retuning: Retuning | None, look: Callable[[Trainer], _Seen]) -> _Seen:
        trainer = self._context.trainer_for(attempt, self._artifacts)
        try:
            trainer.set_up(will_load=True)
            if retuning and attempt.checkpoint:
                take_over(trainer, self._artifacts.read_weights(attempt.checkpoint), retuning)
            return look(trainer)
        finally:
            trainer.close()
            del trainer
            if self._context.device.type != "cpu":  # so that two models need not fit onto the card together
                free_memory()
