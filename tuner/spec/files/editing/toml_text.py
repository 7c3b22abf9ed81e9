"""Sets a value in TOML text."""

from __future__ import annotations

import re
from collections.abc import MutableMapping
from typing import Any

import tomlkit
from tomlkit.items import AoT, String

from tuner.record.values import KeyPath, walk


def _inline(value: Any) -> Any:
    """Returns a value that fits on its key's line, since a new table would move to the end of its parent."""
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: _inline(item) for key, item in value.items()})
        return table
    return [_inline(item) for item in value] if isinstance(value, list) else value


def set_value(text: str, data: Any, path: KeyPath, value: Any, newline: str) -> str:
    """Returns the text with this value at a path that it has. A table or a list gains and loses single entries.

    Raises:
        ValueError: If TOML cannot hold the value, or the file's order would change.
    """
    if any(item is None for _, item in walk([value])):
        raise ValueError("TOML has no null")
    document = tomlkit.parse(text)
    if document.as_string() != text:
        raise ValueError("the file's tables are interleaved, and would come out in another order")
    parent: Any = document
    for key in path[:-1]:
        parent = parent[key]
    old = parent[path[-1]]
    tables = [value] if isinstance(parent, AoT) else value if isinstance(old, AoT) else []
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ValueError("the file has an array of tables there, which can hold only tables")
    if isinstance(old, MutableMapping) and isinstance(value, dict):
        old.update({key: _inline(item) for key, item in value.items() if key not in old})
        for key in old.keys() - value.keys():
            del old[key]
    elif isinstance(old, list) and isinstance(value, list) and value:
        del old[len(value) :]
        old.extend(item if isinstance(old, AoT) else _inline(item) for item in value[len(old) :])
    elif isinstance(old, String) and isinstance(value, str) and value.isprintable() and "'" not in value:
        parent[path[-1]] = tomlkit.string(value, literal=old.as_string().startswith("'"))
    else:
        parent[path[-1]] = _inline(value)
    if "\n" in text.replace(newline, ""):
        return document.as_string()
    return re.sub(r"\r?\n", newline, document.as_string())  # tomlkit ends its own lines in one way
