"""A task's weights: the model as an evaluation sees it, without what only training needs."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from tuner.training.state.modes import evaluation_weights, set_optimizer_modes
from tuner.training.state.registry import StateRegistry
from tuner.training.state.serializer import StateSerializer
from tuner.training.state.task_modes import TaskModes


class ModelWeights:
    """Reads and replaces a task's weights.

    Args:
        registry: The task's state.
        serializer: Saves and restores that.
        modes: The task's train and eval modes.
        rank: Which of the trial's ranks this is.
    """

    def __init__(self, registry: StateRegistry, serializer: StateSerializer, modes: TaskModes, rank: int) -> None:
        self._registry = registry
        self._serializer = serializer
        self._modes = modes
        self._rank = rank

    def state_dict(self) -> dict[str, Any]:
        """Returns the weights. Their tensors may be the task's own, and not copies."""
        with evaluation_weights(self._registry.optimizers) as are_temporary:
            saved = self._serializer.save(weights_only=True)
            if are_temporary:
                return copy.deepcopy(saved)
            return saved

    def load_state_dict(self, saved: dict[str, Any], *, undoes_all: bool = True) -> None:
        """Makes the task the model that `state_dict` gave. For `undoes_all`, see `StateSerializer.restore`."""
        set_optimizer_modes(self._registry.optimizers, training=False)  # saved weights are the averaged ones already
        self._serializer.restore(saved, undoes_all=undoes_all, rank=self._rank)
        if not self._modes.is_training():
            self._modes.eval()  # for the modules that the weights have brought

    def visit(self, snapshots: Iterable[dict[str, Any]]) -> Iterator[int]:
        """Loads each snapshot in turn and yields its index, and at the end loads what the task held before."""
        own = copy.deepcopy(self.state_dict())
        try:
            with self._registry.keeping_structure():
                for index, snapshot in enumerate(snapshots):
                    self.load_state_dict(snapshot, undoes_all=False)
                    yield index
        finally:
            self.load_state_dict(own, undoes_all=False)
