"""Sets a value in YAML text, at the place that the parser gives for it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from tuner.record.values import KeyPath, children, replaced
from tuner.spec.files.formats.yaml_format import LOADER, TAG, TUPLE_TAG
from tuner.spec.files.scalars import parse_scalar
from tuner.spec.files.writer import as_flow_yaml

_ANCHOR_AND_TAG = re.compile(r"(?:[&!][^\s,\]}]*(?:\s|#.*)*)*")
_TYPE_OF_TAG = {TAG + "float": float, TAG + "int": int, TAG + "bool": bool, TAG + "str": str, TUPLE_TAG: list}


@dataclass
class _Node:
    """A value as it is written. Offsets count characters."""

    event: Any
    end: int
    items: dict[Any, _Node] = field(default_factory=dict)  # by key or index, without those that `<<` merges in
    entry_start: int = 0  # of its key, or of itself in a list

    @property
    def is_block(self) -> bool:
        return isinstance(self.event, yaml.CollectionStartEvent) and not self.event.flow_style


def _parse(event: Any, events: Iterator[Any], text: str) -> _Node:
    start = event.start_mark.index
    node = _Node(event, start + len(text[start : event.end_mark.index].rstrip()), entry_start=start)
    if not isinstance(event, yaml.CollectionStartEvent):
        return node
    while not isinstance(inner := next(events), yaml.CollectionEndEvent):
        item = _parse(inner, events, text)
        key: Any = len(node.items)
        if isinstance(event, yaml.MappingStartEvent):
            key = getattr(inner, "value", None)
            item = _parse(next(events), events, text)
            item.entry_start = inner.start_mark.index
        node.items[key] = item
        node.end = item.end
    if not node.is_block:
        assert inner.end_mark
        node.end = inner.end_mark.index
    return node


def _root(text: str) -> _Node:
    events = yaml.parse(text, LOADER)
    return _parse(next(event for event in events if isinstance(event, yaml.MappingStartEvent)), events, text)


def _item(node: _Node, key: Any) -> _Node | None:
    if key in node.items:
        return node.items[key]
    return next(
        (item for name, item in node.items.items() if isinstance(name, str) and parse_scalar(name) == key), None
    )


def _line_start(text: str, offset: int) -> int:
    return max(text.rfind("\n", 0, offset), text.rfind("\r", 0, offset)) + 1


def _line_end(text: str, offset: int) -> int:
    """Returns the offset of the next line break, so that a comment stays with its line."""
    found = re.compile(r"[\r\n]").search(text, offset)
    return found.start() if found else len(text)


def _spelt(value: Any, like: _Node) -> str:
    """Returns a value on one line, in the quotes or the letter case of another."""
    style = getattr(like.event, "style", None)
    word = getattr(like.event, "value", None)
    if isinstance(value, bool) and word in ("True", "False"):
        return str(value)
    if isinstance(value, str) and value.isprintable() and style == "'":
        return "'{}'".format(value.replace("'", "''"))
    if isinstance(value, str) and value.isprintable() and style == '"':
        return '"{}"'.format(value.replace("\\", "\\\\").replace('"', '\\"'))
    return as_flow_yaml(value)


def _check_no_comments(written: str) -> None:
    if re.search(r"(^|\s)#", written):
        raise ValueError("the comments inside its present value would be lost")


def _overwritten(text: str, node: _Node, value: Any) -> str:
    """Returns the text with another value in a node's place. An anchor stays, and so does a tag that still fits."""
    start = node.event.start_mark.index
    prefix = _ANCHOR_AND_TAG.match(text, start, node.end)
    assert prefix
    if node.items:
        _check_no_comments(text[prefix.end() : node.end])
    kept = prefix[0]
    if _TYPE_OF_TAG.get(getattr(node.event, "tag", None) or "") is not type(value):
        kept = re.sub(r"(?<!\S)!\S* *", "", kept)
    head = text[:start] + kept
    if node.is_block and not head[_line_start(head, len(head)) :].strip():
        head += "  "  # a list may stand in its key's column, and no other value may
    elif prefix.end() == node.end and not head.endswith(" "):  # the value was left empty
        head += " "
    return head + _spelt(value, node) + text[node.end :]


def _with_entry(text: str, node: _Node, key: Any, value: Any, newline: str) -> str:
    """Returns the text with one more entry at the end of a mapping or a list that has some."""
    is_mapping = isinstance(node.event, yaml.MappingStartEvent)
    last = max(node.items.values(), key=lambda item: item.end)
    entry = as_flow_yaml({key: value})[1:-1] if is_mapping else _spelt(value, last)
    if not node.is_block:
        before = text[_line_start(text, last.entry_start) : last.entry_start]
        gap = " " if before.strip() or "#" in text[last.end : node.end] else newline + before
        return f"{text[: last.end]},{gap}{entry}{text[last.end :]}"
    start = last.entry_start if is_mapping else _dash_before(text, last)
    indent = " " * (start - _line_start(text, start))
    end = _line_end(text, last.end)
    return f"{text[:end]}{newline}{indent}{'' if is_mapping else '- '}{entry}{text[end:]}"


def _dash_before(text: str, item: _Node) -> int:
    return text.rindex("-", 0, item.entry_start)


def _without_entry(text: str, node: _Node, item: _Node) -> str:
    """Returns the text without the lines of one entry of a block. Comments on lines of their own stay."""
    start = item.entry_start if isinstance(node.event, yaml.MappingStartEvent) else _dash_before(text, item)
    line = _line_start(text, start)
    end = _line_end(text, item.end)
    if text[line:start].strip():  # it shares its line with the dash of a list around it
        return text[:start].rstrip(" ") + text[end:]
    if not line:
        return text[end:].lstrip("\r\n")
    return text[: line - 1].removesuffix("\r") + text[end:]


def _without_flow_entry(text: str, node: _Node, item: _Node) -> str:
    """Returns the text without one of several entries between brackets, and without one comma beside it."""
    _check_no_comments(text[node.event.end_mark.index : node.end])
    if earlier := [other.end for other in node.items.values() if other.end <= item.entry_start]:
        return text[: max(earlier)] + text[item.end :]
    following = min(other.entry_start for other in node.items.values() if other is not item)
    return text[: item.entry_start] + text[following:]


def set_value(text: str, data: Any, path: KeyPath, value: Any, newline: str) -> str:
    """Returns the text after one step towards having this value at the path.

    A mapping or a list whose keys or length differ gains or loses one entry, so that the others stay as written.

    Args:
        text: The YAML.
        data: What it holds.
        path: A path that the data has.
        value: Plain data, without tuples.
        newline: The file's line ending.

    Raises:
        ValueError: If that would lose a comment.
    """
    node = _root(text)
    for depth, key in enumerate(path):
        item = _item(node, key)
        if isinstance(node.event, yaml.AliasEvent):
            own = {key: replaced(data[key], path[depth + 1 :], value)}
            if not isinstance(data, dict):
                return _overwritten(text, node, list(replaced(data, path[depth:], value)))
            merge = f"{{<<: *{node.event.anchor}, {as_flow_yaml(own)[1:]}"
            assert node.event.start_mark
            return text[: node.event.start_mark.index] + merge + text[node.end :]
        if item is None:  # `<<` merges it in
            return _with_entry(text, node, key, replaced(data[key], path[depth + 1 :], value), newline)
        node = item
        data = data[key]

    is_same_kind = isinstance(value, dict) == isinstance(data, dict) and isinstance(value, dict | list)
    if node.items and is_same_kind and value:
        old, new = dict(children(data)), dict(children(value))
        if added := [key for key in new if key not in old]:
            return _with_entry(text, node, added[0], new[added[0]], newline)
        surplus = [item for key in old if key not in new and (item := _item(node, key))]
        if node.is_block and surplus:
            return _without_entry(text, node, surplus[-1])
        if surplus and len(node.items) > 1:
            return _without_flow_entry(text, node, surplus[-1])
    return _overwritten(text, node, value)
