"""Takes a snapshot of what a training loop's variables lead to, and puts its plain values back.

Plain values are saved whole. Anything larger, such as a tensor, is the job of the code's own checkpoint, and gets only
a digest. This module touches NumPy and torch only if that code has imported them.
"""

from __future__ import annotations

import io
import itertools
import json
import math
import operator
import os
import re
import sys
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType, GeneratorType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from tuner.runners.resume.generators import MAX_ITEMS, generator_types, is_library, members_of
from tuner.runners.resume.gradients import pending_gradients
from tuner.runners.resume.plain_values import MAX_VALUES, NotPlain, decode, encode, fill
from tuner.runners.resume.schedules import is_scheduler

Scopes = dict[str, dict[str, Any]]  # variables, by the prefix of their paths, such as `train:` or `train.py:`

SAMPLE_SIZE = 256  # elements of an array
MAX_NAMED = 3  # in a message
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_FOLDERS = re.compile(r"'[^']*/")  # of a path in quotes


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
        # As text, NaN equals NaN.
        values = [
            path
            for path, value in self.values.items()
            if path not in other.values
            or (value != other.values[path] and json.dumps(value) != json.dumps(other.values[path]))
        ]
        return values + [path for path, digest in self.digests.items() if digest != other.digests.get(path)]


def parts_of(path: str) -> list[str]:
    """Returns the variable that a path starts at, and the attributes and keys that it follows."""
    return path.split(":", 1)[-1].split(".")


def named(paths: list[str]) -> str:
    """Names the variables and their attributes, without what lies deeper."""
    shown = [[name, *(part for part in rest if not part.startswith("_"))] for name, *rest in map(parts_of, paths)]
    names = list(dict.fromkeys(f"`{'.'.join(parts[:2])}`" for parts in shown))
    return ", ".join(names[:MAX_NAMED]) + (" and more" if len(names) > MAX_NAMED else "")


class _Access(Enum):
    """What is done with the plain values in a part of the state."""

    RESTORE = auto()
    COMPARE = auto()  # they are in a copy or in a sample
    IGNORE = auto()  # they are a library's own business, such as a progress bar's. Only its arrays count


class _Place(NamedTuple):
    path: str
    value: Any
    access: _Access
    holder: Any = None  # a dict, a list or `_Attributes`
    key: Any = None


@dataclass
class _Attributes:
    """Assigns by key what is in no dict of its own: a slot, a class's attribute, or the content of a closure's cell."""

    owner: Any

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.owner, name, value)


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array__") and hasattr(type(value), "shape")


def _array_digest(value: Any) -> int | None:
    """Returns a checksum of evenly spaced elements, if the value is a tensor or an array."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        flat = (value.to_local() if hasattr(value, "to_local") else value).detach().reshape(-1)
        sample = flat[:: 1 + len(flat) // SAMPLE_SIZE].cpu().clone(memory_format=torch.contiguous_format)
        return zlib.crc32(sample.view(torch.uint8).numpy().data)
    numpy = sys.modules.get("numpy")
    if not (numpy and _is_array(value)):
        return None
    if hasattr(type(value), "iloc"):  # a table of pandas
        sample = value.iloc[:: 1 + len(value) // MAX_ITEMS].to_numpy().ravel()
    elif hasattr(type(value), "file") or hasattr(type(value), "keys"):  # it may not be in memory
        return _digest(value.shape)
    else:
        array = numpy.asarray(value)
        sample = array.flat[:: 1 + array.size // SAMPLE_SIZE]
    if sample.dtype.hasobject:
        return _digest([value.shape, *(item for item in sample if isinstance(item, int | float | str))])
    return zlib.crc32(sample.tobytes())


def _shape(value: Any) -> list[Any]:
    """Returns the shape of an array, or of lists within lists. It is empty for anything else."""
    if type(value) in (list, tuple):
        return [len(value), *(_shape(value[0]) if value else ())]
    return list(value.shape) if _is_array(value) else []


def _digest(value: Any) -> int:
    """Returns a checksum of the value's text. Folders are left out, since each attempt may have its own."""
    text = repr(value)
    return zlib.crc32((_FOLDERS.sub("'", text) if "/" in text else text).encode(errors="replace"))


def _identity(value: Any) -> list[Any]:
    """Returns what tells an object from another that may take its place, besides its members."""
    if isinstance(value, Enum | range | slice | bytes | complex | itertools.count) or type(value).__name__ == "dtype":
        return [repr(value)]
    if isinstance(value, dict | list | tuple | deque | set | frozenset):
        return [len(value)]
    if isinstance(value, Iterator):
        return [operator.length_hint(value)]
    if type(value) is FunctionType:
        return [value.__qualname__, value.__code__.co_names, value.__code__.co_code]  # all lambdas have one name
    return [type(value).__qualname__, getattr(value, "__name__", None) if callable(value) else None]


def _is_clock(value: float) -> bool:
    """Returns whether a number may be a recent reading of a clock, or a deadline."""
    return any(math.isclose(value, now, rel_tol=0.5) for now in (time.time(), time.monotonic()))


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


def _holds_arrays(members: Mapping[str, Any]) -> bool:
    firsts = (member[0] if type(member) is list and member else member for member in members.values())
    return any(map(_is_array, firsts))


def _attributes(place: _Place) -> Iterator[_Place]:
    """Yields what an object holds. A library's is never changed, but for torch's modules, optimizers and subsets."""
    path, value, access = place.path, place.value, place.access
    if type(value) is FunctionType:
        if not is_library(value.__code__.co_filename):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                yield _Place(f"{path}.{name}", cell.cell_contents, access, _Attributes(cell), "cell_contents")
        return
    if isinstance(value, Enum):
        return
    is_users = isinstance(value, ModuleType) or _is_users(value if isinstance(value, type) else type(value))
    if is_users:
        for name, member in _members_outside_dict(value).items():
            yield _Place(f"{path}.{name}", member, access, _Attributes(value), name)
    members = members_of(value)
    is_torch_module = "_parameters" in members
    is_open = is_users or is_torch_module or "param_groups" in members or "indices" in members
    # The numbers of an estimator or a loader steer training, as a count of updates does. A progress bar's do not.
    has_numbers = not is_open and access is not _Access.IGNORE and ("dataset" in members or _holds_arrays(members))
    for name, member in members.items():
        # Other objects on a library's module are derived from its tables, or are a metric's tally.
        is_derived = is_torch_module and not is_users and name not in _MODULE_TABLES
        if name.startswith("__") or (is_derived and not isinstance(member, int | float | str)):
            continue
        if is_open:
            yield _Place(f"{path}.{name}", member, access, vars(value), name)
        else:
            counts = has_numbers and type(member) in (int, float) and not name.startswith("_")
            yield _Place(f"{path}.{name}", member, _Access.COMPARE if counts else _Access.IGNORE)
    if "param_groups" in members and access is not _Access.IGNORE:
        yield _Place(f"{path}.gradients", pending_gradients(value), _Access.COMPARE)


@lru_cache(maxsize=4096)
def _slots(cls: type) -> list[str]:
    declared = (item for base in cls.__mro__ for item in vars(base).items())
    return [name for name, member in declared if type(member) is MemberDescriptorType]


def _members_outside_dict(value: Any) -> dict[str, Any]:
    """Returns an object's slots, or a class's own data."""
    cls: type = type(value)
    if isinstance(value, type):
        members = {name: member for name, member in vars(value).items() if not hasattr(type(member), "__get__")}
    else:
        members = {name: getattr(value, name) for name in _slots(cls) if hasattr(value, name)}
    return {name: member for name, member in members.items() if not name.startswith("__")}


def _saves_itself(value: Any) -> bool:
    """Returns whether this is a library's object whose `state_dict` says best what its state is, as a scheduler."""
    cls: type = type(value)
    return _class_saves_itself(cls)


@lru_cache(maxsize=4096)
def _class_saves_itself(cls: type) -> bool:
    is_module_or_optimizer = hasattr(cls, "zero_grad")
    is_loader = hasattr(cls, "__iter__")  # which may start workers to answer
    return hasattr(cls, "load_state_dict") and not (is_module_or_optimizer or is_loader or _is_users(cls))


class Variables:
    """One look at everything that some variables lead to.

    Args:
        scopes: The variables.
        skips: Takes a path and its value, and returns whether that does not matter.
        is_thorough: Whether to add digests of every number that a library's objects hold, and of each value's shape.
    """

    def __init__(self, scopes: Scopes, skips: Callable[[str, Any], bool], *, is_thorough: bool = False) -> None:
        self.snapshot = Snapshot()
        self._is_thorough = is_thorough
        self._scopes = scopes
        self._skips = skips
        self._places: dict[str, _Place] = {}
        self._holders: dict[str, Any] = dict(scopes)  # by the prefix of their members' paths
        self._data: dict[str, int] = {}  # the digests of arrays, and of what is sampled from long containers
        self._stateless = (io.IOBase, *generator_types())  # or saved in another way
        for prefix, variables in scopes.items():
            for name, value in list(variables.items()):
                if not name.startswith("__"):
                    self._walk(_Place(prefix + name, value, _Access.RESTORE, variables, name))

    def setup(self) -> Snapshot:
        """Returns what any two setups of a trial should agree on: digests of data, and floats that are no clock's.

        Whole numbers and text are left out. They hold such things as the first epoch, a process's id and a run's name.
        """
        setup = Snapshot(digests=dict(self._data))
        for path, encoded in self.snapshot.values.items():
            value = self._places[path].value
            if isinstance(value, float) and not _is_clock(value):
                setup.values[path] = encoded
            members = value.values() if isinstance(value, dict) else [value]
            if lists := [encode(member) for member in members if isinstance(member, Sized) and type(member) is not str]:
                setup.digests[path] = _digest(lists)
        return setup

    def layout(self) -> dict[str, Any]:
        """Returns the classes, whole numbers, flags and names of torch's optimizers and modules with weights."""
        layout: dict[str, Any] = {}
        for path, place in self._places.items():
            members = members_of(place.value)
            if "_parameters" in members and any(True for _ in place.value.parameters()):
                layout[f"{path}._modules"] = [
                    (name, type(child).__name__) for name, child in members["_modules"].items()
                ]
            elif "param_groups" in members and "defaults" in members:
                members = members["defaults"]
            else:
                continue
            layout[path] = type(place.value).__name__
            for name, member in members.items():
                if isinstance(member, int | str | FunctionType | BuiltinFunctionType):
                    layout[f"{path}.{name}"] = getattr(member, "__name__", member)
        return layout

    def schedulers(self) -> dict[str, Any]:
        """Returns torch's schedulers among them, by their paths."""
        return {path: place.value for path, place in self._places.items() if is_scheduler(place.value)}

    def has_idle_parameters(self) -> bool:
        """Returns whether one of torch's modules among them has a parameter that none of their optimizers holds."""
        owners = [members_of(place.value) for place in self._places.values()]
        groups = [group for owner in owners if "defaults" in owner for group in owner.get("param_groups", ())]
        held = {id(parameter) for group in groups for parameter in group["params"]}
        parameters = (parameter for owner in owners for parameter in owner.get("_parameters", {}).values())
        return any(parameter is not None and id(parameter) not in held for parameter in parameters)

    def again(self) -> Variables:
        """Returns a new look at the same variables."""
        return Variables(self._scopes, self._skips, is_thorough=self._is_thorough)

    def restore(self, saved: Snapshot) -> Variables:
        """Puts back the plain values that differ, as far as they have a place. Returns a look at the result."""
        values = Snapshot(saved.values)
        differing = values.differences(self.snapshot)
        if not differing:
            return self
        for path in differing:
            if not self._fill(path, saved.values[path]):
                self._assign(path, saved.values[path])
        # Two variables may share a list now that had one each when they were saved.
        again = self.again()
        differing = values.differences(again.snapshot)
        for path in differing:
            again._assign(path, saved.values[path])
        return self.again() if differing else again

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
        if place or isinstance(holder, Mapping | _Attributes):
            with suppress(TypeError, AttributeError, RuntimeError):  # it cannot be changed, and then differs
                holder[key] = decode(encoded)

    def _walk(self, root: _Place) -> None:
        # Each variable is searched in full, since one that shares an object with it may not exist at a resume.
        waiting = deque([root])
        seen: dict[int, Any] = {}
        while waiting and len(seen) < MAX_VALUES:
            place = waiting.popleft()
            with suppress(Exception):  # any object can be found here, and a strange one must not fail the trial
                identity = id(place.value)  # once, since each call goes through the audit hooks
                if identity not in seen and not self._note_leaf(place):
                    seen[identity] = place.value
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
        if self._is_thorough and (shape := _shape(value)):
            self.snapshot.digests[f"{path}.shape"] = _digest(shape)
        if self._is_thorough and access is _Access.IGNORE and type(value) in (int, float, bool):
            self.snapshot.digests[path] = _digest(value)
        if access is not _Access.IGNORE:
            self._places[path] = place
            with suppress(NotPlain):
                encoded = encode(value.state_dict() if _saves_itself(value) else value)
                if access is _Access.RESTORE:
                    self.snapshot.values[path] = encoded
                else:
                    self.snapshot.digests[path] = _digest(encoded)
                    if place.holder is not None:
                        self._data[path] = self.snapshot.digests[path]
                return True
        if getattr(type(value), "grad_fn", None) and value.grad_fn is not None:
            return True  # what a forward pass has left behind
        if (digest := _array_digest(value)) is not None:
            self.snapshot.digests[path] = digest
            self._data[path] = digest
            if hasattr(type(value), "requires_grad"):
                flag = value.requires_grad
                self._note_leaf(_Place(f"{path}.requires_grad", flag, access, _Attributes(value), "requires_grad"))
        return digest is not None

    def _open(self, place: _Place) -> list[_Place]:
        """Notes which object is there, and returns its members."""
        value = place.value
        if place.access is not _Access.IGNORE and _saves_itself(value):
            members = _items(_Place(place.path, dict(value.state_dict()), _Access.COMPARE))
        elif isinstance(value, dict | list | tuple | deque):
            members = _items(place)
        else:
            members = _attributes(place)
        if place.access is not _Access.IGNORE:
            self.snapshot.digests[place.path] = _digest(_identity(value))
        cls: type = type(value)
        found = list(members)
        if found and found[0].access is _Access.RESTORE:
            self._holders[f"{place.path}."] = found[0].holder
        elif place.access is _Access.RESTORE and _is_users(cls):  # so far it has only its class's defaults
            self._holders[f"{place.path}."] = _Attributes(value)
        return found
