"""Takes frozen tensors out of a saved state, so that a run can store each of them once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from tuner.core.files import SharedFile
from tuner.training.checkpoint.storages import (
    StorageKey,
    bytes_of,
    digest_of,
    is_bare,
    is_dense,
    layout_of,
    storage_key,
    storages_of,
    tensors_in,
)
from tuner.training.checkpoint.tensor_files import referred_to, shared_reference
from tuner.training.checksums import checksum
from tuner.training.introspection.kinds import Kind, only_trains
from tuner.training.state.graph import Node
from tuner.training.state.registry import StateRegistry
from tuner.training.state.values import map_tensors

MIN_TENSOR_BYTES = 1 << 14  # a smaller tensor is not worth a file
MIN_TOTAL_BYTES = 1_500_000  # a model with less that is frozen keeps files that stand alone
MAX_KNOWN_DIGESTS = 100_000

_known_digests: dict[str, str] = {}  # of the bytes that this process has read back from a device, by their checksum


def _untrained_weights(registry: StateRegistry) -> list[torch.Tensor]:
    """Returns the parameters and buffers that no optimizer updates."""
    groups = [group for optimizer in registry.optimizers for group in optimizer.param_groups]
    trained = {id(parameter) for group in groups for parameter in group["params"] if parameter.requires_grad}
    buffers = [buffer for module in registry.modules for buffer in module.buffers()]
    return [tensor for tensor in (*registry.parameters().values(), *buffers) if id(tensor) not in trained]


def _worth_sharing(tensors: Iterable[torch.Tensor]) -> dict[StorageKey, torch.Tensor]:
    storages = storages_of(filter(is_dense, tensors))
    large = {key: data for key, data in storages.items() if len(data) >= MIN_TENSOR_BYTES}
    if sum(len(data) for data in large.values()) < MIN_TOTAL_BYTES:
        return {}
    return large


def _file_for(data: torch.Tensor, its_checksum: str) -> SharedFile:
    """Returns the shared file for these bytes. To name it, a process reads them back from their device only once."""
    if data.is_cpu:
        return SharedFile(its_checksum, len(data))
    if its_checksum not in _known_digests:
        if len(_known_digests) >= MAX_KNOWN_DIGESTS:
            _known_digests.clear()
        _known_digests[its_checksum] = digest_of(data)
    return SharedFile(_known_digests[its_checksum], len(data))


def _is_about_training(node: Node | None) -> bool:
    """Returns whether the node is an optimizer, a scheduler or a part of one."""
    return node is not None and (node.scope.only_trains or only_trains(node.value))


def fill_in_own(registry: StateRegistry, packed: dict[str, Any]) -> None:
    """Gives a packed state the task's own frozen weights, wherever they have the bytes of the shared file.

    Loading the state then neither reads them nor copies them to the device. Load it before the task runs again.
    """
    changes = packed.get("changes")
    if changes is None or not all(_is_about_training(registry.baseline.by_name.get(name)) for name in changes):
        return  # loading may move a layer to where another's values overwrite it
    files: dict[StorageKey, SharedFile] = {}
    for name, state in packed["held"].items():
        module = registry.baseline.by_name.get(name)
        if module is None or module.kind is not Kind.MODULE or not isinstance(state, dict):
            continue
        for key, value in state.items():
            reference = referred_to(value)
            node = registry.baseline.by_name.get(f"{name}.{key}")
            if not reference or not node or not is_dense(node.value):
                continue
            if (storage := storage_key(node.value)) not in files:
                data = bytes_of(node.value)
                files[storage] = _file_for(data, checksum(data))
            if reference == (files[storage], layout_of(node.value)):
                state[key] = node.value.detach()


class FrozenTensors:
    """Finds the tensors that no optimizer updates, and whose bytes are the same as at an earlier step.

    The bytes are checked at each save, on their own device. So a tensor that the task changes by hand, as it does a
    moving average, stays in the saved state, and is shared again once it has stopped changing.

    Args:
        registry: The state of a task that is set up and restored.
        steps: The steps that it has trained.
    """

    def __init__(self, registry: StateRegistry, steps: int) -> None:
        self._registry = registry
        self._steps = steps
        self._latest = set(map(checksum, _worth_sharing(_untrained_weights(registry)).values()))
        self._earlier = self._latest

    def take_out(self, packed: Any, steps: int) -> tuple[Any, dict[SharedFile, torch.Tensor]]:
        """Returns a packed state with references in place of its frozen tensors, and the bytes that they refer to."""
        if steps != self._steps:
            self._steps = steps
            self._earlier = self._latest
        candidates = _worth_sharing(_untrained_weights(self._registry))
        if not candidates:
            return packed, {}
        saved = {storage_key(tensor) for tensor in tensors_in(packed) if is_bare(tensor)}
        checksums = {key: checksum(data) for key, data in candidates.items() if key in saved}
        self._latest = set(checksums.values())
        unchanged = [key for key in checksums if checksums[key] in self._earlier]
        if sum(len(candidates[key]) for key in unchanged) < MIN_TOTAL_BYTES:
            return packed, {}
        frozen = {key: _file_for(candidates[key], checksums[key]) for key in unchanged}
        numbers = {key: number for number, key in enumerate(frozen)}

        def replace(tensor: torch.Tensor) -> Any:
            if not is_bare(tensor) or (key := storage_key(tensor)) not in frozen:
                return tensor
            return shared_reference(frozen[key], numbers[key], layout_of(tensor))

        return map_tensors(packed, replace), {file: candidates[key] for key, file in frozen.items()}
