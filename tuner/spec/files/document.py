"""A parsed file, with the place of each key and the problems found in it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tuner.errors import Fault, Place
from tuner.record.values import KeyPath, dotted

if TYPE_CHECKING:
    from tuner.record.run import Run

MAX_DEPTH = 100
MAX_VALUES = 500_000
MAX_WARNINGS = 20  # that are shown


def size_of(value: Any) -> int:
    """Returns what one value counts towards MAX_VALUES, without its items. Long text counts as several."""
    return 1 + len(value) // 100 if isinstance(value, str) else 1


@dataclass
class Document:
    """The data of a file. Problems are collected here, so that the user sees all of them at once.

    Attributes:
        data: Plain values: dicts, lists, tuples, text, numbers, booleans and None.
        places: Where each key path was written. The empty path stands for the whole file.
        faults: Errors, any of which stops the search from starting.
        warnings: Things that are accepted, but may not mean what the user intended.
        unquoted: The text that YAML read without quotes, which the user may not have meant as text.
        base_runs: The earlier runs whose winners are part of its base.
    """

    data: Any
    places: dict[KeyPath, Place]
    faults: list[Fault] = field(default_factory=list)
    warnings: list[Fault] = field(default_factory=list)
    unquoted: set[str] = field(default_factory=set)
    base_runs: list[Run] = field(default_factory=list)

    def place(self, path: KeyPath) -> Place:
        """Returns where a key was written, or else where its nearest known parent was."""
        while path not in self.places:
            path = path[:-1]
        return self.places[path]

    def fault(self, path: KeyPath, message: str) -> None:
        """Records an error about a key. The message says what is wrong, then how to fix it."""
        self.faults.append(Fault(self.place(path), dotted(path), message))

    def warn(self, path: KeyPath, message: str) -> None:
        """Records a warning about a key."""
        self.warnings.append(Fault(self.place(path), dotted(path), message))

    def include_problems_of(self, other: Document) -> None:
        """Takes over the errors, warnings and unquoted text of a document whose data becomes part of this one."""
        self.faults += other.faults
        self.warnings += other.warnings
        self.unquoted |= other.unquoted
