"""`trial.cached`: values that a worker makes once, and all of its trials share."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from tuner.training.data.resident import ResidentTensors
from tuner.training.randomness import seeded
from tuner.training.state.contents import Contents
from tuner.training.state.module_backup import ModuleBackup
from tuner.training.state.registry import StateRegistry

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class _Entry:
    value: Any
    modules: ModuleBackup
    data: Contents  # of all but the modules
    copies_weights: bool


def _values_in(entries: dict[Hashable, Any]) -> dict[Hashable, _Entry]:
    return {key: entry for key, entry in entries.items() if key is not ResidentTensors}


def resident_tensors_in(entries: dict[Hashable, Any]) -> ResidentTensors:
    """Returns the worker's copies of small data sets on its device, which last as long as its cached values."""
    resident: ResidentTensors = entries.setdefault(ResidentTensors, ResidentTensors())
    return resident


def drop_values_from(entries: dict[Hashable, Any], module_names: set[str]) -> None:
    """Removes the entries with objects of these Python modules' classes, which a new import is about to replace."""
    for key, entry in _values_in(entries).items():
        if module_names & {*entry.data.modules, *(cls.__module__ for cls in entry.modules.classes)}:
            del entries[key]


class TrialCache:
    """One trial's view of its worker's cache. The trial gets each value as it was made, whatever others did to it.

    Args:
        entries: The worker's entries by key, which outlive the trial.
        registry: The task's state, from which cached data is left out.
        while_caching: Returns the context in which a value is made.
    """

    def __init__(
        self,
        entries: dict[Hashable, Any],
        registry: StateRegistry,
        while_caching: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._while_caching = while_caching
        self._entries = entries
        self._registry = registry
        self._taken: set[Hashable] = set()
        for entry in _values_in(entries).values():
            entry.modules.take_back()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Returns the value of this key, which is made if the worker does not have it."""
        if key not in self._entries:
            self._make(key, make, copies_weights=False)
        elif key not in self._taken:
            self._undo_changes(key, make)
        self._taken.add(key)
        value: T = self._entries[key].value
        self._registry.mark_cached(value)
        return value

    def move(self, module: nn.Module, device: torch.device) -> None:
        """Moves a module to the device. Cached weights that an earlier trial has left there are not copied again."""
        if device.type != "cpu":
            for key in self._taken:
                copies = self._entries[key].modules.on_device
                if copies.lacks_some_of(module):
                    self._evict_others()
                copies.move(module, device)
        module.to(device)

    def free_device(self) -> None:
        """Takes the cached weights that this trial has not prepared off the device. Call it after `setup`."""
        for entry in _values_in(self._entries).values():
            entry.modules.on_device.drop_unused()

    def _evict_others(self) -> None:
        for key, entry in _values_in(self._entries).items():
            if key not in self._taken:
                entry.modules.on_device.clear()

    def _undo_changes(self, key: Hashable, make: Callable[[], Any]) -> None:
        """Puts a value's modules back as they were, and makes the value again if that is not enough."""
        entry = self._entries[key]
        copies_weights = entry.copies_weights
        if not entry.modules.restore():
            logger.warning(
                "An earlier trial changed the weights in trial.cached(%r), so they are loaded again. "
                "This worker now keeps a copy of them. To save that memory, freeze the model or do not cache it.",
                key,
            )
            copies_weights = True
        elif Contents(entry.value, entry.modules.ids).digest != entry.data.digest:
            logger.warning(
                "An earlier trial changed the data in trial.cached(%r), so it is made again. "
                "To save that time, change a copy of it.",
                key,
            )
        else:
            return
        del entry, self._entries[key]  # so that the old value and the new need not fit into memory together
        self._make(key, make, copies_weights=copies_weights)

    def _make(self, key: Hashable, make: Callable[[], Any], *, copies_weights: bool) -> None:
        self._evict_others()  # the new value may be made on the device
        with self._while_caching(), seeded(0):  # whichever trial comes first draws no more numbers than the rest
            value = make()
        modules = ModuleBackup(value, copies_weights=copies_weights)
        self._entries[key] = _Entry(value, modules, Contents(value, modules.ids), copies_weights)
