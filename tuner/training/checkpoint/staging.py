"""Copies a state's tensors to the host, so that training can change them while another thread writes the copy."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch

from tuner.core.memory import available_memory
from tuner.training.checkpoint.storages import is_bare, layout_of, storage_key, storages_of, tensors_in, view_of
from tuner.training.state.values import map_tensors

MIN_STAGED_BYTES = 4_000_000  # a smaller state is written in a few milliseconds
MAX_SHARE_OF_FREE_MEMORY = 0.25  # other workers on the node may be copying too
MIN_SHARE_OF_BUFFER = 0.1
ALIGNMENT = 64


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _copy_whole(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_leaf:
        return copy.deepcopy(tensor)
    return tensor.detach().clone()


class StagingBuffer:
    """Memory for one copy of a state. It is reused, since fresh memory takes several times as long to fill."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def stage(self, state: Any) -> Any | None:
        """Returns a copy of a packed state, which is valid until the next call. Tied tensors stay tied.

        Returns:
            None if the state is too small to be worth copying, or too large for the free memory.
        """
        storages = storages_of(filter(is_bare, tensors_in(state)))
        size = sum(_aligned(len(data)) for data in storages.values())
        if size < MIN_SHARE_OF_BUFFER * len(self._memory):
            self.release()  # it was sized for the first save, with the frozen tensors
        if size < MIN_STAGED_BYTES or not self._reserve(size):
            return None

        staged = {}
        start = 0
        for key, data in storages.items():
            staged[key] = torch.from_numpy(self._memory[start : start + len(data)]).copy_(data)
            start += _aligned(len(data))

        copies: dict[int, torch.Tensor] = {}

        def copy_of(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in copies:
                return copies[id(tensor)]
            if is_bare(tensor):
                copies[id(tensor)] = view_of(staged[storage_key(tensor)], layout_of(tensor))
            else:
                copies[id(tensor)] = _copy_whole(tensor)
            return copies[id(tensor)]

        return map_tensors(state, copy_of)

    def release(self) -> None:
        """Gives the memory back."""
        self._memory = np.empty(0, np.uint8)

    def _reserve(self, size: int) -> bool:
        if size <= len(self._memory):
            return True
        self.release()
        if size > MAX_SHARE_OF_FREE_MEMORY * available_memory():
            return False
        try:
            self._memory = np.empty(size, np.uint8)
        except MemoryError:
            return False
        return True
