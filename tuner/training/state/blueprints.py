"""Describes objects that setup does not make as plain data, and builds them again.

A value is written as itself if it is a scalar, and otherwise as a reference: `("setup", name)` for an object that
setup makes, or `("blueprint", index)` for an entry in a list of blueprints. So aliases and cycles survive.
"""

from __future__ import annotations

import copy
import copyreg
import random
from collections import defaultdict, deque
from collections.abc import Collection
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tuner.training.introspection.kinds import DATA_TYPES, SCALAR_TYPES, Kind, kind_of
from tuner.training.introspection.members import attributes_of
from tuner.training.state.graph import MIN_ADDRESS, StateGraph
from tuner.training.state.pickles import is_pickled, pickled
from tuner.training.state.symbols import Symbols, is_parametrized_class
from tuner.training.state.values import compact, state_of

Blueprint = dict[str, Any]


class Unsavable(Exception):
    """A value that no blueprint can describe."""

    def __init__(self, value: Any) -> None:
        super().__init__(type(value).__name__)
        self.value = value


class BlueprintWriter:
    """Collects the blueprints of one saved state.

    Args:
        baseline: What setup made.
        current: What the task holds now.
        anchors: The loop's own objects by name, which are referred to and never described.
        shared: The ids of data sets and cached values, which are never described.
    """

    def __init__(
        self,
        baseline: StateGraph,
        current: StateGraph,
        anchors: dict[str, Any],
        shared: Collection[int],
        symbols: Symbols,
        device: torch.device,
    ) -> None:
        self.blueprints: list[Blueprint] = []
        self._baseline = baseline
        self._current = current
        self._anchors = {id(value): name for name, value in anchors.items()}
        self._shared = shared
        self._symbols = symbols
        self._device = device
        self._written: dict[int, tuple[int, Any]] = {}  # the value is kept, so that its id is not used again

    def write(self, value: Any) -> Any:
        """Returns what stands for the value. If it raises `Unsavable`, it has left nothing behind."""
        count = len(self.blueprints)
        try:
            return self._reference(value)
        except (Unsavable, RecursionError) as error:
            del self.blueprints[count:]
            while len(self._written) > count:
                self._written.popitem()
            if isinstance(error, RecursionError):
                raise Unsavable(value) from None
            raise

    def _reference(self, value: Any) -> Any:
        if type(value) in SCALAR_TYPES or isinstance(value, np.generic):
            return value
        identity = id(value)
        if identity in self._anchors:
            return ("anchor", self._anchors[identity])
        made_in_setup = self._baseline.by_id.get(identity)
        if made_in_setup is not None and not self._is_saved_whole(value):
            return ("setup", made_in_setup.name)
        if identity not in self._written:
            blueprint: Blueprint = {}
            self._written[identity] = (len(self.blueprints), value)
            self.blueprints.append(blueprint)
            if made_in_setup is not None:
                blueprint["setup"] = made_in_setup.name
            elif identity in self._current.by_id:
                blueprint["name"] = self._current.by_id[identity].name
            blueprint.update(self._describe(value))
        return ("blueprint", self._written[identity][0])

    def _is_saved_whole(self, value: Any) -> bool:
        """What setup put into `self.state` is saved as well, since another setup might make it differently."""
        node = self._baseline.by_id[id(value)]
        if not node.scope.in_state or node.scope.is_transient or isinstance(value, nn.Parameter):
            return False
        return node.kind in (Kind.TENSOR, Kind.DICT, Kind.SEQUENCE, Kind.SET, Kind.OBJECT)

    def _references(self, values: Any) -> list[Any]:
        return [value if type(value) in SCALAR_TYPES else self._reference(value) for value in values]

    def write_key(self, key: Any) -> Any:
        if isinstance(key, np.generic):
            return key.item()
        if type(key) is int and key > MIN_ADDRESS and key in self._current.by_id:
            return ("id", self.write(self._current.by_id[key].value))
        return self.write(key)

    def _symbol(self, value: Any) -> list[str]:
        name = self._symbols.name_of(value)
        if name is None:
            raise Unsavable(value)
        return name

    def _describe(self, value: Any) -> Blueprint:
        kind = kind_of(value)
        if id(value) in self._shared and id(value) not in self._baseline.by_id and not self._is_in_state(value):
            raise Unsavable(value)
        if kind is Kind.TENSOR:
            return self._describe_array(value)
        if kind is Kind.GENERATOR:
            return self._describe_generator(value)
        if kind in (Kind.DICT, Kind.SEQUENCE, Kind.SET):
            return self._describe_container(value, kind)
        if isinstance(value, Enum):
            return {"form": "enum", "class": self._symbol(type(value)), "member": value.name}
        if isinstance(value, PurePath):
            return {"form": "path", "text": str(value)}
        if isinstance(value, ModuleType):
            return {"form": "python module", "module": value.__name__}
        if isinstance(value, type | FunctionType | BuiltinFunctionType | MethodType | partial):
            return self._describe_callable(value)
        return self._describe_object(value, kind)

    def _is_in_state(self, value: Any) -> bool:
        node = self._current.by_id.get(id(value))
        return node is not None and node.scope.in_state

    def _describe_array(self, array: Any) -> Blueprint:
        if isinstance(array, np.ndarray):
            return {"form": "array", "values": array}
        if is_lazy(array):
            raise Unsavable(array)
        return {
            "form": "tensor",
            "values": compact(array),
            "is_parameter": isinstance(array, nn.Parameter),
            "requires_grad": array.requires_grad and array.is_leaf,
            "is_on_trial_device": array.device.type == self._device.type,
        }

    def _describe_generator(self, generator: Any) -> Blueprint:
        if isinstance(generator, random.SystemRandom):
            raise Unsavable(generator)
        blueprint = {"form": "generator", "class": self._symbol(type(generator)), "state": state_of(generator)}
        if isinstance(generator, torch.Generator):
            blueprint["device"] = generator.device.type
        return blueprint

    def _describe_container(self, container: Any, kind: Kind) -> Blueprint:
        blueprint: Blueprint = {"form": "container", "class": self._symbol(type(container))}
        if kind is Kind.DICT:
            blueprint["keys"] = [key if type(key) is str else self.write_key(key) for key in container]
            blueprint["values"] = self._references(container.values())
        else:
            blueprint["values"] = self._references(container)
        if isinstance(container, defaultdict):
            blueprint["factory"] = self._reference(container.default_factory)
        if isinstance(container, deque):
            blueprint["maxlen"] = container.maxlen
        if getattr(container, "__dict__", None) is container:
            blueprint["is_own_attributes"] = True
        elif attributes := attributes_of(container):
            blueprint["attributes"] = self._reference(attributes)
        return blueprint

    def _describe_callable(self, function: Any) -> Blueprint:
        if isinstance(function, partial):
            return {"form": "partial", "parts": self._references([function.func, function.args, function.keywords])}
        if isinstance(function, MethodType):
            return {"form": "method", "parts": self._references([function.__func__, function.__self__])}
        if name := self._symbols.name_of(function):
            return {"form": "symbol", "symbol": name}
        code = self._symbols.name_of_code(function) if isinstance(function, FunctionType) else None
        if code is None:
            raise Unsavable(function)
        try:
            captured = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError:  # a variable that was never assigned
            raise Unsavable(function) from None
        return {
            "form": "closure",
            "code": code,
            "captured": self._references(captured),
            "defaults": self._references([function.__defaults__, function.__kwdefaults__]),
        }

    def _describe_object(self, value: Any, kind: Kind) -> Blueprint:
        if isinstance(value, DATA_TYPES) or type(value) is object:
            raise Unsavable(value)
        if kind is Kind.OPAQUE and is_pickled(value):
            if data := pickled(value):
                return {"form": "pickle", "bytes": data}
            raise Unsavable(value)
        if kind is Kind.OPTIMIZER or is_parametrized_class(type(value)):
            # Their `__getstate__` drops attributes or refuses. `step` is a wrapper that schedulers put there.
            attributes = {name: item for name, item in attributes_of(value).items() if name != "step"}
            return {"form": "object", "class": self._symbol(type(value)), "attributes": self._reference(attributes)}
        try:
            make, arguments, *rest = value.__reduce_ex__(2)
        except Exception:  # each library refuses in its own way
            raise Unsavable(value) from None
        is_made_empty = make is copyreg.__newobj__ and len(arguments) == 1  # type: ignore[attr-defined]
        if not is_made_empty and not (kind is Kind.OBJECT and make is type(value) and not arguments):
            raise Unsavable(value)
        blueprint: Blueprint = {"form": "object", "class": self._symbol(type(value))}
        if hasattr(type(value), "__setstate__") and rest and rest[0] is not None:
            blueprint["state"] = self._reference(copy.copy(rest[0]))
        else:
            blueprint["attributes"] = self._reference(attributes_of(value))
        return blueprint
