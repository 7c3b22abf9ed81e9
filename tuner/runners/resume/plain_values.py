"""Turns numbers, text and small containers of those into JSON, and back into the types that they had."""

from __future__ import annotations

import sys
from collections import Counter, deque
from itertools import chain
from typing import Any

MAX_VALUES = 10_000  # in what counts as plain, and in what is searched from one variable

_SCALARS = frozenset({type(None), bool, int, float, str})
_CONTAINERS: dict[str, type] = {cls.__name__: cls for cls in (list, tuple, set, deque, dict, Counter)}


class NotPlain(Exception):
    """The value holds something else, or too much."""


def encode(value: Any) -> Any:
    """Returns a plain value in the types of JSON. NumPy's scalars and its arrays of indices count as plain.

    Raises:
        NotPlain: If it is not one.
    """
    if type(value) in _SCALARS:
        return value
    numpy = sys.modules.get("numpy")
    room = MAX_VALUES

    def encoded(item: Any) -> Any:
        nonlocal room
        cls = type(item)
        if cls in _SCALARS:
            return item
        if numpy and (isinstance(item, numpy.generic) or cls is numpy.ndarray):
            room -= item.size
            if room >= 0 and item.dtype.kind in ("biu" if item.ndim else "biuf"):
                return {"numpy": item.tolist(), "dtype": item.dtype.name}
        elif cls in _CONTAINERS.values():
            room -= len(item)
            if room >= 0 and isinstance(item, dict):
                if _SCALARS.issuperset(map(type, chain(item, item.values()))):  # such as a vocabulary
                    return {cls.__name__: list(map(list, item.items()))}
                return {cls.__name__: [[encoded(key), encoded(member)] for key, member in item.items()]}
            if room >= 0 and cls is deque:
                return {"deque": list(map(encoded, item)), "maxlen": item.maxlen}
            if room >= 0 and cls is list and _SCALARS.issuperset(map(type, item)):  # such as a split's indices
                return {"list": item.copy()}
            if room >= 0:
                return {cls.__name__: list(map(encoded, sorted(item, key=repr) if cls is set else item))}
        raise NotPlain

    # A `defaultdict` or the like gets its items back in place, so its type need not be saved.
    is_kind_of_dict = isinstance(value, dict) and type(value).__module__ == "collections"
    try:
        return encoded(dict(value) if is_kind_of_dict and len(value) <= MAX_VALUES else value)
    except RecursionError:
        raise NotPlain from None


def decode(encoded: Any) -> Any:
    """Returns the value that `encode` was given."""
    if not isinstance(encoded, dict):
        return encoded
    if "numpy" in encoded:
        import numpy as np

        return np.array(encoded["numpy"], encoded["dtype"])[()]
    if "deque" in encoded:
        return deque(map(decode, encoded["deque"]), encoded["maxlen"])
    [(name, items)] = encoded.items()
    if issubclass(_CONTAINERS[name], dict):
        return _CONTAINERS[name]({decode(key): decode(member) for key, member in items})
    return _CONTAINERS[name](map(decode, items))


def fill(target: Any, value: Any) -> bool:
    """Gives a container or an array the content of another of its kind, and returns whether it could."""
    if not isinstance(target, type(value)):
        return False
    if isinstance(value, dict | set):
        target.clear()
        target.update(value)
    elif isinstance(value, list | deque):
        target.clear()
        target.extend(value)
    elif getattr(value, "ndim", 0) and target.shape == value.shape and target.flags.writeable:
        target[...] = value
    else:
        return False
    return True
