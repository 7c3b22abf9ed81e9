"""Finds the random generators that code with its own loop draws from, and reads and sets their states as plain data.

It touches NumPy and torch only if that code has imported them.
"""

from __future__ import annotations

import random
import sys
import sysconfig
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

from tuner.runners.resume.plain_values import MAX_VALUES

States = dict[str, Any]  # by the path that leads to each generator

MAX_ITEMS = 64  # a longer container holds data
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_UNSEARCHED_PACKAGES = ("tuner", "logging", "ray", "threading", "wandb", "comet_ml", "mlflow")
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def global_generators() -> dict[str, Any]:
    """Returns the generators behind the functions of `random`, `numpy.random` and torch."""
    generators: dict[str, Any] = {"random": random}
    if numpy_random := sys.modules.get("numpy.random"):
        generators["numpy"] = numpy_random
    if torch := sys.modules.get("torch"):
        generators["torch"] = torch.default_generator
        generators |= {f"cuda:{index}": generator for index, generator in enumerate(torch.cuda.default_generators)}
    return generators


def generator_types() -> tuple[type, ...]:
    """Returns the classes of random generators in the libraries that are imported."""
    types: list[type] = [random.Random]
    if numpy_random := sys.modules.get("numpy.random"):
        types += [numpy_random.RandomState, numpy_random.Generator]
    if torch := sys.modules.get("torch"):
        types.append(torch.Generator)
    return tuple(types)


def is_library(file: str) -> bool:
    """Returns whether a file belongs to Python or to an installed package."""
    return file.startswith(_LIBRARY_FOLDERS)


def members_of(value: Any) -> Mapping[Any, Any]:
    """Returns what a value holds, without running any of its code."""
    cls = type(value)
    if cls in (list, tuple) or issubclass(cls, dict):
        if len(value) > MAX_ITEMS:
            return {}
        return dict(dict.items(value) if issubclass(cls, dict) else enumerate(value))
    if cls in (MethodType, BuiltinMethodType):
        return {"__self__": value.__self__}
    if cls is FunctionType:
        with suppress(ValueError):  # a variable that has not been assigned
            return dict(enumerate(cell.cell_contents for cell in value.__closure__ or ()))
    if issubclass(cls, ModuleType):
        file = vars(value).get("__file__")
        if not file or is_library(file) or value.__name__.partition(".")[0] == "tuner":
            return {}
    if issubclass(cls, type) or str(cls.__module__).partition(".")[0] in _UNSEARCHED_PACKAGES:
        return {}
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def find_generators(roots: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the global generators, and those that these values lead to, nearest first."""
    found = global_generators()
    types = generator_types()
    waiting = deque((root, root, value) for root, value in roots.items())
    # Each root is searched in full, since a variable that leads to a generator now may not exist at a resume.
    seen: set[tuple[str, int]] = set()
    while waiting and len(seen) < MAX_VALUES:
        root, path, value = waiting.popleft()
        if (root, id(value)) in seen or issubclass(type(value), random.SystemRandom):
            continue
        seen.add((root, id(value)))
        if issubclass(type(value), types):
            found[path] = value
            continue
        for key, member in members_of(value).items():
            is_empty = type(member) in _SCALARS or (issubclass(type(member), dict) and not dict.__len__(member))
            if type(key) in _SCALARS and not is_empty:
                waiting.append((root, f"{path}.{key}", member))
    return found


def _with_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_lists(item) for key, item in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def _state_of(generator: Any) -> dict[str, Any]:
    if hasattr(generator, "getstate"):
        version, words, gauss = generator.getstate()
        return {"python": [version, list(words), gauss]}
    if hasattr(generator, "manual_seed"):
        return {"torch": bytes(generator.get_state().tolist()).hex()}
    if hasattr(generator, "get_state"):
        return {"legacy numpy": _with_lists(generator.get_state(legacy=False))}
    return {"numpy": _with_lists(generator.bit_generator.state)}


def states_of(generators: Mapping[str, Any]) -> States:
    """Returns the generators' states, in the types of JSON."""
    return {path: _state_of(generator) for path, generator in generators.items()}


def set_states(generators: Mapping[str, Any], states: States) -> None:
    """Gives each generator the state of its path, if there is one of its kind."""
    for path, generator in generators.items():
        if path not in states or states[path].keys() != _state_of(generator).keys():
            continue
        match states[path]:
            case {"python": [version, words, gauss]}:
                generator.setstate((version, tuple(words), gauss))
            case {"torch": text}:
                torch = sys.modules["torch"]
                generator.set_state(torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8))
            case {"legacy numpy": state}:
                generator.set_state(state)
            case {"numpy": state}:
                generator.bit_generator.state = state
