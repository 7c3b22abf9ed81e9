"""Remembers how the modules in a cached value were made, and undoes what a trial has done to them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from tuner.training.checksums import read_all
from tuner.training.introspection.kinds import CONTAINERS, Kind, kind_of
from tuner.training.introspection.members import Members, attributes_of, members_of, set_members
from tuner.training.state.device_copies import DeviceCopies
from tuner.training.state.gradient_hooks import hook_tables
from tuner.training.state.graph import MAX_ITEMS
from tuner.training.state.values import (
    MAX_SMALL_BYTES,
    Array,
    digest,
    load_state_into,
    overwrite,
    size_in_bytes,
    state_of,
)

MAX_COPIED_MODEL_BYTES = 2**25

_WITH_ATTRIBUTES = (Kind.MODULE, Kind.OBJECT, Kind.STATEFUL)


def _members(value: Any, kind: Kind) -> Members:
    """Returns what a value holds. For a module, that includes torch's own tables of layers and hooks."""
    if kind in _WITH_ATTRIBUTES:
        return attributes_of(value)
    if kind in CONTAINERS and len(value) <= MAX_ITEMS:
        return members_of(value, kind)
    return {}


def _reachable(roots: list[Any]) -> Iterator[tuple[Any, Kind]]:
    waiting = list(roots)
    seen = set()
    while waiting:
        value = waiting.pop()
        kind = kind_of(value)
        if kind is not Kind.SCALAR and id(value) not in seen:
            seen.add(id(value))
            yield value, kind
            waiting += _members(value, kind).values()


class _ObjectBackup:
    """The class and the members of an object or a container."""

    def __init__(self, value: Any, kind: Kind) -> None:
        self._value = value
        self._class = type(value)
        self._kind = Kind.OBJECT if kind in _WITH_ATTRIBUTES else kind
        self._members = members_of(value, self._kind)

    def restore(self) -> None:
        value = self._value
        if type(value) is not self._class:
            value.__class__ = self._class  # a parametrization changes it
        now = members_of(value, self._kind)
        if list(now) != list(self._members) or any(now[key] is not member for key, member in self._members.items()):
            set_members(value, self._kind, self._members)


class _ArrayBackup:
    """A tensor or a NumPy array, with or without a copy of its values."""

    def __init__(self, array: Array, *, is_copied: bool) -> None:
        self._array = array
        self.data = array
        self._copy: Array | None = None
        if isinstance(array, torch.Tensor):
            self.data = array.data  # `Module.to` replaces this
            self._requires_grad = array.requires_grad
            self._attributes = dict(vars(array))
            self._hooks = {table: set(hooks) for table, hooks in hook_tables(array).items()}
            if is_copied and not array.is_meta:
                self._copy = array.detach().to("cpu", copy=True)
        elif is_copied:
            self._copy = array.copy()

    def restore_values(self) -> bool:
        """Returns False if there is no copy of them."""
        if self._copy is None:
            return False
        overwrite(self.data, self._copy)
        return True

    def restore_all_but_values(self) -> None:
        tensor = self._array
        if isinstance(tensor, torch.Tensor) and tensor.is_leaf and not tensor.is_inference():
            tensor.grad = None
            tensor.requires_grad = False
            tensor.data = torch.as_tensor(self.data)
            tensor.requires_grad = self._requires_grad
            vars(tensor).clear()
            vars(tensor).update(self._attributes)
            for table, hooks in hook_tables(tensor).items():
                for handle in hooks.keys() - self._hooks[table]:
                    del hooks[handle]


class ModuleBackup:
    """The modules in a value as they are now: their layers, hooks, modes, attributes and weights.

    Args:
        value: A module, or containers and plain objects that hold some. Whatever else they hold is left alone.
        copies_weights: Whether a large model's weights are copied too. Otherwise a change to them is only noticed.

    Attributes:
        ids: Those of the modules.
        classes: Those of the modules.
        on_device: The copies of their parameters on the trial's device.
    """

    def __init__(self, value: Any, *, copies_weights: bool) -> None:
        modules = [member for member, kind in _reachable([value]) if kind is Kind.MODULE]
        self.ids = set(map(id, modules))
        self.classes = set(map(type, modules))
        self._objects: list[_ObjectBackup] = []
        self._generators: list[tuple[Any, Any]] = []
        self._has_lazy_layers = False
        arrays = []
        for member, kind in _reachable(modules):
            if kind is Kind.TENSOR and is_lazy(member):
                self._has_lazy_layers = True
            elif kind is Kind.TENSOR:
                arrays.append(member)
            elif kind is Kind.GENERATOR:
                self._generators.append((member, state_of(member)))
            elif kind in _WITH_ATTRIBUTES or (
                isinstance(member, dict | list | set | deque) and len(member) <= MAX_ITEMS
            ):
                self._objects.append(_ObjectBackup(member, kind))
        # Small tensors are always copied: batch norm's statistics change in any forward pass.
        copies_all = copies_weights or sum(map(size_in_bytes, arrays)) <= MAX_COPIED_MODEL_BYTES
        self._arrays = [
            _ArrayBackup(array, is_copied=copies_all or size_in_bytes(array) <= MAX_SMALL_BYTES) for array in arrays
        ]
        self._digests = self._digests_now()
        self.on_device = DeviceCopies([array for array in arrays if isinstance(array, torch.Tensor)])

    def restore(self) -> bool:
        """Makes the modules what they were, in place. Returns False if that cannot be done."""
        if self._has_lazy_layers:
            return False
        try:
            self._restore_all_but_values()
            compared = zip(self._arrays, self._digests, self._digests_now(), strict=True)
            return all(array.restore_values() for array, before, now in compared if now != before)
        except RuntimeError:  # a tensor has become one of another kind, such as a quantized one
            return False

    def take_back(self) -> None:
        """Takes the modules from the last trial, so that `on_device` alone holds what it has moved to its device."""
        with suppress(RuntimeError):  # which `restore` will meet too
            self._restore_all_but_values()

    def _digests_now(self) -> list[tuple[Any, ...]]:
        return read_all(digest, [array.data for array in self._arrays])

    def _restore_all_but_values(self) -> None:
        self.on_device.detach()
        for backup in self._objects:
            backup.restore()
        for generator, state in self._generators:
            load_state_into(generator, state)
        for array in self._arrays:
            array.restore_all_but_values()
