"""Takes a snapshot of what a training loop's variables lead to, and puts its plain values back.

Plain values are saved whole. Anything larger, such as a tensor, is the job of the code's own checkpoint, and gets only
a digest. This module touches NumPy and torch only if that code has imported them.
"""

from __future__ import annotations

import io
import itertools
import json
import operator
import os
import re
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from types import CellType, FunctionType, GeneratorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from tuner.runners.resume.generators import MAX_ITEMS, generator_types, is_library, members_of
from tuner.runners.resume.plain_values import MAX_VALUES, NotPlain, decode, encode, fill

Scopes = dict[str, dict[str, Any]]  # variables, by the prefix of their paths, such as `train:` or `train.py:`

SAMPLE_SIZE = 256  # elements of an array
MAX_NAMED = 3  # in a message
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


@dataclass
class Snapshot:
    """The values by their paths, such as `train:sampler.order`.

    Attributes:
        values: The plain ones, encoded.
        digests: Checksums of all others.
        iterators: The paths of iterators that are under way, and whose place cannot be seen.
    """

    values: dict[str, Any] = field(default_factory=dict)
    digests: dict[str, int] = field(default_factory=dict)
    iterators: list[str] = field(default_factory=list)

    @property
    def paths(self) -> list[str]:
        return [*self.values, *self.digests]

    def only(self, paths: set[str]) -> Snapshot:
        """Returns the part with these paths."""
        values = {path: value for path, value in self.values.items() if path in paths}
        return Snapshot(values, {path: digest for path, digest in self.digests.items() if path in paths})

    def differences(self, other: Snapshot) -> list[str]:
        """Returns the paths of this snapshot at which the other has something else, or nothing."""
        # As text, NaN equals NaN, and 1 differs from 1.0.
        values = [
            path
            for path, value in self.values.items()
            if path not in other.values or json.dumps(value) != json.dumps(other.values[path])
        ]
        return values + [path for path, digest in self.digests.items() if digest != other.digests.get(path)]


class _Access(Enum):
    """What is done with the plain values in a part of the state."""

    RESTORE = auto()
    COMPARE = auto()  # they are in a copy or in a sample
    IGNORE = auto()  # they are a library's own business, such as a progress bar's. Only its arrays count


class _Place(NamedTuple):
    path: str
    value: Any
    access: _Access
    holder: Any = None  # a dict, a list or a closure's cell
    key: Any = None


def _array_digest(value: Any) -> int | None:
    """Returns a checksum of evenly spaced elements, if the value is a tensor or an array."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        flat = (value.to_local() if hasattr(value, "to_local") else value).detach().reshape(-1)
        sample = flat[:: 1 + len(flat) // SAMPLE_SIZE].cpu().clone(memory_format=torch.contiguous_format)
        return zlib.crc32(sample.view(torch.uint8).numpy().data)
    numpy = sys.modules.get("numpy")
    if numpy and hasattr(type(value), "__array__") and hasattr(type(value), "shape"):
        # Only an array in memory is read. One of JAX or Keras has `ndim`, and a table or a file's has `keys` or `file`.
        if hasattr(type(value), "file") or hasattr(type(value), "keys"):
            return _digest(value.shape)
        array = numpy.asarray(value)
        sample = array.flat[:: 1 + array.size // SAMPLE_SIZE]
        return _digest(array.shape) if sample.dtype.hasobject else zlib.crc32(sample.tobytes())
    return None


def _digest(value: Any) -> int:
    return zlib.crc32(repr(value).encode(errors="replace"))


def _is_under_way(value: Any, access: _Access) -> bool:
    if type(value).__module__ == "torch.utils.data.dataloader":  # also that of a loader with persistent workers
        return bool(getattr(value, "_num_yielded", 0))
    if access is _Access.IGNORE:
        return False
    return type(value) is itertools.cycle or (type(value) is GeneratorType and bool(value.gi_suspended))


@lru_cache(maxsize=4096)
def _is_users(cls: type) -> bool:
    """Returns whether the class is the user's own, or a bare namespace."""
    if cls is SimpleNamespace or cls.__name__ == "Namespace":
        return True
    module = sys.modules.get(cls.__module__)
    if module is None or cls.__module__ == "__main__":
        return True
    file = vars(module).get("__file__")
    return bool(file) and not is_library(str(file))


def _items(place: _Place) -> Iterator[_Place]:
    """Yields a container's members, or a sample of a long one's."""
    container = place.value
    stride = 1 + len(container) // MAX_ITEMS
    access = _Access.COMPARE if stride > 1 and place.access is _Access.RESTORE else place.access
    items = dict.items(container) if isinstance(container, dict) else enumerate(container)
    for index, (key, member) in enumerate(itertools.islice(items, 0, None, stride)):
        name = key if type(key) in (str, int) else index  # an optimizer's state is keyed by tensors
        yield _Place(f"{place.path}.{name}", member, access, container, key)


def _attributes(place: _Place) -> Iterator[_Place]:
    """Yields what an object holds. A library's is left alone, but for torch's modules, optimizers and subsets."""
    value = place.value
    if type(value) is FunctionType:
        if not is_library(value.__code__.co_filename):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                yield _Place(f"{place.path}.{name}", cell.cell_contents, place.access, cell)
        return
    members = members_of(value)
    is_torch_module = "_parameters" in members
    cls: type = type(value)
    is_users = isinstance(value, ModuleType) or _is_users(cls)
    is_open = is_users or is_torch_module or "param_groups" in members or "indices" in members
    holder = vars(value) if is_open and members else None
    for name, member in members.items():
        # Other objects on a library's module are derived from its tables, or are a metric's tally.
        is_derived = is_torch_module and not is_users and name not in _MODULE_TABLES
        if not name.startswith("__") and not (is_derived and not isinstance(member, int | float | str)):
            yield _Place(f"{place.path}.{name}", member, place.access if is_open else _Access.IGNORE, holder, name)


def _saves_itself(value: Any) -> bool:
    """Returns whether this is a library's object whose `state_dict` says best what its state is, as a scheduler."""
    cls: type = type(value)
    is_module_or_optimizer = hasattr(cls, "zero_grad")
    is_loader = hasattr(cls, "__iter__")  # which may start workers to answer
    return hasattr(cls, "load_state_dict") and not (is_module_or_optimizer or is_loader or _is_users(cls))


class Variables:
    """One look at everything that some variables lead to.

    Args:
        scopes: The variables.
        skips: Takes a path and its value, and returns whether that does not matter.
    """

    def __init__(self, scopes: Scopes, skips: Callable[[str, Any], bool]) -> None:
        self.snapshot = Snapshot()
        self._scopes = scopes
        self._skips = skips
        self._places: dict[str, _Place] = {}
        self._holders: dict[str, Any] = dict(scopes)  # by the prefix of their members' paths
        self._stateless = (type, io.IOBase, *generator_types())  # or saved in another way
        for prefix, variables in scopes.items():
            for name, value in list(variables.items()):
                if not name.startswith("__"):
                    self._walk(_Place(prefix + name, value, _Access.RESTORE, variables, name))

    def restore(self, saved: Snapshot) -> None:
        """Puts back the plain values that differ, as far as they have a place."""
        for path in saved.differences(self.snapshot):
            if path in saved.values and not self._fill(path, saved.values[path]):
                self._assign(path, saved.values[path])
        # Two variables may share a list now that had one each when they were saved.
        again = Variables(self._scopes, self._skips)
        for path in saved.differences(again.snapshot):
            if path in saved.values:
                again._assign(path, saved.values[path])

    def _fill(self, path: str, encoded: Any) -> bool:
        """Changes a value in place if it can be, so that all that hold it see the change."""
        if path not in self._places:
            return False
        value = self._places[path].value
        if _saves_itself(value):
            value.load_state_dict(decode(encoded))
            return True
        return fill(value, decode(encoded))

    def _assign(self, path: str, encoded: Any) -> None:
        if place := self._places.get(path):
            holder, key = place.holder, place.key
            if _saves_itself(place.value):
                return
        else:  # a variable, an attribute or a key that training has added
            key = re.split("[.:]", path)[-1]
            holder = self._holders.get(path.removesuffix(key))
        if type(holder) is CellType:
            holder.cell_contents = decode(encoded)
        elif place or isinstance(holder, Mapping):
            with suppress(TypeError):  # a tuple
                holder[key] = decode(encoded)

    def _walk(self, root: _Place) -> None:
        # Each variable is searched in full, since one that shares an object with it may not exist at a resume.
        waiting = deque([root])
        seen: dict[int, Any] = {}
        while waiting and len(seen) < MAX_VALUES:
            place = waiting.popleft()
            with suppress(Exception):  # any object can be found here, and a strange one must not fail the trial
                if id(place.value) not in seen and not self._note_leaf(place):
                    seen[id(place.value)] = place.value
                    waiting.extend(self._open(place))

    def _note_leaf(self, place: _Place) -> bool:
        """Notes a value that is taken as a whole, and returns whether this is one."""
        path, value, access = place.path, place.value, place.access
        if self._skips(path, value) or isinstance(value, self._stateless):
            return True
        if type(value) is str and os.sep in value and access is _Access.RESTORE:
            return True  # a path, whose file may have gone with the earlier process
        if _is_under_way(value, access):
            self.snapshot.iterators.append(path)
            return True
        if access is not _Access.IGNORE:
            self._places[path] = place
            with suppress(NotPlain):
                encoded = encode(value.state_dict() if _saves_itself(value) else value)
                if access is _Access.RESTORE:
                    self.snapshot.values[path] = encoded
                else:
                    self.snapshot.digests[path] = _digest(encoded)
                return True
        if getattr(type(value), "grad_fn", None) and value.grad_fn is not None:
            return True  # what a forward pass has left behind
        if (digest := _array_digest(value)) is not None:
            self.snapshot.digests[path] = digest
        return digest is not None

    def _open(self, place: _Place) -> list[_Place]:
        """Notes that an object is there, with its size or its place if it has one, and returns its members."""
        value = place.value
        summary: Any = None
        if place.access is not _Access.IGNORE and _saves_itself(value):
            members = list(_items(_Place(place.path, dict(value.state_dict()), _Access.COMPARE)))
        elif isinstance(value, dict | list | tuple | deque):
            summary = len(value)
            members = list(_items(place))
        else:
            if isinstance(value, Iterator):
                summary = repr(value) if type(value) is itertools.count else operator.length_hint(value)
            members = list(_attributes(place))
        if place.access is not _Access.IGNORE:
            self.snapshot.digests[place.path] = _digest(summary)
        if members and members[0].access is _Access.RESTORE:
            self._holders[f"{place.path}."] = members[0].holder
        return members
