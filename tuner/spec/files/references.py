"""Resolves references such as `${a.b}` and `${.sibling}` in a config. Any other `${...}` stays text."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from tuner.errors import suggest
from tuner.record.values import KeyPath, children, dotted, walk
from tuner.spec.files.document import MAX_DEPTH, MAX_VALUES, size_of
from tuner.spec.files.scalars import is_number, parse_scalar
from tuner.spec.files.spelling import is_arithmetic

MISSING: Any = object()
LOOP_ROOT = ("<loop>",)  # the path of the loop settings, which may refer to the base but are not part of it
MAX_SUGGESTED_PATHS = 5000  # since finding the nearest of many is slow
_BRACES = re.compile(r"\$\{|\}")


class Reference(NamedTuple):
    """The dotted path of a key that holds a `${...}`, and the full path that this names."""

    holder: str
    target: str


class BadReference(ValueError):
    """References form a circle, or expand past a limit. `path` is a key that holds one of them."""

    def __init__(self, path: KeyPath, message: str) -> None:
        super().__init__(message)
        self.path = path


def has_references(value: Any) -> bool:
    """Returns whether any text in a value holds `${`."""
    return any(isinstance(item, str) and "${" in item for _, item in walk([value]))


def step_into(node: Any, parts: list[str]) -> tuple[Any, list[str]]:
    """Returns the key of `node` that `parts` begins with, or MISSING, and the parts left.

    A key may itself hold dots, so the longest match wins.
    """
    if isinstance(node, list | tuple):
        if parts[0].isdecimal() and int(parts[0]) < len(node):
            return int(parts[0]), parts[1:]
        return MISSING, parts
    whole = ".".join(parts)
    if isinstance(node, dict) and whole in node:
        return whole, []
    keys = {str(key): key for key, _ in children(node)}
    for count in range(len(parts), 0, -1):
        name = ".".join(parts[:count])
        if name in keys:
            return keys[name], parts[count:]
    return MISSING, parts


def look_up(tree: Any, name: str) -> Any:
    """Returns the value at a dotted path, or MISSING."""
    parts = name.split(".")
    while parts:
        key, parts = step_into(tree, parts)
        if key is MISSING:
            return MISSING
        tree = tree[key]
    return tree


def paths_to_suggest(config: dict[str, Any]) -> list[str]:
    """Returns the dotted paths of a config among which to look for one that a user has misspelt."""
    return [dotted(path) for path, _ in islice(walk(config), MAX_SUGGESTED_PATHS)]


def _reference_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yields the start and end of each `${...}` that is not inside another."""
    depth = 0
    start = 0
    for match in _BRACES.finditer(text):
        if match[0] == "${":
            if depth == 0:
                start = match.start()
            depth += 1
        elif depth > 0:
            depth -= 1
            if depth == 0:
                yield start, match.end()


def _full_name(reference: str, holder: KeyPath) -> str:
    """Returns the dotted path that `${...}` names from the root, when it is written at the key `holder`.

    As in OmegaConf, one leading dot means the mapping or list around the key, and each further dot goes up a level.
    """
    name = re.sub(r"\.?\[(\d+)\]", r".\1", reference[2:-1].strip())
    without_dots = name.lstrip(".")
    levels_up = len(name) - len(without_dots)
    if not 0 < levels_up <= len(holder):
        return name
    return dotted([*holder[:-levels_up], without_dots])


def references_in(value: Any, path: KeyPath = ()) -> Iterator[Reference]:
    """Yields the references anywhere in the value at a path."""
    for holder, text in [(path, value), *walk(value, path)]:
        if isinstance(text, str):
            for start, end in _reference_spans(text):
                yield Reference(dotted(holder), _full_name(text[start:end], holder))


def overlaps(path: str, other: str) -> bool:
    """Returns whether two dotted paths are the same, or one lies within the other. "" is the whole config."""
    return not path or not other or f"{path}.".startswith(f"{other}.") or f"{other}.".startswith(f"{path}.")


def with_referenced(paths: Iterable[str], references: list[Reference]) -> list[str]:
    """Returns these dotted paths, and all that the values at them refer to, directly or not."""
    found = list(dict.fromkeys(paths))
    for path in found:
        for holder, target in references:
            if overlaps(path, holder) and target not in found:
                found.append(target)
    return found


class Resolver:
    """Resolves references against one config.

    A value that is a single reference keeps the type of its target. Inside longer text, the target becomes text.

    Example:
        >>> config = {"model": {"width": 64, "hidden": "${.width}"}, "name": "w${model.width}"}
        >>> Resolver(config).resolve(config)
        {'model': {'width': 64, 'hidden': 64}, 'name': 'w64'}
    """

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._in_progress: list[KeyPath] = []
        self._work = 0
        # Resolved text is remembered, so that text which doubles at each step reaches the limit at once.
        self._resolved_text: dict[KeyPath, str] = {}

    def resolve(self, value: Any, path: KeyPath = ()) -> Any:
        """Returns a copy of the value at `path`, with its references resolved.

        Raises:
            BadReference: If they form a circle, or expand past a limit.
        """
        if self._in_progress and path in self._resolved_text:
            self._count(self._resolved_text[path], path)
            return self._resolved_text[path]
        self._count(value, path)
        if isinstance(value, dict):
            return {key: self.resolve(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)([self.resolve(item, (*path, index)) for index, item in enumerate(value)])
        if not isinstance(value, str) or "${" not in value:
            return value

        self._check_for_circle(path)
        self._in_progress.append(path)
        resolved = self._substitute(value, path)
        self._in_progress.pop()
        if isinstance(resolved, str) and self._in_progress:
            self._resolved_text[path] = resolved
        return resolved

    def _count(self, value: Any, path: KeyPath) -> None:
        """Adds a value to the work done, and raises BadReference if that passes a limit."""
        self._work += size_of(value)
        # Following a reference takes about three times as much of Python's stack as entering a mapping.
        depth = len(path) + 3 * len(self._in_progress)
        if self._work > 2 * MAX_VALUES or depth > 2 * MAX_DEPTH:
            outermost = [*self._in_progress, path][0]
            message = f"references expand past the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels. Use fewer."
            raise BadReference(outermost, message)

    def _check_for_circle(self, path: KeyPath) -> None:
        if path in self._in_progress:
            circle = [*self._in_progress[self._in_progress.index(path) :], path]
            chain = " -> ".join(map(dotted, circle))
            raise BadReference(path, f"the references go round in a circle ({chain}). Give one of them a value.")

    def _substitute(self, text: str, path: KeyPath) -> Any:
        pieces = []
        copied_to = 0
        for start, end in _reference_spans(text):
            value = self._follow(_full_name(text[start:end], path))
            if value is MISSING:
                continue
            if end - start == len(text):
                return value
            pieces += [text[copied_to:start], str(value)]
            copied_to = end
        return "".join([*pieces, text[copied_to:]])

    def _follow(self, name: str) -> Any:
        """Returns the resolved value at a dotted path, or MISSING."""
        node: Any = self._root
        path: KeyPath = ()
        parts = name.split(".")
        while parts:
            if isinstance(node, str):  # the path leads through another reference
                return look_up(self.resolve(node, path), ".".join(parts))
            key, parts = step_into(node, parts)
            if key is MISSING:
                return MISSING
            node = node[key]
            path = (*path, key)
        return self.resolve(node, path)


def _unresolved_message(reference: str, holder: KeyPath, config: dict[str, Any]) -> str:
    start = f"{reference:.80} stays text, since"
    if re.match(r"\$\{\s*[\w.]+:", reference):
        return f"{start} resolvers are not run. Write the value, or work it out in the task or in a Python base."
    if "${" in reference[2:]:
        return f"{start} a reference inside another is not resolved. Write the path in full."
    fix = suggest(_full_name(reference, holder), paths_to_suggest(config))
    return f"{start} it names no key of the base. {fix}"


def _looks_like_a_calculation(text: str) -> bool:
    """Returns whether text came from the likes of `${width} * 4` or `1e-${power}`, and not of `${seed}_${fold}`."""
    return is_arithmetic(text) or (is_number(parse_scalar(text)) and "_" not in text)


def reference_warnings(
    written: dict[str, Any], resolved: dict[str, Any], skip: Container[KeyPath]
) -> Iterator[tuple[KeyPath, str]]:
    """Yields the path and a warning for each key that reaches the task as text, though it asks for a value.

    Args:
        written: A config before its references were resolved.
        resolved: The same config afterwards.
        skip: The paths that have had their warning.
    """
    for path, text in walk(written):
        if not isinstance(text, str) or path in skip:
            continue
        if text == "???":
            yield path, "??? marks a value that is still to be given, but the task gets it as text. Give it a value."
        if "${" not in text:
            continue
        result = look_up(resolved, dotted(path))
        if not isinstance(result, str):
            continue
        references = [text[start:end] for start, end in _reference_spans(text)]
        if unresolved := [reference for reference in references if reference in result]:
            yield path, _unresolved_message(unresolved[0], path, resolved)
        elif not references:
            yield path, "this ${ is never closed, so it stays text. Add the }."
        elif references != [text] and _looks_like_a_calculation(result):
            yield path, f"this gives the text {result!r:.80}, not a number. Work it out in the task."
