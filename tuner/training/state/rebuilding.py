"""Builds objects from their blueprints."""

from __future__ import annotations

from collections import defaultdict, deque
from functools import partial
from pathlib import Path
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import nn

from tuner.training.introspection.kinds import kind_of
from tuner.training.introspection.members import set_attribute, set_members
from tuner.training.state.blueprints import Blueprint
from tuner.training.state.graph import StateGraph
from tuner.training.state.pickles import unpickled
from tuner.training.state.symbols import Symbols
from tuner.training.state.values import load_state_into, overwrite


class BlueprintReader:
    """Turns what a `BlueprintWriter` wrote back into objects. It raises `LookupError` where it cannot.

    An object that the task already holds under the same name is filled in place, so that whatever refers to it
    stays right.
    """

    def __init__(
        self,
        blueprints: list[Blueprint],
        baseline: StateGraph,
        current: StateGraph,
        anchors: dict[str, Any],
        symbols: Symbols,
        device: torch.device,
    ) -> None:
        self._blueprints = blueprints
        self._baseline = baseline
        self._current = current
        self._anchors = anchors
        self._symbols = symbols
        self._device = device
        self._built: dict[int, Any] = {}
        self._reused: set[int] = set()

    def read(self, written: Any) -> Any:
        """Returns the value that `BlueprintWriter.write` gave this for."""
        if type(written) is not tuple:
            return written
        source, key = written
        if source == "anchor":
            return self._anchors[key]
        if source == "id":
            return id(self.read(key))
        if source == "setup":
            if key not in self._baseline.by_name:
                raise LookupError(f"setup did not make self.{key}")
            return self._baseline.by_name[key].value
        if key not in self._built:
            try:
                self._built[key] = self._build(key, self._blueprints[key])
            except LookupError:
                self._built.pop(key, None)
                raise
        return self._built[key]

    def _read_all(self, written: list[Any]) -> list[Any]:
        return [self.read(item) if type(item) is tuple else item for item in written]

    def _existing(self, blueprint: Blueprint, cls: type) -> Any:
        """Returns the object to fill in place, or None if a new one has to be made."""
        if "setup" in blueprint:
            node = self._baseline.by_name.get(blueprint["setup"])
        else:
            node = self._current.by_name.get(blueprint.get("name", ""))
            if node is not None and id(node.value) in self._baseline.by_id:
                return None
        if node is None or type(node.value) is not cls:
            return None
        if id(node.value) in self._reused or node.scope.is_delegated:
            return None
        self._reused.add(id(node.value))
        return node.value

    def _build(self, index: int, blueprint: Blueprint) -> Any:
        match blueprint["form"]:
            case "array":
                return self._array(blueprint)
            case "tensor":
                return self._tensor(blueprint)
            case "generator":
                return self._generator(blueprint)
            case "container":
                return self._container(index, blueprint)
            case "object":
                return self._object(index, blueprint)
            case "closure":
                return self._closure(index, blueprint)
            case "pickle":
                return unpickled(blueprint["bytes"])
            case "enum":
                return self._class(blueprint)[blueprint["member"]]
            case "path":
                return Path(blueprint["text"])
            case "python module":
                return self._symbols.module(blueprint["module"])
            case "symbol":
                return self._symbols.find(*blueprint["symbol"])
            case "method":
                return MethodType(*self._read_all(blueprint["parts"]))
            case "partial":
                function, arguments, options = self._read_all(blueprint["parts"])
                return partial(function, *arguments, **options)
        raise LookupError(f"a {blueprint['form']} is not known to this release")

    def _class(self, blueprint: Blueprint) -> Any:
        cls = self._symbols.find(*blueprint["class"])
        if not isinstance(cls, type):
            raise LookupError(f"{blueprint['class'][1]} is no longer a class")
        return cls

    def _array(self, blueprint: Blueprint) -> np.ndarray:
        values: np.ndarray = blueprint["values"]
        if "setup" not in blueprint:
            return values.copy()
        array: np.ndarray | None = self._existing(blueprint, np.ndarray)
        if array is None or array.shape != values.shape or array.dtype != values.dtype:
            return values.copy()
        overwrite(array, values)
        return array

    def _tensor(self, blueprint: Blueprint) -> torch.Tensor:
        values = blueprint["values"]
        tensor: torch.Tensor | None = None
        if blueprint["is_parameter"]:
            tensor = self._existing(blueprint, nn.Parameter)
        elif "setup" in blueprint or blueprint["requires_grad"]:  # any other tensor may be a view of another
            tensor = self._existing(blueprint, torch.Tensor)
        if tensor is not None:
            overwrite(tensor, values)
        else:
            tensor = values.to(self._device if blueprint["is_on_trial_device"] else "cpu", copy=True)
            if blueprint["is_parameter"]:
                tensor = nn.Parameter(tensor, requires_grad=False)
        assert tensor is not None
        if tensor.is_leaf:
            tensor.requires_grad_(blueprint["requires_grad"])
        return tensor

    def _generator(self, blueprint: Blueprint) -> Any:
        cls = self._class(blueprint)
        generator = self._existing(blueprint, cls)
        if generator is None:
            generator = self._new_generator(cls, blueprint)
        load_state_into(generator, blueprint["state"])
        return generator

    def _new_generator(self, cls: Any, blueprint: Blueprint) -> Any:
        if cls is np.random.Generator:
            bit_generator = getattr(np.random, blueprint["state"]["bit_generator"])
            return cls(bit_generator())
        if cls is np.random.RandomState:
            return cls()
        if cls is torch.Generator:
            return cls("cpu" if blueprint["device"] == "cpu" else self._device)
        return cls.__new__(cls)

    def _container(self, index: int, blueprint: Blueprint) -> Any:
        cls = self._class(blueprint)
        if issubclass(cls, tuple):
            return tuple.__new__(cls, self._read_all(blueprint["values"]))
        if issubclass(cls, frozenset):
            return frozenset.__new__(cls, self._read_all(blueprint["values"]))
        container = self._existing(blueprint, cls)
        if container is None:
            container = cls.__new__(cls)
        self._built[index] = container  # before its members, which may refer back to it
        values = self._read_all(blueprint["values"])
        if isinstance(container, defaultdict):
            container.default_factory = self.read(blueprint["factory"])
        if isinstance(container, deque):
            deque.__init__(container, (), blueprint["maxlen"])
        if blueprint.get("is_own_attributes"):
            container.__dict__ = container
        self._set_attributes(container, blueprint)
        keys = self._read_all(blueprint["keys"]) if "keys" in blueprint else range(len(values))
        set_members(container, kind_of(container), dict(zip(keys, values, strict=True)))
        return container

    def _object(self, index: int, blueprint: Blueprint) -> Any:
        cls = self._class(blueprint)
        value = self._existing(blueprint, cls)
        if value is None:
            value = cls.__new__(cls)
        self._built[index] = value
        if "state" in blueprint:
            value.__setstate__(self.read(blueprint["state"]))
        self._set_attributes(value, blueprint)
        return value

    def _set_attributes(self, owner: Any, blueprint: Blueprint) -> None:
        if "attributes" in blueprint:
            for name, value in self.read(blueprint["attributes"]).items():
                set_attribute(owner, name, value)

    def _closure(self, index: int, blueprint: Blueprint) -> FunctionType:
        code = self._symbols.find_code(*blueprint["code"])
        if len(code.co_freevars) != len(blueprint["captured"]):
            raise LookupError(f"{code.co_qualname} was edited")
        cells = tuple(CellType() for _ in code.co_freevars)
        function = FunctionType(code, vars(self._symbols.module(blueprint["code"][0])), closure=cells)
        self._built[index] = function
        for cell, value in zip(cells, self._read_all(blueprint["captured"]), strict=True):
            cell.cell_contents = value
        function.__defaults__, function.__kwdefaults__ = self._read_all(blueprint["defaults"])
        return function
