"""Batches of any nesting."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch


class Drawn(NamedTuple):
    """One rank's share of a batch. A rank with no share gets a stand-in whose size is 0."""

    batch: Any
    size: int
    is_last: bool


class Batches(list[Any]):
    """The batches of one update, with their sizes on this rank and their total over all ranks."""

    def __init__(self, batches: Iterable[Any], sizes: list[int], total: int) -> None:
        super().__init__(batches)
        self.sizes, self.total = sizes, total


def on_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        # Only from pinned memory does a copy run beside the GPU's work. A loader's workers pin ahead of time.
        needs_pinning = device.type == "cuda" and batch.is_cpu and not batch.is_sparse and not batch.is_pinned()
        return (batch.pin_memory() if needs_pinning else batch).to(device, non_blocking=device.type == "cuda")
    if isinstance(batch, MutableMapping):
        moved = copy.copy(batch)
        for key, value in batch.items():
            moved[key] = on_device(value, device)
        return moved
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, list | tuple):
        items = [on_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        moved_fields = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(moved_fields, field.name, on_device(getattr(batch, field.name), device))
        return moved_fields
    return batch


def leading_size(batch: Any) -> int:
    """The first dimension of the first array in a batch."""
    waiting = [batch]
    while waiting:
        item = waiting.pop(0)
        if getattr(item, "shape", None):
            return int(item.shape[0])
        if isinstance(item, Mapping | list | tuple):
            waiting += item.values() if isinstance(item, Mapping) else item
    return 1
