"""Finds the targets of an `allocate|KEY` entry, and injects values into them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tuner.errors import suggest
from tuner.record.values import KeyPath, dotted, replaced, walk
from tuner.spec.files.references import MAX_SUGGESTED_PATHS, look_up, overlaps
from tuner.spec.files.scalars import is_number

BASE = "base"
LOOP = "loop"


@dataclass(frozen=True)
class InjectionTarget:
    """The places that one key sets.

    Attributes:
        key: What follows `allocate|`, such as `lr`, `optimizer.lr` or `/lr`.
        paths: Each place, as a path in `{"base": ..., "loop": ...}`.
        reaches_list: Whether the base has a list in any of the places.
        reaches_scalar: Whether it has a number, a boolean or plain text in all of them.
        reaches_number: Whether it has a number in all of them.
    """

    key: str
    paths: tuple[KeyPath, ...]
    reaches_list: bool = False
    reaches_scalar: bool = False
    reaches_number: bool = False

    @property
    def specificity(self) -> int:
        """A rank that decides which of two keys sets a place: `lr` is below `/lr`, which is below `a.lr`."""
        return 2 * self.key.count(".") + self.key.startswith("/")

    @property
    def names(self) -> list[str]:
        """The places as a user writes them, such as `optimizer.lr` or `loop.accumulate`."""
        return [dotted(path).removeprefix(f"{BASE}.") for path in self.paths]

    def overlaps_any(self, paths: list[str]) -> bool:
        """Returns whether it sets any of these dotted paths, or something within or around one."""
        return any(overlaps(name, path) for name in self.names for path in paths)

    def value_in(self, config: dict[str, Any], loop: dict[str, Any]) -> Any:
        """Returns the value that a config or its loop settings have in the first of the places, or MISSING."""
        block, *path = self.paths[0]
        return look_up(loop if block == LOOP else config, dotted(path))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | int | float) and "${" not in str(value)


def _last_word(name: Any) -> str:
    return str(name).rpartition(".")[2]


def _matches(key: str, path: KeyPath) -> bool:
    """Returns whether a key names a path: the whole path if it starts with `/`, and otherwise the path's end."""
    if key.startswith("/"):
        return dotted(path) == key.removeprefix("/")
    return any(dotted(path[start:]) == key for start in range(len(path)))


def _loop_settings() -> list[str]:
    from tuner.spec.settings.blocks import Loop  # slow to import, and `tuner status` seldom needs it

    return list(Loop.model_fields)


class TargetIndex:
    """Looks up the injection targets of keys in one base. Without a base, each key is its own target.

    Example:
        >>> TargetIndex({"lr": 0.1, "critic": {"lr": 0.2}}).find("lr").names
        ['lr', 'critic.lr']
    """

    def __init__(self, base: dict[str, Any]) -> None:
        self._has_base = bool(base)
        self._by_last_word: dict[str, list[tuple[KeyPath, Any]]] = defaultdict(list)
        for path, value in walk(base):
            self._by_last_word[_last_word(path[-1])].append((path, value))

    def find(self, key: str) -> InjectionTarget:
        """Returns the places that a key sets.

        Raises:
            ValueError: If there are none.
        """
        block, _, setting = key.partition(".")
        if block == LOOP and setting in _loop_settings():
            return InjectionTarget(key, ((LOOP, setting),), reaches_scalar=True)

        if not self._has_base and block != LOOP:
            return InjectionTarget(key, ((BASE, *key.removeprefix("/").split(".")),))

        found: dict[KeyPath, Any] = {}
        for path, value in self._by_last_word.get(_last_word(key.removeprefix("/")), []):
            is_inside_another = any(path[:end] in found for end in range(len(path)))
            if _matches(key, path) and not is_inside_another:
                found[path] = value
        if not found:
            raise ValueError(f"{key!r} reaches no key of the base. {self._suggest(key)} Or add the key to the base.")
        return InjectionTarget(
            key,
            paths=tuple((BASE, *path) for path in found),
            reaches_list=any(isinstance(value, list | tuple) for value in found.values()),
            reaches_scalar=all(map(_is_scalar, found.values())),
            reaches_number=all(map(is_number, found.values())),
        )

    def _suggest(self, key: str) -> str:
        """Returns a sentence that offers the nearest key of the same form."""
        if key in _loop_settings():
            return f"Did you mean 'loop.{key}'?"
        paths = [path for entries in self._by_last_word.values() for path, _ in entries][:MAX_SUGGESTED_PATHS]
        if not key.startswith("/"):
            word_count = key.count(".") + 1
            paths = [path[-word_count:] for path in paths]
        names = [dotted(path) for path in paths if isinstance(path[-1], str)]
        if key.startswith("loop."):
            names += [f"loop.{setting}" for setting in _loop_settings()]
        return suggest(key.removeprefix("/"), names)


@dataclass(frozen=True)
class Assignment:
    """A value for one injection target. `depth` counts the `nested|` entries around the entry that gave it."""

    target: InjectionTarget
    value: Any
    depth: int = 0


def inject(tree: dict[str, Any], assignments: Iterable[Assignment]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Sets values in `{"base": ..., "loop": ...}`, without changing the original.

    Where two assignments reach one place, the more specific key wins, and then the deeper branch.

    Returns:
        The new tree, which shares its other parts with the original, and the values that took effect, by key.
    """
    assignments = list(assignments)
    has_base = bool(tree[BASE])
    winners: dict[KeyPath, Assignment] = {}
    for assignment in sorted(assignments, key=lambda entry: (entry.target.specificity, entry.depth)):
        winners |= dict.fromkeys(assignment.target.paths, assignment)
    for path in sorted(winners, key=len):
        try:
            tree = replaced(tree, path, winners[path].value)
        except (TypeError, IndexError):
            # An entry that replaced a whole list or mapping has taken this path away. Without a base, both entries
            # count, as `optimizer=sgd optimizer.lr=0.1` do in Hydra.
            if not has_base:
                tree = replaced(tree, (BASE, dotted(path[1:])), winners[path].value)
    winner_ids = set(map(id, winners.values()))
    params = {entry.target.key: entry.value for entry in assignments if id(entry) in winner_ids}
    return tree, params
