"""The memory behind tensors, as bytes. Tied weights and views are tensors that lie in the same storage."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
import xxhash

from tuner.training.checksums import CHUNK_BYTES
from tuner.training.introspection.kinds import SCALAR_TYPES

StorageKey = tuple[torch.device, int, int]


def is_dense(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor is no more than a view of some bytes, unlike a sparse or a quantized one."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.device.type not in ("cpu", "cuda"):
        return False
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        return False
    return tensor.numel() > 0 and not tensor.is_conj() and not tensor.is_neg()


def is_bare(tensor: torch.Tensor) -> bool:
    """Returns whether a dense tensor's bytes, type and shape are all that `torch.save` would write of it."""
    return type(tensor) is torch.Tensor and not tensor.requires_grad and not vars(tensor) and is_dense(tensor)


def storage_key(tensor: torch.Tensor) -> StorageKey:
    """Returns a key that is equal for dense tensors that lie in the same storage."""
    storage = tensor.untyped_storage()
    return tensor.device, storage.data_ptr(), storage.nbytes()


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the whole storage of a dense tensor as a row of bytes, without copying it."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def storages_of(tensors: Iterable[torch.Tensor]) -> dict[StorageKey, torch.Tensor]:
    """Returns the bytes of each storage in which one of these dense tensors lies."""
    return {storage_key(tensor): bytes_of(tensor) for tensor in tensors}


def tensors_in(state: Any) -> list[torch.Tensor]:
    """Returns the tensors at any depth of a state."""
    if isinstance(state, torch.Tensor):
        return [state]
    if isinstance(state, dict):
        state = state.values()
    elif type(state) not in (list, tuple, deque):
        return []
    return [tensor for item in state if type(item) not in SCALAR_TYPES for tensor in tensors_in(item)]


def layout_of(tensor: torch.Tensor) -> list[Any]:
    """Returns where a dense tensor lies in its storage."""
    return [tensor.dtype, tensor.storage_offset(), list(tensor.shape), list(tensor.stride())]


def view_of(data: torch.Tensor, layout: list[Any]) -> torch.Tensor:
    """Returns the tensor that lies in the storage of `data` as `layout_of` has described."""
    dtype, offset, shape, strides = layout
    return torch.empty(0, dtype=dtype, device=data.device).set_(data.untyped_storage(), offset, shape, strides)


def digest_of(data: torch.Tensor) -> str:
    """Returns the XXH3-128 of a row of bytes, for which those on a device are read back."""
    digest = xxhash.xxh3_128()
    for chunk in data.split(CHUNK_BYTES):
        digest.update(chunk.cpu().numpy().data)
    return digest.hexdigest()
