"""Saves the tensors and arrays of setup that no `state_dict` covers, and what `state_dict`s leave out."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.parameter import is_lazy

from tuner.training.introspection.kinds import Kind, is_parameter
from tuner.training.state.graph import Node, StateGraph
from tuner.training.state.values import MAX_SMALL_BYTES, Array, compact, digest, overwrite, size_in_bytes

# A small constant is saved although it never changed, since the next setup may draw or compute it differently.
MAX_TOTAL_CONSTANT_BYTES = 2**20


def is_plain(node: Node) -> bool:
    """Returns whether the node is a tensor or array that is saved only if this module does it."""
    if node.kind is not Kind.TENSOR or node.is_registered or is_parameter(node.value) or is_lazy(node.value):
        return False
    return not node.scope.is_transient and not node.scope.is_delegated


def _form(tensor: torch.Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype


class SetupTensors:
    """The tensors that setup made, by their names at that time."""

    def __init__(self, baseline: StateGraph) -> None:
        self._plain = {node.name: node for node in baseline if is_plain(node) and not node.scope.in_state}
        self._digests = {name: digest(node.value) for name, node in self._plain.items()}
        self._changed: set[str] = set()  # once a tensor has changed, it is not read again to find that out
        self._weights: dict[str, torch.Tensor] = {
            node.name: node.value
            for node in baseline
            if isinstance(node.value, torch.Tensor) and (node.is_registered or is_parameter(node.value))
        }
        self._weight_ids = set(map(id, self._weights.values()))
        self._forms = {
            name: _form(tensor)
            for name, tensor in self._weights.items()
            if not is_lazy(tensor) and not baseline.by_name[name].scope.is_transient
        }

    def is_weight(self, tensor: torch.Tensor) -> bool:
        """Returns whether the tensor was a parameter or a persistent buffer after setup."""
        return id(tensor) in self._weight_ids

    def is_constant(self, name: str) -> bool:
        """Returns whether this is a plain tensor of setup that no save has found changed."""
        return name in self._plain and name not in self._changed

    def save(self, *, weights_only: bool) -> dict[str, Any]:
        """Returns the plain tensors that have changed, the small ones that have not, and the weights' new shapes."""
        changed: dict[str, Array] = {}
        constants: dict[str, Array] = {}
        room = MAX_TOTAL_CONSTANT_BYTES
        for name, node in self._plain.items():
            if weights_only and node.scope.only_trains:
                continue
            if name in self._changed or digest(node.value) != self._digests[name]:
                self._changed.add(name)
                changed[name] = compact(node.value)
            elif (size := size_in_bytes(node.value)) <= min(MAX_SMALL_BYTES, room):
                constants[name] = compact(node.value)
                room -= size
        forms = {name: _form(self._weights[name]) for name in self._forms}
        reshaped = {name: form for name, form in forms.items() if form != self._forms[name]}
        return {"changed": changed, "constants": constants, "reshaped": reshaped}

    def reshape(self, saved: dict[str, Any]) -> None:
        """Gives weights the shapes and types that they were saved with, so that their values can be loaded."""
        for name, first_form in self._forms.items():
            tensor = self._weights[name]
            shape, dtype = saved["reshaped"].get(name, first_form)
            if _form(tensor) != (shape, dtype):
                tensor.grad = None
                tensor.data = torch.zeros(shape, dtype=dtype, device=tensor.device)

    def restore(self, saved: dict[str, Any], *, with_constants: bool) -> None:
        """Gives the plain tensors the values that `save` gave."""
        if with_constants:
            self._restore_constants(saved["constants"])
        for name, values in saved["changed"].items():
            if (array := self._namesake(name, values)) is not None:
                overwrite(array, values)
                self._changed.add(name)

    def _restore_constants(self, constants: dict[str, Array]) -> None:
        for name, values in constants.items():
            array = self._namesake(name, values)
            if array is None:
                continue
            # A constant of another shape comes from an edited setup, whose own is the one that fits its model.
            if array.shape == values.shape or name in self._changed:
                overwrite(array, values)

    def _namesake(self, name: str, values: Array) -> Array | None:
        """Returns setup's tensor or array of this name, if it is of the same library as the saved values."""
        node = self._plain.get(name)
        if node is None or isinstance(node.value, torch.Tensor) != isinstance(values, torch.Tensor):
            return None
        array: Array = node.value
        return array

    def requires_grad(self) -> dict[str, bool]:
        """Returns whether each weight is being trained, by name."""
        return {name: tensor.requires_grad for name, tensor in self._weights.items()}

    def set_requires_grad(self, flags: dict[str, bool]) -> None:
        """Freezes and unfreezes the weights, as `requires_grad` gave them."""
        for name, tensor in self._weights.items():
            flag = flags.get(name, tensor.requires_grad)
            if tensor.is_leaf and tensor.requires_grad != flag:
                tensor.requires_grad = flag
