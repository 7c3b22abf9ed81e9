"""What a step does and depends on outside the device. A replay repeats none of that, so there has to be none."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tuner.training.checkpoint.storages import is_dense
from tuner.training.cuda_graph.rates import groups_of
from tuner.training.introspection.kinds import SCALAR_TYPES, Kind
from tuner.training.introspection.members import is_untouched, members_of, set_members
from tuner.training.randomness import random_state
from tuner.training.state.graph import MAX_ITEMS
from tuner.training.state.modes import set_modes
from tuner.training.state.registry import StateRegistry
from tuner.training.state.serializer import StateSerializer
from tuner.training.state.values import map_tensors
from tuner.training.trial import Trial

HostState = dict[str, Any]  # by a name for people to read
CONSTANT_IN_TRIAL = {"number", "seed", "device", "rank", "world_size", "fold", "folds", "is_final", "is_loading"}
REPLAYED_IN_TRIAL = {"next_batches", "update"}


def task_values(registry: StateRegistry, serializer: StateSerializer, device: torch.device) -> HostState:
    """Returns what a capture builds in: the task's plain values, and where its tensors lie."""
    registry.walk()
    values: HostState = {}
    for node in registry.graph:
        owner = f"self.{node.name}" if node.name else "self"
        if node.kind is Kind.TENSOR:
            values[owner] = _built_in(node.value, device)
        elif node.kind is Kind.OPTIMIZER:
            held = [tensor for state in node.value.state.values() for tensor in state.values()]
            values[f"the state of {owner}"] = [_built_in(tensor, device) for tensor in held]
        else:
            for key, member in (node.members or {}).items():
                if type(member) in SCALAR_TYPES:
                    values[f"{owner}.{key}"] = repr(member)  # which, unlike NaN, equals itself
    values["the mode of a module"] = [module.training for module in registry.submodules]
    for owner, changed in serializer.outer_values.save().items():
        values.update({f"{name} in the {owner}": repr(value) for name, value in changed.items()})
    return values


def moving_values(registry: StateRegistry, device: torch.device) -> HostState:
    """Returns what may change between two replays, but not within a step.

    That is the schedules, the loaders' passes, and every random generator but the device's default one, which replays
    do advance.
    """
    own = "torch" if device.type == "cpu" else device.type
    states = {f"the random state of {name}": state for name, state in random_state().items() if name != own}
    states.update({f"self.{name}": state for name, state in registry.generator_states().items()})
    values: HostState = {name: pickle.dumps(map_tensors(state, torch.Tensor.numpy)) for name, state in states.items()}
    for scheduler in registry.schedulers:
        values[f"self.{registry.names[id(scheduler)]}"] = getattr(scheduler, "last_epoch", None)
    rates = [group["lr"] for group in groups_of(registry.optimizers)]
    values["a learning rate"] = [
        (id(rate), rate._version) if isinstance(rate, torch.Tensor) else rate for rate in rates
    ]
    values["a loader's pass"] = {id(loader): loader.state_dict() for loader in registry.loaders}
    return values


@contextmanager
def taken_back_on_error(registry: StateRegistry) -> Iterator[None]:
    """Undoes what a step has done to the task's objects if it breaks off, such as freezing a model for a moment."""
    registry.walk()
    nodes = list(registry.graph)
    flags = [(node.value, node.value.requires_grad) for node in nodes if isinstance(node.value, torch.Tensor)]
    modes = [(module, module.training) for module in registry.submodules]
    try:
        yield
    except Exception:
        for node in nodes:
            if node.members is None or node.kind is Kind.OPAQUE:
                continue
            if not is_untouched(node.members, members_of(node.value, node.kind)):
                set_members(node.value, node.kind, node.members)
        for tensor, requires_grad in flags:
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
        set_modes(modes)
        raise


def first_change(before: HostState, after: HostState) -> str | None:
    """Returns the name of a value that differs, or None if none does."""
    return next((name for name in before | after if before.get(name) != after.get(name)), None)


@contextmanager
def watching(trial: Trial) -> Iterator[list[str]]:
    """Yields a list that gains what the block uses of the trial's counters and tools."""
    used: list[str] = []

    class Watched(Trial):
        def __getattribute__(self, name: str) -> Any:
            if not name.startswith("_") and name not in CONSTANT_IN_TRIAL | REPLAYED_IN_TRIAL:
                used.append(name)
            return super().__getattribute__(name)

    trial.__class__ = Watched
    try:
        yield used
    finally:
        trial.__class__ = Trial


def _built_in(array: Any, device: torch.device) -> Any:
    """Kernels hold the address of a tensor on the device, and may hold the values of a small array on the host."""
    if isinstance(array, torch.Tensor) and is_dense(array):
        if array.device == device or array.numel() > MAX_ITEMS:
            return array.data_ptr(), array.shape, array.requires_grad
        return repr(array.tolist())
    if isinstance(array, np.ndarray) and array.size <= MAX_ITEMS:
        return array.tobytes()
    return id(array)
