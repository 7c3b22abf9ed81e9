"""Tells whether anything inside a value has changed, at any depth and in any library's objects. It needs no torch."""

from __future__ import annotations

import mmap
import pickle
import sys
from collections.abc import Collection
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import xxhash

from tuner.training.checksums import checksum


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def _tensor_summary(tensor: Any) -> tuple[Any, ...]:
    torch = sys.modules["torch"]
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        return id(tensor), tensor._version
    has_gradient = tensor.is_leaf and tensor.grad is not None
    return (
        tuple(tensor.shape),
        str(tensor.dtype),
        str(tensor.device),
        tensor.requires_grad,
        has_gradient,
        checksum(tensor),
    )


class Contents(pickle.Pickler):
    """Digests a value by pickling it into a hash. The digest means something only within this process.

    Args:
        value: What to digest.
        skipped: The ids of objects that count only by their identity.

    Attributes:
        digest: Is equal for a value that has not changed.
        modules: The names of the modules that define the classes and functions in the value.
    """

    def __init__(self, value: Any, skipped: Collection[int] = ()) -> None:
        self._hash = xxhash.xxh3_128()
        self._skipped = skipped
        self.modules: set[str] = set()
        super().__init__(self, protocol=5)
        try:
            self.dump(value)
        except Exception as error:  # what was read up to there still counts
            self._hash.update(type(error).__name__.encode())
        self.clear_memo()
        self.digest = self._hash.digest()

    def write(self, data: Any) -> None:
        self._hash.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)

    def reducer_override(self, value: Any) -> Any:
        """Returns how to pickle a value that is not a built-in container or a scalar."""
        if value is tuple:  # which stands for every summary below
            return NotImplemented
        cls = type(value)
        is_code = issubclass(cls, type | FunctionType)
        self.modules.add(str(value.__module__ if is_code else cls.__module__))
        identity = tuple, ([id(value)],)
        if is_code or issubclass(cls, ModuleType) or id(value) in self._skipped:
            return identity
        if cls is GeneratorType:  # its place is hidden, but its variables show that it has moved
            frame = value.gi_frame
            return tuple, ([frame and frame.f_lasti, frame and dict(frame.f_locals)],)
        # These may be far larger than memory. One belongs to its file, and the other cannot be changed.
        is_arrow_table = cls.__name__ == "Table" and cls.__module__.startswith("pyarrow")
        if is_arrow_table or (issubclass(cls, np.ndarray) and _is_mapped(value)):
            return identity
        try:
            torch = sys.modules.get("torch")
            if torch and issubclass(cls, torch.Tensor):
                return tuple, ([_tensor_summary(value)],)
            if torch and cls is torch.Generator:
                return tuple, ([_tensor_summary(value.get_state())],)
            reduced = value.__reduce_ex__(5)
        except Exception:  # such as a lock or an open file
            return identity
        if isinstance(reduced, str):
            return identity
        _, arguments, *rest = reduced
        return tuple, ([id(cls), *arguments],), *rest[:3]
