"""Batches of any nesting."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import reduce
from typing import Any, NamedTuple

import torch

PINNING_DEVICES = ("cuda",)
IGNORE_INDEX = -100  # the label that torch's losses, and Hugging Face's models, leave out


class Drawn(NamedTuple):
    """One rank's share of a batch. A rank with no share gets a placeholder whose size is 0."""

    batch: Any
    size: int
    is_last: bool
    on_host: Callable[[], Any] | None = None  # gives a batch on a device again, or at least its labels, with no wait


class Batches(list[Any]):
    """The batches of one update, with their sizes on this rank and their total over all ranks."""

    def __init__(self, batches: Iterable[Any], sizes: list[int], total: int) -> None:
        super().__init__(batches)
        self.sizes = sizes
        self.total = total
        self._unmasked: list[tuple[torch.Tensor, int]] = []  # labels, with their version when they were looked at

    def look_at_labels(self, drawn: Drawn) -> None:
        """Notes which labels of one of the batches are not all masked, as far as the host can see."""
        labels = labels_in(drawn.batch)
        sources = labels_in(drawn.on_host()) if labels and drawn.on_host else labels
        if len(sources) == len(labels):
            pairs = zip(labels, sources, strict=True)
            self.vouch_for(label for label, source in pairs if source.is_cpu and source.max() != IGNORE_INDEX)

    def vouch_for(self, labels: Iterable[torch.Tensor]) -> None:
        """Takes labels that are not all masked, which holds until something writes to them."""
        self._unmasked += [(label, label._version) for label in labels if not label.is_inference()]

    def may_be_masked(self) -> bool:
        """Returns whether one of the batches may have only masked labels. It does not wait for the device."""
        unmasked = {id(label) for label, version in self._unmasked if label._version == version}
        return not unmasked.issuperset(map(id, labels_in(self)))


def on_device(
    batch: Any, device: torch.device, *, pin: bool = True, send: Callable[[torch.Tensor], torch.Tensor] | None = None
) -> Any:
    """Returns a batch with its tensors on the device.

    Args:
        batch: Any nesting of containers, dataclasses, tensors and other objects with a `to` method.
        device: Where they go.
        pin: Whether to copy through pinned memory, which lets the copy run beside a GPU's work.
        send: Makes the copy of one tensor, in the place of its `to`.
    """
    can_overlap = device.type in PINNING_DEVICES

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf.to(device)
        if pin and can_overlap and leaf.is_cpu and not leaf.is_sparse and not leaf.is_pinned():
            leaf = _unexpanded(leaf).pin_memory()
        return send(leaf) if send else leaf.to(device, non_blocking=can_overlap)

    return map_movable(batch, move)


def without_overlap(batch: Any) -> Any:
    """Returns a batch that can be pinned. torch refuses an expanded tensor, whose elements share memory."""
    return map_movable(batch, _unexpanded)


def is_expanded(tensor: torch.Tensor) -> bool:
    """Returns whether several of the tensor's elements are one place in memory, as after `expand`."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _unexpanded(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor) and is_expanded(leaf):
        return leaf.contiguous()
    return leaf


def map_movable(batch: Any, function: Callable[[Any], Any]) -> Any:
    """Returns a copy of the batch's containers, with the function's result for everything that has a `to` method."""
    if isinstance(batch, MutableMapping):
        mapped = copy.copy(batch)
        for key, value in batch.items():
            mapped[key] = map_movable(value, function)
        return mapped
    if hasattr(batch, "to"):
        return function(batch)
    if isinstance(batch, list | tuple):
        items = [map_movable(item, function) for item in batch]
        if hasattr(batch, "_fields"):
            return type(batch)(*items)
        return type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        instance = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(instance, field.name, map_movable(getattr(batch, field.name), function))
        return instance
    return batch


def leading_size(batch: Any) -> int:
    """Returns the first dimension of the first array in a batch."""
    waiting = [batch]
    while waiting:
        item = waiting.pop(0)
        if getattr(item, "shape", None):
            return int(item.shape[0])
        if isinstance(item, Mapping):
            waiting += item.values()
        elif isinstance(item, list | tuple):
            waiting += item
    return 1


def leaves_of(batch: Any) -> Iterator[Any]:
    """Yields all that lies in a batch's mappings, lists and tuples."""
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, list | tuple):
        for item in batch:
            yield from leaves_of(item)
    else:
        yield batch


def shared_leading_size(batch: Any) -> int:
    """Returns the first dimension that all of a batch's arrays share, or else 1."""
    arrays = [leaf for leaf in leaves_of(batch) if hasattr(leaf, "shape") or isinstance(leaf, int | float)]
    sizes = {tuple(getattr(array, "shape", ()))[:1] for array in arrays}
    if len(sizes) != 1 or () in sizes:
        return 1
    return int(sizes.pop()[0]) or 1


def labels_in(batch: Any) -> list[torch.Tensor]:
    """Returns the tensors of a batch that may be labels."""
    integers = [leaf for leaf in leaves_of(batch) if isinstance(leaf, torch.Tensor) and leaf.dtype is torch.int64]
    return [tensor for tensor in integers if tensor.numel() and not tensor.is_sparse]


def has_only_ignored_labels(batch: Any) -> torch.Tensor | None:
    """Returns whether one of the batch's integer tensors is all `IGNORE_INDEX`, on its device. None if it has none."""
    are_ignored = [(label == IGNORE_INDEX).all() for label in labels_in(batch)]
    if not are_ignored:
        return None
    return reduce(torch.logical_or, are_ignored)
