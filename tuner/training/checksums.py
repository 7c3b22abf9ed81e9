"""Checksums of tensors, which are computed on the device that holds them. Importing this needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import xxhash

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

MAX_THREADS = 8
CHUNK_BYTES = 2**24  # so that a tensor on a GPU is never copied whole
ROW_BYTES = 2**16  # of which a device sends eight to the host
_WORD_BYTES = 4


def checksum(tensor: torch.Tensor) -> str:
    """Returns a checksum of a strided tensor's elements. Its version counter would miss writes through `.data`.

    On the host it is the XXH3-128 of their bytes. On another device it is not, so compare it only with its like.
    """
    import torch

    if not tensor.numel():
        return xxhash.xxh3_128_hexdigest(b"")
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    data = flat.view(torch.uint8)
    if data.is_cpu:
        return _hash_without_the_gil(data.numpy().data)
    return checksum_on_device(data)


def read_all(read: Callable[[Any], T], arrays: Sequence[Any]) -> list[T]:
    """Reads each tensor or array. Threads take the large ones on the host, since one core is slower than memory."""
    with ThreadPoolExecutor(MAX_THREADS) as pool:
        large = {id(array): pool.submit(read, array) for array in arrays if _is_large_on_host(array)}
        return [large[id(array)].result() if id(array) in large else read(array) for array in arrays]


def _is_large_on_host(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return array.nbytes >= CHUNK_BYTES
    return bool(array.is_cpu and array.numel() * array.itemsize >= CHUNK_BYTES)


def _hash_without_the_gil(data: memoryview) -> str:
    digest = xxhash.xxh3_128()
    digest.update(data)
    return digest.hexdigest()


def checksum_on_device(data: torch.Tensor) -> str:
    """Returns a checksum of a row of bytes, with one wait for their device."""
    import torch

    sums = torch.cat([_row_sums(chunk) for chunk in data.split(CHUNK_BYTES)])
    return xxhash.xxh3_128_hexdigest(sums.cpu().numpy().data, seed=len(data))


def _row_sums(chunk: torch.Tensor) -> torch.Tensor:
    """Hashes each row: the sum of its 32-bit words times random 64-bit keys, which wraps around.

    This is a multilinear hash. A change of one word always shows, and any other change does with a probability of at
    least 1 - 2**-32. Integer sums are exact, so the order in which a device adds does not matter.
    """
    import torch

    padding = -len(chunk) % ROW_BYTES
    if padding or chunk.storage_offset() % _WORD_BYTES:
        chunk = torch.cat([chunk, chunk.new_zeros(padding)])
    words = chunk.view(torch.int32).view(-1, ROW_BYTES // _WORD_BYTES)
    return (words * _keys(chunk.device)).sum(1)


@cache
def _keys(device: torch.device) -> torch.Tensor:
    import torch

    keys = np.random.RandomState(0).randint(-(2**63), 2**63, ROW_BYTES // _WORD_BYTES, dtype=np.int64)
    return torch.from_numpy(keys | 1).to(device)
