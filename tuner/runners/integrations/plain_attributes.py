"""Saves what a framework's checkpoint leaves out of a model and its callbacks: counters, flags, modes and freezing."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from tuner.runners.resume.plain_values import MAX_VALUES
from tuner.training.introspection.members import ABSENT

MAX_ITEMS = 100_000
_TENSOR = "tuner.tensor"  # the key of a dict that stands for one
_SCALARS = (type(None), bool, int, float, str)


def _is_plain(value: Any) -> bool:
    """Returns whether JSON gives the value back as it is."""
    if type(value) is dict:
        return all(type(key) is str for key in value) and _is_plain(list(value.values()))
    if type(value) is list:
        return len(value) <= MAX_ITEMS and all(map(_is_plain, value))
    return type(value) in _SCALARS or (isinstance(value, float) and type(value).__module__ == "numpy")


def _is_small_tensor(value: Any) -> bool:
    """Returns whether the value is the like of a running average, which was not registered as a buffer."""
    if type(value) is not torch.Tensor or value.layout is not torch.strided:
        return False
    is_special = value.requires_grad or value.is_complex() or value.is_quantized or value.is_meta
    return not is_special and 0 < value.numel() <= MAX_VALUES


def _plain_values(owner: Any) -> dict[str, Any]:
    values = {}
    for name, value in vars(owner).items():
        if _is_small_tensor(value):
            values[name] = {_TENSOR: [value.tolist(), str(value.dtype).removeprefix("torch."), value.device.type]}
        elif _is_plain(value):
            values[name] = copy.deepcopy(value)
    return values


def _restored(value: Any) -> Any:
    if type(value) is not dict or _TENSOR not in value:
        return value
    elements, dtype, device = value[_TENSOR]
    return torch.tensor(elements, dtype=getattr(torch, dtype), device=device)


class PlainAttributes:
    """Notes the plain attributes of a model's modules and of other objects, to tell later which have changed.

    Args:
        model: The model, as training begins.
        others: Further objects, by a name that is the same in every attempt.
    """

    def __init__(self, model: nn.Module, others: Mapping[str, Any]) -> None:
        self._model = model
        self._owners = {f"model.{name}": module for name, module in model.named_modules()} | dict(others)
        self._first = {name: _plain_values(owner) for name, owner in self._owners.items()}
        self._first_names = {name: set(vars(owner)) for name, owner in self._owners.items()}

    def state_dict(self) -> dict[str, Any]:
        changed = {name: values for name in self._owners if (values := self._changed(name))}
        frozen = [name for name, parameter in self._model.named_parameters() if not parameter.requires_grad]
        return {"changed": changed, "frozen": frozen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, owner in self._owners.items():
            vars(owner).update({key: _restored(value) for key, value in state["changed"].get(name, {}).items()})
        frozen = set(state["frozen"])
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(name not in frozen)

    def _changed(self, name: str) -> dict[str, Any]:
        owner = self._owners[name]
        first = self._first[name]
        now = _plain_values(owner)
        changed = {key: value for key, value in now.items() if value != first.get(key, ABSENT)}
        # A flag beside an object that was made on demand would claim that a resumed trial has that object too.
        first_objects = self._first_names[name] - first.keys()
        new_objects = vars(owner).keys() - now.keys() - first_objects
        if any(not isinstance(vars(owner)[key], list) for key in new_objects):
            return {key: value for key, value in changed.items() if value is not True}
        return changed
