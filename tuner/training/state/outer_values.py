"""Saves the plain values that training changes where the walk of a task's attributes does not go.

Those are in the task's classes and their modules, in closures, and in data sets, their transforms and samplers.
"""

from __future__ import annotations

import copy
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, SubsetRandomSampler, WeightedRandomSampler

from tuner.training.data.datasets import parts_of, with_wrapped
from tuner.training.data.loader import Loader
from tuner.training.introspection.kinds import SCALAR_TYPES, Kind, kind_of
from tuner.training.introspection.members import ABSENT, attributes_of, members_of, set_attribute, set_members
from tuner.training.state.graph import MAX_ITEMS, StateGraph

_SIMPLE_CONTAINERS = (list, tuple, set, dict, deque)
_SELECTIONS = (list, range, np.ndarray, torch.Tensor)
_MAY_BE_SIMPLE = SCALAR_TYPES | {*_SIMPLE_CONTAINERS, *_SELECTIONS}  # which rules out most of a module at a glance
_SELECTORS = (Subset, SubsetRandomSampler, WeightedRandomSampler)  # whose indices or weights a curriculum changes


def _is_simple(owner: Any, value: Any) -> bool:
    """Returns whether the value is a number or a text, or a short container of those that is not a data set's."""
    if isinstance(owner, _SELECTORS) and type(value) in _SELECTIONS:
        return True
    holds_examples = not isinstance(owner, type | ModuleType | FunctionType)
    if type(value) in _SIMPLE_CONTAINERS and len(value) <= MAX_ITEMS and not holds_examples:
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return set(map(type, items)) <= SCALAR_TYPES
    return type(value) in SCALAR_TYPES


def _plain_copy(value: Any) -> Any:
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.tolist()
    if type(value) is range:
        return list(value)
    return copy.copy(value)


def _owners(task: Any, baseline: StateGraph) -> Iterator[tuple[str, Any]]:
    """Yields whatever may hold such values, with a name that is the same in every process."""
    for cls in type(task).__mro__:
        if cls.__module__.partition(".")[0] not in ("tuner", "builtins", "torch", "abc", "typing"):
            yield f"class {cls.__name__}", cls
            if module := sys.modules.get(cls.__module__):
                yield f"module of {cls.__name__}", module
    for node in baseline:
        if node.scope.is_transient:
            continue
        if isinstance(node.value, FunctionType):
            yield node.name, node.value
        elif isinstance(node.value, Loader | Dataset):
            data = node.value.dataset if isinstance(node.value, Loader) else node.value
            for path, part in parts_of(data):
                if kind_of(part) is Kind.OBJECT or (isinstance(part, Dataset) and kind_of(part) is Kind.OPAQUE):
                    yield f"{node.name}.{path}", part
            for index, sampler in enumerate(with_wrapped(node.value.sampler) if isinstance(node.value, Loader) else ()):
                if isinstance(sampler, _SELECTORS):
                    yield f"{node.name}.sampler.{index}", sampler


def _variables(owner: Any) -> dict[str, Any]:
    if not isinstance(owner, FunctionType):
        attributes = vars(owner) if isinstance(owner, type) else attributes_of(owner)
        return {name: value for name, value in attributes.items() if not name.startswith("__")}
    variables = {}
    for name, cell in zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has not been assigned
            variables[name] = cell.cell_contents
    return variables


def _simple_values(owner: Any, variables: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _plain_copy(value)
        for name, value in variables.items()
        if type(value) in _MAY_BE_SIMPLE and _is_simple(owner, value)
    }


def _other_ids(variables: dict[str, Any], simple: dict[str, Any]) -> dict[str, int]:
    return {name: id(value) for name, value in variables.items() if name not in simple}


def _assign(owner: Any, name: str, value: Any) -> None:
    now = _variables(owner).get(name)
    if type(now) is type(value) and isinstance(now, list | set | dict | deque):
        set_members(now, kind_of(now), members_of(value, kind_of(value)))
        return
    if isinstance(now, torch.Tensor) and type(value) is list:
        value = now.new_tensor(value)
    elif isinstance(now, np.ndarray) and type(value) is list:
        value = np.array(value, now.dtype)
    elif value is not ABSENT:
        value = copy.copy(value)
    if isinstance(owner, FunctionType):
        cells = dict(zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True))
        if name in cells and value is not ABSENT:
            cells[name].cell_contents = value
    elif not isinstance(owner, type):
        set_attribute(owner, name, value)
    elif value is ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


class OuterValues:
    """Compares those values with what they were after setup."""

    def __init__(self, task: Any, baseline: StateGraph) -> None:
        self._owners = dict({id(owner): (name, owner) for name, owner in _owners(task, baseline)}.values())
        self._after_setup = {name: self._read(owner) for name, owner in self._owners.items()}

    def save(self) -> dict[str, dict[str, Any]]:
        """Returns the values that have changed, by their owner and their name."""
        saved = {}
        for owner_name, owner in self._owners.items():
            first_values, first_others = self._after_setup[owner_name]
            variables = _variables(owner)
            values = _simple_values(owner, variables)
            changed = {name: value for name, value in values.items() if value != first_values.get(name, ABSENT)}
            # A flag beside something that was loaded on demand would claim that a fresh process has that too.
            if changed and _other_ids(variables, values) == first_others:
                saved[owner_name] = changed
        return saved

    def restore(self, saved: dict[str, dict[str, Any]] | None) -> None:
        """Makes the saved changes, and undoes others. With None, nothing is known of them."""
        if saved is None:
            return
        changed = self.save()
        for owner_name, owner in self._owners.items():
            first_values, _ = self._after_setup[owner_name]
            undone = {name: first_values.get(name, ABSENT) for name in changed.get(owner_name, ())}
            for name, value in (undone | saved.get(owner_name, {})).items():
                _assign(owner, name, value)

    def _read(self, owner: Any) -> tuple[dict[str, Any], dict[str, int]]:
        """Returns copies of the owner's simple values, and the ids of its others."""
        variables = _variables(owner)
        values = _simple_values(owner, variables)
        return values, _other_ids(variables, values)
