"""Saved state as files that load with `weights_only=True`, so that opening a run never runs a pickle's code."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tuner.core.files import SharedFile
from tuner.errors import TaskError
from tuner.record.formats.saved_state import upgraded
from tuner.secrets.placeholders import active
from tuner.training.checkpoint.storages import digest_of, view_of
from tuner.training.introspection.kinds import SCALAR_TYPES

CHECKPOINT = "state.pt"  # the file in a checkpoint's folder

ReadStorage = Callable[[SharedFile, int], torch.Tensor]  # the bytes of a shared file, by the number of the storage

_TAG = "__tuner__"
_KEPT_AS_THEY_ARE = SCALAR_TYPES - {str}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}


def _packed(value: Any, where: str) -> Any:
    """Returns the value in the types that a file may hold. `where` names it in an error."""
    kind = type(value)
    if kind is str:
        return active().hide(value)  # a task may keep its config, or a token from it
    if kind in SCALAR_TYPES or isinstance(value, torch.Tensor):
        return value
    if isinstance(value, np.ndarray | np.generic) and _is_numeric(value.dtype):
        return _packed_array(value)
    if isinstance(value, dict):
        return _packed_dict(value, where)
    if kind in (list, tuple, set):
        return kind(_packed_items(value, where))
    if kind is deque:
        return _tagged("deque", _packed_items(value, where), value.maxlen)
    raise TaskError(
        f"{where} is a {kind.__name__}, which cannot be saved. Keep numbers, text, lists, dicts, arrays and tensors "
        "there, and rebuild the rest in setup; or name the attribute in `transient`."
    )


def _tagged(tag: str, *parts: Any) -> dict[str, Any]:
    """Returns what stands for a value of a type that `weights_only` would refuse to load."""
    return {_TAG: tag, "of": list(parts)}


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    return not dtype.hasobject and not dtype.fields


def _packed_array(array: np.ndarray | np.generic) -> dict[str, Any]:
    raw = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
    is_scalar = isinstance(array, np.generic)
    return _tagged("array", raw, array.dtype.str, list(array.shape), is_scalar)


def _packed_items(items: Collection[Any], where: str) -> list[Any]:
    if set(map(type, items)) <= _KEPT_AS_THEY_ARE:  # such as a long history of losses
        return list(items)
    return [_packed(item, f"{where}[...]") for item in items]


def _packed_dict(mapping: dict[Any, Any], where: str) -> Any:
    items = {}
    for key, item in mapping.items():
        if isinstance(key, np.generic):
            key = key.item()
        if type(item) not in _KEPT_AS_THEY_ARE:
            item = _packed(item, f"{where}[{key!r}]")
        items[_packed(key, where)] = item

    if isinstance(mapping, defaultdict) and mapping.default_factory in _FACTORIES.values():
        return _tagged("defaultdict", getattr(mapping.default_factory, "__name__", ""), items)
    if type(mapping) is Counter:
        return Counter(items)
    if type(mapping) is not OrderedDict:
        return items
    ordered: Any = OrderedDict(items)
    if hasattr(mapping, "_metadata"):  # a module's `state_dict` keeps the versions of its layers there
        ordered._metadata = mapping._metadata
    return ordered


def _unpacked(value: Any, storage: ReadStorage) -> Any:
    """Returns the value that `_packed` was given. Dicts are changed in place."""
    if type(value) is str and "<secret:" in value:
        return active().fill(value)
    if type(value) in (list, tuple):
        if set(map(type, value)) <= _KEPT_AS_THEY_ARE:
            return value
        return type(value)(_unpacked(item, storage) for item in value)
    if not isinstance(value, dict):
        return value
    if _TAG in value:
        return _untagged(value[_TAG], _unpacked(value["of"], storage), storage)
    for key, item in value.items():
        value[key] = _unpacked(item, storage)
    return value


def _untagged(tag: str, parts: list[Any], storage: ReadStorage) -> Any:
    if tag == "shared":
        digest, size, number, layout = parts
        return view_of(storage(SharedFile(digest, size), number), layout)
    if tag == "array":
        raw, dtype, shape, is_scalar = parts
        array = raw.numpy().view(dtype).reshape(shape)
        return array[()] if is_scalar else array
    if tag == "deque":
        items, max_length = parts
        return deque(items, max_length)
    factory, items = parts
    return defaultdict(_FACTORIES[factory], items)


def shared_reference(file: SharedFile, number: int, layout: list[Any]) -> dict[str, Any]:
    """Returns what stands for a tensor in a shared file. Tensors with the same `number` are tied, and others equal."""
    return _tagged("shared", file.digest, file.size, number, layout)


def referred_to(value: Any) -> tuple[SharedFile, list[Any]] | None:
    """Returns the file and the layout, if the value is what `shared_reference` gave."""
    if type(value) is not dict or value.get(_TAG) != "shared":
        return None
    digest, size, _, layout = value["of"]
    return SharedFile(digest, size), layout


def pack_state(state: dict[str, Any]) -> dict[str, Any]:
    """Returns a state in the types that a file may hold. All of it is a copy, except for the tensors."""
    packed = {}
    for key, value in state.items():
        if key == "held":  # by the names of the task's attributes, which an error should give
            packed[key] = {name: _packed(item, f"self.{name}") for name, item in value.items()}
        else:
            packed[key] = _packed(value, f"self.{key}")
    return packed


def write_packed(packed: dict[str, Any], file: Path) -> None:
    """Writes what `pack_state` gave."""
    with file.open("wb") as stream:  # through Python, so that a full disk is an OSError
        torch.save(packed, stream)


def save_state(state: dict[str, Any], file: Path) -> None:
    """Writes a state to a file that stands alone."""
    write_packed(pack_state(state), file)


def load_shared(local: Path, shared: SharedFile) -> torch.Tensor | None:
    """Returns the bytes of a shared file, or None if they are not those that its name stands for."""
    data = torch.from_numpy(np.fromfile(local, np.uint8))
    if digest_of(data) != shared.digest:
        return None
    return data


def _shared_in_run_of(file: Path, shared: SharedFile) -> torch.Tensor:
    for folder in file.resolve().parents:
        local = folder / shared.path
        if local.is_file() and (data := load_shared(local, shared)) is not None:
            return data
    raise TaskError(
        f"{file} needs {shared.path} of the run that wrote it, which is missing or damaged. "
        "Leave the file in its run, or name the run's folder."
    )


def load_state(
    file: Path,
    read_shared: Callable[[SharedFile], torch.Tensor] | None = None,
    fill_in: Callable[[dict[str, Any]], None] | None = None,
) -> dict[str, Any]:
    """Reads a state, with its frozen tensors.

    Args:
        file: A local file.
        read_shared: Returns the bytes of a shared file. By default, they are read from the run in which the file lies.
        fill_in: Takes the packed state, and replaces those of its references whose tensors need not be read.
    """
    read = read_shared or partial(_shared_in_run_of, file)
    storage = cache(lambda shared, number: read(shared))
    packed = torch.load(file, map_location="cpu", weights_only=True)
    if fill_in:
        fill_in(packed)
    return upgraded(dict(_unpacked(packed, storage)))
