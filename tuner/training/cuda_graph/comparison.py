"""Runs one step in two ways from the same state, and compares them."""

from __future__ import annotations

import math
from typing import Any

import torch

from tuner.training.checkpoint.storages import is_dense, storages_of, tensors_in
from tuner.training.cuda_graph.step_run import Updates
from tuner.training.devices import to_numbers
from tuner.training.introspection.kinds import Kind
from tuner.training.optim.reductions import total_norm
from tuner.training.randomness import random_state, restore_random_state
from tuner.training.state.registry import StateRegistry

TOLERANCE = 1e-3  # relative. Kernels that add in any order differ by far less, and other dropout masks by more.
Measures = dict[str, float]


class StateBackup:
    """A copy of all that a step may change on the device: the task's tensors, its optimizers' and the scaler's."""

    def __init__(
        self,
        registry: StateRegistry,
        parameters: list[torch.Tensor],
        scaler: torch.amp.GradScaler | None,
        device: torch.device,
    ) -> None:
        tensors = [node.value for node in registry.graph if node.kind is Kind.TENSOR]
        tensors += tensors_in([dict(optimizer.state) for optimizer in registry.optimizers])
        self._gradients = [(parameter, parameter.grad) for parameter in parameters]
        tensors += [gradient for _, gradient in self._gradients if gradient is not None]
        storages = storages_of(tensor for tensor in tensors if tensor.device == device and is_dense(tensor))
        self._copies = [(storage, storage.clone()) for storage in storages.values()]
        self._parameters = [parameter.detach() for parameter in parameters]
        self._weights = [parameter.clone() for parameter in self._parameters]
        self._random = random_state()
        self._scaler = scaler
        self._scaler_state = scaler.state_dict() if scaler else {}

    def restore(self) -> None:
        for storage, copy in self._copies:
            storage.copy_(copy)
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        restore_random_state(self._random)
        if self._scaler:
            self._scaler.load_state_dict(self._scaler_state)

    def measure(self, updates: Updates) -> Measures:
        """Returns the numbers by which a step that was made since the backup is compared."""
        measures: dict[str, Any] = {"number of updates": len(updates)}
        for number, (update, _) in enumerate(updates, 1):
            which = f" of update {number}" if number > 1 else ""
            measures |= {f"loss{which}": update.terms["loss"], f"gradient's norm{which}": update.norm}
        measures["step's length"] = total_norm(list(torch._foreach_sub(self._parameters, self._weights)))
        return dict(zip(measures, to_numbers(list(measures.values())), strict=True))


def difference(replayed: Measures, eager: Measures) -> str | None:
    """Returns how a replay differs from the eager step, or None if they agree."""
    for name, expected in eager.items():
        found = replayed[name]
        if (math.isfinite(found) or math.isfinite(expected)) and not math.isclose(found, expected, rel_tol=TOLERANCE):
            return f"the {name} was {found:.6g} in a replay, and {expected:.6g} in the same step run eagerly"
    return None
