"""What a fork needs to know of a training whose loop is a framework's, as under Lightning or Transformers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tuner.runners.resume.forks import PACE, Takeover
from tuner.runners.resume.variables import Variables


@dataclass(frozen=True)
class FrameworkTraining:
    """One `fit` or `train` that is about to take its first step, with any checkpoint loaded.

    Attributes:
        trainer: The framework's. It is not searched, since its clocks and counters follow no config.
        parts: The model, the optimizers, the schedulers, the data and the user's callbacks, by name.
        pace: The numbers by which the framework turns a checkpoint's step into a place in the data.
    """

    trainer: Any
    parts: dict[str, Any]
    pace: list[Any]

    def look(self) -> Variables:
        """Returns what the parts hold now."""
        scopes = {"training:": self.parts, PACE: {"": repr(self.pace)}}
        return Variables(scopes, lambda _, value: value is self.trainer, is_thorough=True)

    def take_over(self, takeover: Takeover) -> None:
        """Replaces the values that the parent's config had given."""
        variables = self.look()
        retuning = takeover.retuning
        retuning.apply(variables, trained=set(variables.snapshot.differences(retuning.new.snapshot)))
        takeover.then(self.look)
