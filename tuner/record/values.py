"""Configs as JSON and as differences, without losing tuples, keys that are not text, or non-finite numbers."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

KeyPath = tuple[Any, ...]
Change = tuple[KeyPath, Any]
_CONTAINERS = frozenset({dict, list})
_SEQUENCES = (list, tuple)  # `list | tuple` is built anew each time, which the busiest functions cannot afford


def encode(value: Any) -> Any:
    """Returns the value as plain JSON, with a tag on each part that JSON has no form for."""
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {"$map": [[encode(key), encode(item)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"$tuple": [encode(item) for item in value]}
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    return value


def decode(value: Any) -> Any:
    """Returns the value that `encode` was given."""
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "$map" in value:
        return {decode(key): decode(item) for key, item in value["$map"]}
    if "$tuple" in value:
        return tuple(decode(item) for item in value["$tuple"])
    if "$float" in value:
        return float(value["$float"])
    if _CONTAINERS.isdisjoint(map(type, value.values())):
        return dict(value)
    return {key: decode(item) if type(item) in _CONTAINERS else item for key, item in value.items()}


def as_json(value: Any) -> Any:
    """Returns the value as strict JSON for other programs to read, with null for a number that is not finite."""
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, _SEQUENCES):
        return [as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def fingerprint(value: Any, *, is_exact: bool = False) -> str:
    """Returns a text that is equal for equal values, whatever their keys' order, and unless exact for 1 and 1.0."""

    def canonical(item: Any) -> Any:
        if isinstance(item, dict):
            return {repr(key): canonical(inner) for key, inner in item.items()}
        if isinstance(item, _SEQUENCES):
            return [canonical(inner) for inner in item]
        if isinstance(item, float) and item.is_integer() and not is_exact:
            return int(item)
        return item

    return json.dumps(canonical(value), sort_keys=True)


def copied(value: Any) -> Any:
    """Returns a deep copy in which no two places share an object, as they may in `copy.deepcopy`'s."""
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    if isinstance(value, _SEQUENCES):
        return type(value)(map(copied, value))
    return value


def children(value: Any) -> Iterable[tuple[Any, Any]]:
    """Returns the keys or indices of a container with its items, and nothing for any other value."""
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    return ()


def walk(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yields every value inside `value` with its path, parents first."""
    for key, item in children(value):
        yield (*path, key), item
        yield from walk(item, (*path, key))


def dotted(path: Iterable[Any]) -> str:
    """Returns a path as users write it, like `model.layers.0`."""
    return ".".join(map(str, path))


def flattened(value: Any) -> dict[str, Any]:
    """Returns the leaves of a config by their dotted paths."""
    leaves = {}
    for path, item in walk(value):
        has_children = isinstance(item, dict | list | tuple) and len(item) > 0
        if not has_children:
            leaves[dotted(path)] = item
    return leaves


def replaced(tree: Any, path: Sequence[Any], value: Any) -> Any:
    """Returns `tree` with one value set. What lies off the path is shared with the original."""
    if not path:
        return value
    key = path[0]
    if isinstance(tree, dict):
        return {**tree, key: replaced(tree.get(key, {}), path[1:], value)}
    return type(tree)([*tree[:key], replaced(tree[key], path[1:], value), *tree[key + 1 :]])


def with_changes(tree: Any, changes: Iterable[Sequence[Any]]) -> Any:
    """Returns `tree` with each pair of a path and a value set."""
    for path, value in changes:
        tree = replaced(tree, path, value)
    return tree


def changes_between(old: Any, new: Any, path: KeyPath = ()) -> Iterator[Change]:
    """Yields the changes that `with_changes` needs to turn `old` into `new`."""
    if old is new:
        return
    if type(old) is not type(new) or not isinstance(new, dict | list | tuple):
        if repr(old) != repr(new):  # unlike ==, this tells 1 from 1.0 and takes NaN for itself
            yield path, new
    elif _keys_of(old) != _keys_of(new):
        yield path, new
    else:
        for key, item in children(new):
            yield from changes_between(old[key], item, (*path, key))


def _keys_of(container: Any) -> list[Any]:
    return [key for key, _ in children(container)]
