"""Parses the entries of `runs`: the configs that a user lists one by one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tuner.record.values import KeyPath
from tuner.spec.files.document import Document
from tuner.spec.space.dimensions import ALLOCATE
from tuner.spec.space.distribution_syntax import names_a_distribution
from tuner.spec.space.injection import Assignment, TargetIndex


@dataclass(frozen=True)
class RunEntry:
    """One entry of `runs`, with its path in the search file and the values that it sets."""

    path: KeyPath
    name: str | None
    assignments: list[Assignment]


def _parse_assignment(key: str, written: Any, index: TargetIndex) -> Assignment:
    if not key.startswith(ALLOCATE):
        fix = f"Did you mean '{ALLOCATE}{key}'?"
        if "|" in key:
            fix = "Set the keys of the branch directly."
        raise ValueError(f"a run holds a name and allocate|KEY entries. {fix}")
    target = index.find(key.removeprefix(ALLOCATE).strip())
    if isinstance(written, dict) and list(written) == ["value"]:
        return Assignment(target, written["value"])
    if names_a_distribution(written) or (isinstance(written, list) and target.reaches_scalar):
        raise ValueError("a run sets one value, not a range. Move the range to `space`, or write {value: ...}.")
    return Assignment(target, written)


def _parse_entry(document: Document, written: dict[Any, Any], path: KeyPath, index: TargetIndex | None) -> RunEntry:
    name = None
    if written.get("name") is not None:
        name = str(written["name"])
    assignments = []
    for key, value in written.items():
        if key == "name" or index is None:
            continue
        try:
            assignments.append(_parse_assignment(str(key), value, index))
        except ValueError as error:
            document.fault((*path, key), str(error))
    return RunEntry(path, name, assignments)


def parse_runs(document: Document, index: TargetIndex | None) -> list[RunEntry]:
    """Returns the entries of a search file's `runs`.

    Args:
        document: The search file. Errors are added to it.
        index: The injection targets of its base. If that could not be read, only the entries' names are checked.
    """
    written = document.data.get("runs") or []
    if not isinstance(written, list):
        document.fault(("runs",), "expected a list, with a `-` before each run.")
        return []
    entries = []
    names = set()
    for number, item in enumerate(written):
        path = ("runs", number)
        if not isinstance(item, dict):
            document.fault(path, f"expected a mapping, like {{name: paper, allocate|lr: 5e-4}}; got {item!r:.60}.")
            continue
        entry = _parse_entry(document, item, path, index)
        if entry.name is not None and entry.name in names:
            document.fault((*path, "name"), f"an earlier run is named {entry.name!r} too. Rename one.")
        names.add(entry.name)
        entries.append(entry)
    return entries
