"""Turns Python objects into the plain values that a config holds, within the limits on size and depth."""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import os
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from tuner.errors import Fault, InputError, Place
from tuner.record.values import KeyPath, dotted, walk
from tuner.spec.files.document import MAX_DEPTH, MAX_VALUES, Document, size_of

_SCALARS = (str, int, float, bool, type(None))


def too_deep(source: str) -> InputError:
    """Returns the error for a file that is nested past the limit."""
    return InputError(Fault(Place(source), "", f"nested past the limit of {MAX_DEPTH} levels. Flatten it."))


def check_limits(size: int, depth: int, source: str) -> None:
    """Raises InputError if a file's values so far, or their depth, pass a limit."""
    if size > MAX_VALUES:
        message = f"with any aliases expanded, this passes the limit of {MAX_VALUES:,} values. Make it smaller."
        raise InputError(Fault(Place(source), "", message))
    if depth > MAX_DEPTH:
        raise too_deep(source)


def _unwrapped(value: Any) -> Any:
    """Returns the built-in form of an object that stands for plain data, or else the object itself."""
    if type(value) in _SCALARS or isinstance(value, type):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, SimpleNamespace | argparse.Namespace):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    # These cover NumPy's numbers and arrays, ml_collections and pydantic, without importing them.
    for method in ("tolist", "to_dict", "model_dump"):
        if hasattr(type(value), method):
            return getattr(value, method)()
    return value


class _Converter:
    def __init__(self, source: str) -> None:
        self._source = source
        self._size = 0

    def convert(self, value: Any, path: KeyPath) -> Any:
        self._size += size_of(value)
        check_limits(self._size, len(path), self._source)
        value = _unwrapped(value)
        if type(value) in _SCALARS:
            return value
        if isinstance(value, Mapping):
            return {self._key(key, path): self.convert(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            items = [self.convert(item, (*path, index)) for index, item in enumerate(value)]
            if isinstance(value, tuple):
                return tuple(items)
            return items
        message = f"{value!r:.60} is not plain data. Put its name in the config, and look it up in the task."
        raise self._error(path, message)

    def _key(self, key: Any, path: KeyPath) -> Any:
        converted = self.convert(key, path)
        if isinstance(converted, dict | list | tuple):
            raise self._error(path, f"a key must be a word or a number, got {key!r:.60}. Write it as text.")
        return converted

    def _error(self, path: KeyPath, message: str) -> InputError:
        return InputError(Fault(Place(self._source), dotted(path), message))


def plain_data(value: Any, source: str, path: KeyPath = ()) -> Any:
    """Returns a copy of `value` that holds only dicts, lists, tuples, text, numbers, booleans and None.

    Raises:
        InputError: If some part has no plain form, or the whole passes a limit. It names `source` and the key.
    """
    return _Converter(source).convert(value, path)


def document_of(value: Any, source: str) -> Document:
    """Returns a document for data whose parser gives no line numbers. Every key is placed in the file as a whole."""
    data = plain_data(value, source)
    paths = [(), *(path for path, _ in walk(data))]
    return Document(data, dict.fromkeys(paths, Place(source)))
