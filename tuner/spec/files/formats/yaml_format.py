"""Reads YAML, with the line of every key."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from tuner.errors import Fault, InputError, Place
from tuner.record.values import KeyPath, copied, dotted
from tuner.spec.files.document import MAX_DEPTH, MAX_VALUES, Document
from tuner.spec.files.formats.pasted_text import pasted_text_fix
from tuner.spec.files.scalars import parse_scalar

TAG = "tag:yaml.org,2002:"
TUPLE_TAG = TAG + "python/tuple"
_TYPE_OF_TAG = {TAG + "int": int, TAG + "float": float, TAG + "bool": bool, TAG + "null": type(None)}
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Built(NamedTuple):
    value: Any
    size: int  # the number of values in it, with aliases expanded
    depth: int


class _Builder:
    """Builds values from the parser's events, so that the limits are checked before any alias is expanded."""

    def __init__(self, events: Iterator[Any], source: str) -> None:
        self._events = events
        self._source = source
        self._document = Document(None, {(): Place(source)})
        self._anchors: dict[str, _Built] = {}
        self._size = 0

    def build_document(self) -> Document:
        """Consumes all events, and returns the one document that is not empty."""
        for event in self._events:
            if not isinstance(event, yaml.DocumentStartEvent):
                continue
            value = self._build(next(self._events), ()).value
            if value is None:
                continue
            if self._document.data is not None:
                raise InputError(self._fault(event, (), "a second document starts here. Keep one in a file."))
            self._document.data = copied(value)
        return self._document

    def _place(self, event: Any) -> Place:
        return Place(self._source, event.start_mark.line + 1)

    def _fault(self, event: Any, path: KeyPath, message: str) -> Fault:
        return Fault(self._place(event), dotted(path[:8]), message)

    def _record_fault(self, event: Any, path: KeyPath, message: str) -> None:
        self._document.faults.append(self._fault(event, path, message))

    def _events_until(self, end: type) -> Iterator[Any]:
        for event in self._events:
            if isinstance(event, end):
                return
            yield event

    def _build(self, event: Any, path: KeyPath) -> _Built:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, path)
        size_before = self._size
        if isinstance(event, yaml.ScalarEvent):
            self._count(event, path, size=1 + len(event.value) // 100, depth=0)
            value = self._scalar(event, path)
            depth = 0
        elif isinstance(event, yaml.SequenceStartEvent):
            self._count(event, path, size=1, depth=1)
            value, depth = self._sequence(event, path)
        else:
            self._count(event, path, size=1, depth=1)
            value, depth = self._mapping(event, path)
        built = _Built(value, self._size - size_before, depth)
        if event.anchor:
            self._anchors[event.anchor] = built
        return built

    def _alias(self, event: Any, path: KeyPath) -> _Built:
        if event.anchor not in self._anchors:
            message = f"*{event.anchor} names no finished anchor. Define &{event.anchor} above it, or quote it."
            raise InputError(self._fault(event, path, message))
        built = self._anchors[event.anchor]
        self._count(event, path, built.size, built.depth)
        return built

    def _count(self, event: Any, path: KeyPath, size: int, depth: int) -> None:
        """Adds a value to the file's total, and raises InputError if that passes a limit."""
        self._size += size
        if self._size > MAX_VALUES:
            message = f"with its aliases expanded, the file passes the limit of {MAX_VALUES:,} values. Make it smaller."
            raise InputError(self._fault(event, path, message))
        if len(path) + depth > MAX_DEPTH:
            raise InputError(self._fault(event, path, f"nested past the limit of {MAX_DEPTH} levels. Flatten it."))

    def _check_tag(self, event: Any, path: KeyPath, *allowed: str) -> None:
        if event.tag not in (None, "!", *allowed):
            tag = event.tag.replace(TAG, "!!")
            message = f"the tag {tag} is not read. Write a plain value; of Python's tags only !!python/tuple is read."
            self._record_fault(event, path, message)

    def _scalar(self, event: Any, path: KeyPath) -> Any:
        self._check_tag(event, path, *_TYPE_OF_TAG, TAG + "str", TAG + "timestamp")
        if event.tag in _TYPE_OF_TAG:
            return self._tagged_scalar(event, path)
        is_unquoted = event.tag is None and event.implicit[0]
        if not is_unquoted:
            return event.value
        value = parse_scalar(event.value)
        if isinstance(value, str):
            self._document.unquoted.add(value)
        return value

    def _tagged_scalar(self, event: Any, path: KeyPath) -> Any:
        expected = _TYPE_OF_TAG[event.tag]
        value = parse_scalar(event.value)
        if expected is float and type(value) is int:
            return float(value)
        if type(value) is not expected:
            self._record_fault(event, path, f"{event.value!r} does not fit its tag. Remove the tag.")
        return value

    def _sequence(self, start: Any, path: KeyPath) -> tuple[Any, int]:
        """Returns a list or tuple, and its depth."""
        self._check_tag(start, path, TAG + "seq", TUPLE_TAG)
        items = []
        depth = 0
        for index, event in enumerate(self._events_until(yaml.SequenceEndEvent)):
            self._document.places[(*path, index)] = self._place(event)
            item = self._build(event, (*path, index))
            items.append(item.value)
            self._check_not_cut(start, event, (*path, index))
            depth = max(depth, item.depth)
        if start.tag == TUPLE_TAG:
            return tuple(items), depth + 1
        return items, depth + 1

    def _mapping(self, start: Any, path: KeyPath) -> tuple[Any, int]:
        """Returns a dict and its depth. Its own keys win over those that `<<` merges in."""
        self._check_tag(start, path, TAG + "map")
        own: dict[Any, Any] = {}
        merged: dict[Any, Any] = {}
        depth = 0
        for event in self._events_until(yaml.MappingEndEvent):
            key = self._key(event, path)
            key_path = (*path, key)
            if key in own:
                first_line = self._document.place(key_path).line
                message = f"this key is repeated (first on line {first_line}). Keep one of the two."
                self._record_fault(event, key_path, message)
            self._document.places[key_path] = self._place(event)
            value_event = next(self._events)
            item = self._build(value_event, key_path)
            self._check_not_cut(start, value_event, key_path)
            depth = max(depth, item.depth)
            is_quoted = getattr(event, "style", None)
            if key == "<<" and not is_quoted:
                self._merge(item.value, merged, event, path)
            else:
                own[key] = item.value
        return merged | own, depth + 1

    def _check_not_cut(self, container: Any, event: Any, path: KeyPath) -> None:
        """Reports a Python tuple or call within brackets or braces, which YAML has cut at its first comma."""
        is_unquoted = isinstance(event, yaml.ScalarEvent) and not event.style
        if container.flow_style and is_unquoted and event.value.count("(") > event.value.count(")"):
            message = (
                f"this is read as the text {event.value!r:.80}, since YAML splits at every comma within [ ] or {{ }}, "
                "even inside ( ). Write a tuple as a list, like [0.9, 0.999], or put quotes around text."
            )
            self._record_fault(event, path, message)

    def _merge(self, sources: Any, merged: dict[Any, Any], event: Any, path: KeyPath) -> None:
        """Adds the keys of one or more mappings to `merged`. The first mapping that has a key wins."""
        if not isinstance(sources, list):
            sources = [sources]
        for source in sources:
            if not isinstance(source, dict):
                raise InputError(self._fault(event, path, "<< merges mappings only. Point it at a mapping's anchor."))
            for key, value in source.items():
                merged.setdefault(key, value)

    def _key(self, event: Any, path: KeyPath) -> Any:
        key = self._build(event, path)
        if key.depth:
            raise InputError(self._fault(event, path, "a key must be a word or a number. Quote it if it is text."))
        # As keys, `on` and `no` are names rather than booleans.
        written = getattr(event, "value", "")
        if written.lower() in ("yes", "no", "on", "off"):
            return written
        return key.value


def _syntax_fix(problem: str, line: str, previous_line: str) -> str:
    """Returns advice on a syntax error, from the likeliest cause that the text shows."""
    # The parser reads ahead, so it may meet its own limit on depth before the builder meets ours.
    if "nesting depth" in problem:
        return f"It is nested past the limit of {MAX_DEPTH} levels. Flatten it."
    if "\t" in line:
        return "This line has a tab: indent with spaces."
    if "${" in line:
        return "Inside { } or [ ], put quotes around a value that holds ${...}."
    if line.lstrip().startswith("//") or previous_line.lstrip().startswith("//"):
        return "A comment in YAML starts with #, not with //."
    return "Check the indentation, brackets and quotes here."


def _syntax_fault(error: yaml.YAMLError, text: str, source: str) -> Fault:
    if isinstance(error, yaml.reader.ReaderError):
        line_number = text.encode()[: error.position].count(b"\n") + 1
        return Fault(Place(source, line_number), "", "there is a control character here. Remove it.")
    assert isinstance(error, yaml.MarkedYAMLError) and error.problem_mark
    line_number = error.problem_mark.line + 1
    lines = ["", *text.splitlines(), "", ""]  # padded, since the error may be before or after all text
    fix = pasted_text_fix(text, line_number) or _syntax_fix(
        str(error.problem), lines[line_number], lines[line_number - 1]
    )
    if error.context_mark and error.context_mark.line != error.problem_mark.line:
        fix += f" The trouble may start on line {error.context_mark.line + 1}."
    return Fault(Place(source, line_number), "", f"not valid YAML: {error.problem}. {fix}")


def _parse(text: str, source: str) -> Document:
    return _Builder(yaml.parse(text, _LOADER), source).build_document()


def read_yaml(text: str, source: str) -> Document:
    """Parses YAML text.

    Args:
        text: The YAML.
        source: The name of its file, for errors.

    Raises:
        InputError: If the text cannot be parsed. Lesser errors, such as a repeated key, are in the result's `faults`.
    """
    try:
        return _parse(text, source)
    except yaml.YAMLError as error:
        try:
            # JSON is meant to be YAML, but it spells some characters as pairs of escapes that the parser rejects.
            return _parse(json.dumps(json.loads(text), ensure_ascii=False), source)
        except (ValueError, RecursionError, yaml.YAMLError):
            raise InputError(_syntax_fault(error, text, source)) from None
