"""Reads YAML, with the line of every key."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import yaml

from tuner.errors import Fault, InputError, Place
from tuner.record.values import KeyPath, dotted
from tuner.spec.files.document import Document
from tuner.spec.files.formats.plain_data import check_limits, plain_data
from tuner.spec.files.scalars import parse_scalar

TAG = "tag:yaml.org,2002:"
TUPLE_TAG = TAG + "python/tuple"
_TYPE_OF_TAG = {TAG + "int": int, TAG + "float": float, TAG + "bool": bool, TAG + "null": type(None)}
LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Builder:
    """Builds values from the parser's events, which unlike PyYAML's values have their lines and their quotes."""

    def __init__(self, events: Iterator[Any], source: str) -> None:
        self._events = events
        self._source = source
        self._document = Document(None, {(): Place(source)})
        self._anchors: dict[str, Any] = {}

    def build_document(self) -> Document:
        """Consumes all events, and returns the one document that is not empty."""
        for event in self._events:
            if not isinstance(event, yaml.DocumentStartEvent):
                continue
            value = self._build(next(self._events), ())
            if value is None:
                continue
            if self._document.data is not None:
                raise InputError(self._fault(event, (), "a second document starts here. Keep one in a file."))
            self._document.data = plain_data(value, self._source)  # which expands the aliases, within the limits
        return self._document

    def _place(self, event: Any) -> Place:
        return Place(self._source, event.start_mark.line + 1)

    def _fault(self, event: Any, path: KeyPath, message: str) -> Fault:
        return Fault(self._place(event), dotted(path), message)

    def _record_fault(self, event: Any, path: KeyPath, message: str) -> None:
        self._document.faults.append(self._fault(event, path, message))

    def _events_until(self, end: type) -> Iterator[Any]:
        for event in self._events:
            if isinstance(event, end):
                return
            yield event

    def _build(self, event: Any, path: KeyPath) -> Any:
        check_limits(len(self._document.places), len(path), self._source)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, path)
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event, path)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._sequence(event, path)
        else:
            value = self._mapping(event, path)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _alias(self, event: Any, path: KeyPath) -> Any:
        if event.anchor not in self._anchors:
            message = f"*{event.anchor} names no finished anchor. Define &{event.anchor} above it, or quote it."
            raise InputError(self._fault(event, path, message))
        return self._anchors[event.anchor]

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

    def _sequence(self, start: Any, path: KeyPath) -> list[Any] | tuple[Any, ...]:
        self._check_tag(start, path, TAG + "seq", TUPLE_TAG)
        items = []
        for index, event in enumerate(self._events_until(yaml.SequenceEndEvent)):
            self._document.places[(*path, index)] = self._place(event)
            items.append(self._build(event, (*path, index)))
            self._check_not_cut(start, event, (*path, index))
        return tuple(items) if start.tag == TUPLE_TAG else items

    def _mapping(self, start: Any, path: KeyPath) -> dict[Any, Any]:
        """Returns a dict, whose own keys win over those that `<<` merges in."""
        self._check_tag(start, path, TAG + "map")
        own: dict[Any, Any] = {}
        merged: dict[Any, Any] = {}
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
            is_quoted = getattr(event, "style", None)
            if key == "<<" and not is_quoted:
                self._merge(item, merged, event, path)
            else:
                own[key] = item
        return merged | own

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
        key = None if isinstance(event, yaml.CollectionStartEvent) else self._build(event, path)
        if isinstance(event, yaml.CollectionStartEvent) or isinstance(key, dict | list | tuple):
            raise InputError(self._fault(event, path, "a key must be a word or a number. Quote it if it is text."))
        # As keys, `on` and `no` are names rather than booleans.
        written = getattr(event, "value", "")
        if written.lower() in ("yes", "no", "on", "off"):
            return written
        return key


def _syntax_fault(error: yaml.MarkedYAMLError, text: str, source: str) -> Fault:
    assert error.problem_mark
    shown = repr(text[error.problem_mark.index]) if error.problem_mark.index < len(text) else "the end"
    message = f"not valid YAML: {error.problem}, at {shown} in column {error.problem_mark.column + 1}."
    if error.context_mark and error.context_mark.line != error.problem_mark.line:
        message += f" The trouble may start on line {error.context_mark.line + 1}."
    fix = "Indent with plain spaces, start comments with #, and inside { } or [ ] put quotes around ${...}."
    return Fault(Place(source, error.problem_mark.line + 1), "", f"{message} {fix}")


def read_yaml(text: str, source: str) -> Document:
    """Parses YAML text.

    Args:
        text: The YAML.
        source: The name of its file, for errors.

    Raises:
        InputError: If the text cannot be parsed. Lesser errors, such as a repeated key, are in the result's `faults`.
    """
    try:
        return _Builder(yaml.parse(text, LOADER), source).build_document()
    except yaml.MarkedYAMLError as error:
        raise InputError(_syntax_fault(error, text, source)) from None
    except yaml.reader.ReaderError as error:
        place = Place(source, text.encode()[: error.position].count(b"\n") + 1)
        raise InputError(Fault(place, "", "there is a control character here. Remove it.")) from None
