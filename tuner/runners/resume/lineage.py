"""Tells whether a trial's trainings are stages of one model, or separate models such as those of several folds."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field
from typing import Any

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
