"""Keeps small tensor data sets on the device, and makes their batches there."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from tuner.training.checksums import CHUNK_BYTES, checksum, read_all
from tuner.training.data.batches import Drawn, on_device
from tuner.training.ranks import Ranks

MAX_RESIDENT_BYTES = 2**30  # for all of a worker's data sets together
MAX_SHARE_OF_FREE_MEMORY = 0.05  # the model needs the card too, and so may other workers

Key = tuple[Any, ...]


class ResidentTensors:
    """A worker's copies of data on its device. No task ever gets one, so they stay as they were made."""

    def __init__(self) -> None:
        self._copies: dict[Key, torch.Tensor] = {}  # by their contents, with the latest used at the end
        self._sources: dict[Key, weakref.ref[torch.Tensor]] = {}

    def on_device(self, tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor] | None:
        """Returns the tensors on the device, or None if they are too large. Those seen before are not copied again."""
        on_host = [tensor for tensor in tensors if tensor.is_cpu]
        size = sum(tensor.nbytes for tensor in on_host)
        if size > self._size() and size > self._limit(device):
            return None
        keys = {id(tensor): _key_of(tensor, device) for tensor in on_host}
        if not self._copies.keys() >= set(keys.values()):
            room_for_others = self._limit(device) - size
            if room_for_others < 0:
                return None
            self._make_room(keys, room_for_others)
        for tensor in on_host:
            key = keys[id(tensor)]
            self._copies[key] = self._copies.pop(key) if key in self._copies else tensor.to(device, non_blocking=True)
            self._sources[key] = weakref.ref(tensor)
        return [self._copies[keys[id(tensor)]] if tensor.is_cpu else tensor.to(device) for tensor in tensors]

    def _size(self) -> int:
        return sum(copy.nbytes for copy in self._copies.values())

    def _limit(self, device: torch.device) -> float:
        if device.type != "cuda":
            return MAX_RESIDENT_BYTES
        free, _ = torch.cuda.mem_get_info(device)
        return min(MAX_RESIDENT_BYTES, MAX_SHARE_OF_FREE_MEMORY * (free + self._size()))

    def _make_room(self, wanted: dict[int, Key], room_for_others: float) -> None:
        """Drops the copies whose source is gone or has changed, and those that were used the longest ago."""
        for key in reversed([key for key in self._copies if key not in wanted.values()]):
            source = self._sources[key]()
            if source is None or id(source) in wanted or self._copies[key].nbytes > room_for_others:
                del self._copies[key], self._sources[key]
            else:
                room_for_others -= self._copies[key].nbytes


def _key_of(tensor: torch.Tensor, device: torch.device) -> Key:
    parts = tensor.chunk(1 + tensor.nbytes // (2 * CHUNK_BYTES))  # for several threads
    return device, tensor.dtype, tensor.shape, tensor.stride(), *read_all(checksum, parts)


class Rows(NamedTuple):
    """The rows of one batch, as a range in those of many batches."""

    sampled: np.ndarray  # what the sampler gave, which the subsets have turned into the other two
    on_host: np.ndarray
    on_device: torch.Tensor
    start: int
    stop: int


class ResidentPass:
    """One pass over a `TensorDataset`, or over a `Subset` of one, whose tensors are on the device.

    Args:
        dataset: That data set.
        copies: Its tensors on the device.
        ranks: The ranks over which each batch is split.
    """

    def __init__(self, dataset: Any, copies: list[torch.Tensor], ranks: Ranks) -> None:
        self._subsets, self._dataset = _unwrapped(dataset)
        self._copies = copies
        self._device = copies[0].device
        self._ranks = ranks
        self._sources = tuple(self._dataset.tensors)  # held, so that no other tensor gets one's id
        self._stamp = _stamp(self._sources)

    def in_order(self, order: torch.Tensor, batch_size: int, count: int) -> Iterator[Rows]:
        """Yields the rows of this many batches, which take the examples in this order."""
        return self._rows(order.numpy(), [min(len(order), batch_size * number) for number in range(1, count + 1)])

    def sampled(self, batches: Sequence[Any]) -> Iterator[Rows]:
        """Yields the rows of the batches that a batch sampler has given."""
        lists = [list(batch) for batch in batches]
        indices = torch.as_tensor(list(chain.from_iterable(lists)), dtype=torch.int64, device="cpu")
        return self._rows(indices.numpy(), list(accumulate(map(len, lists))))

    def draw(self, rows: Rows, is_last: bool) -> Drawn:
        """Returns this rank's share of a batch, in memory of its own. Nothing is copied from the host."""
        share = slice(rows.start + self._ranks.rank, rows.stop, self._ranks.size)
        size = len(range(share.start, share.stop, share.step))
        if not size:
            share = slice(rows.start, min(rows.start + 1, rows.stop))
        tensors = self._dataset.tensors
        indices = self._through_subsets(rows.sampled[share])

        def on_host() -> list[torch.Tensor]:
            return [tensor[indices] for tensor in tensors if tensor.dtype is torch.int64 and tensor.is_cpu]

        if _stamp(tensors) == self._stamp and indices.tobytes() == rows.on_host[share].tobytes():
            there = rows.on_device[share]
            batch = [copy[there] for copy in self._copies]
        else:  # the task has changed its data in mid-pass
            batch = on_device([tensor[indices] for tensor in tensors], self._device)
        return Drawn(batch, size, is_last, on_host)

    def _rows(self, sampled: np.ndarray, stops: list[int]) -> Iterator[Rows]:
        if not stops:
            return
        indices = self._through_subsets(sampled)
        length = len(self._dataset)
        if len(indices) and not -length <= indices.min() <= indices.max() < length:
            # On a GPU this would be a failed kernel, after which the process cannot use the card.
            raise IndexError(f"the indices {indices.min()} to {indices.max()} do not fit a data set of {length} rows")
        copy = on_device(torch.from_numpy(indices), self._device)
        for start, stop in zip([0, *stops], stops, strict=False):
            yield Rows(sampled, indices, copy, start, stop)

    def _through_subsets(self, indices: np.ndarray) -> np.ndarray:
        """Returns the rows of the data set that these of its outermost subset are now."""
        for subset in self._subsets:
            table = subset.indices
            if isinstance(table, torch.Tensor | np.ndarray):
                indices = np.asarray(table.cpu() if isinstance(table, torch.Tensor) else table)[indices]
            else:
                indices = np.array([table[index] for index in indices.ravel().tolist()]).reshape(indices.shape)
            indices = indices.astype(np.int64, copy=False)
        return indices


def _stamp(tensors: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    """Returns what changes as soon as torch writes to one of the tensors, or one is replaced."""
    return [(id(tensor), 0 if tensor.is_inference() else tensor._version) for tensor in tensors]


def _unwrapped(dataset: Any) -> tuple[list[Subset[Any]], Any]:
    """Returns the subsets around a data set from the outside in, and that data set."""
    subsets = []
    while type(dataset) is Subset:
        subsets.append(dataset)
        dataset = dataset.dataset
    return subsets, dataset


def plain_tensors(template: DataLoader[Any]) -> Sequence[torch.Tensor]:
    """Returns the tensors whose rows are a loader's batches. There are none if any code of the user's takes part."""
    _, dataset = _unwrapped(template.dataset)
    if type(dataset) is not TensorDataset or template.batch_sampler is None:
        return ()
    if template.collate_fn is not default_collate or template.worker_init_fn:
        return ()
    for tensor in dataset.tensors:
        is_dense = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized
        if not is_dense or tensor.requires_grad or (tensor.is_cpu and type(tensor) is not torch.Tensor):
            return ()
    return dataset.tensors


def shuffled(length: int, seed: int) -> torch.Tensor:
    """Returns the order that a `RandomSampler` gives after `torch.manual_seed(seed)`, without a Python int for each."""
    generator = torch.Generator("cpu").manual_seed(seed)
    generator.manual_seed(int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)))
    return torch.randperm(length, generator=generator, device="cpu")
