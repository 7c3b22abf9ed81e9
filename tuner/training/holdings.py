"""What a task holds, found by name."""

from __future__ import annotations

import random
import warnings
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tuner.errors import TaskError
from tuner.training.task import Task

LONG = 1000  # a longer list is searched only if one of its ends is held, since it is most likely data
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


def _is_held(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return isinstance(value, nn.Parameter) or (value.requires_grad and value.is_leaf)
    return isinstance(value, _GENERATORS) or (hasattr(type(value), "state_dict") and hasattr(value, "load_state_dict"))


def _search(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if _is_held(value):
        yield name, value
    elif isinstance(value, dict | list | tuple) and depth < 8:
        items: Any = value.values() if isinstance(value, dict) else value
        if len(value) <= LONG or _is_held(next(iter(items))) or _is_held(next(reversed(items))):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from _search(f"{name}.{key}", item, depth + 1)


def _state_of(held: Any) -> Any:
    if isinstance(held, torch.Tensor):
        return held.detach()
    if isinstance(held, np.random.Generator):
        return held.bit_generator.state
    if isinstance(held, random.Random):
        return held.getstate()
    return held.get_state() if isinstance(held, np.random.RandomState | torch.Generator) else held.state_dict()


def _restore(held: Any, state: Any) -> None:
    if isinstance(held, torch.Tensor):
        held.detach().copy_(state)
    elif isinstance(held, np.random.Generator):
        held.bit_generator.state = state
    elif isinstance(held, random.Random):
        held.setstate(state)
    elif isinstance(held, np.random.RandomState | torch.Generator):
        held.set_state(state)
    else:
        held.load_state_dict(state)


class Holdings:
    def __init__(self, task: Task, registered: list[Any]) -> None:
        """`registered`: what `trial` made or was handed, which counts even if the task does not keep it."""
        attributes = {name: value for name, value in vars(task).items() if name not in ("state", "trial")}
        found = [pair for name, value in attributes.items() for pair in _search(name, value)]
        found += [(f"trial.{index}", each) for index, each in enumerate(registered) if _is_held(each)]
        self._transient = (task.transient,) if isinstance(task.transient, str) else tuple(task.transient)
        self._named = dict(found)
        self.names: dict[int, str] = {}
        self.unique: list[Any] = []
        for name, value in found:
            if id(value) not in self.names:
                self.names[id(value)] = name
                self.unique.append(value)
        self.modules = [each for each in self.unique if isinstance(each, nn.Module)]
        self.optimizers = [each for each in self.unique if isinstance(each, Optimizer)]
        self.schedulers = [each for each in self.unique if isinstance(each, LRScheduler)]

    @cached_property
    def statistics(self) -> list[torch.Tensor]:
        """The buffers that a forward pass changes."""
        layers = {layer for module in self.modules for layer in module.modules()}
        return [
            buffer for layer in layers if getattr(layer, "track_running_stats", False) for buffer in layer.buffers()
        ]

    def parameters(self) -> dict[str, torch.Tensor]:
        named: dict[torch.Tensor, str] = {}
        for held in self.unique:
            name = self.names[id(held)]
            if isinstance(held, torch.Tensor):
                named.setdefault(held, name)
            for inner, parameter in held.named_parameters() if isinstance(held, nn.Module) else ():
                named.setdefault(parameter, f"{name}.{inner}")
        return {name: parameter for parameter, name in named.items()}

    def states(self, *, weights_only: bool = False) -> dict[str, Any]:
        for_training = (Optimizer, LRScheduler, *_GENERATORS)
        return {
            name: _state_of(held)
            for held in self.unique
            if not self._is_transient(name := self.names[id(held)])
            and not (weights_only and (isinstance(held, for_training) or getattr(held, "only_trains", False)))
        }

    def generator_states(self) -> dict[str, Any]:
        return {self.names[id(held)]: _state_of(held) for held in self.unique if isinstance(held, _GENERATORS)}

    def _is_transient(self, name: str) -> bool:
        return any(name == each or name.startswith(f"{each}.") for each in self._transient)

    def restore(self, states: dict[str, Any], *, is_whole: bool = True) -> None:
        for name, state in states.items():
            if name in self._named:
                try:
                    _restore(self._named[name], state)
                except (RuntimeError, ValueError, KeyError) as error:
                    message = f"The saved state of self.{name} does not fit what setup built: {error}"
                    raise TaskError(f"{message}\nsetup has to build the same thing from the same config.") from error
            elif is_whole and hasattr(state, "_metadata") and state:  # a module's
                warnings.warn(f"self.{name} was saved, but setup did not make it, so it is not restored.", stacklevel=1)
