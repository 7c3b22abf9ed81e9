"""Keeps a page's data in named parts, so that an update has to send only the parts that changed."""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

Parts = dict[str, Any]

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class LazyPart(NamedTuple):
    """A part that a feed builds again only when its stamp has changed."""

    stamp: object
    build: Callable[[], Any]


def built(parts: Parts) -> Parts:
    """Returns the parts as plain data."""
    return {name: part.build() if isinstance(part, LazyPart) else part for name, part in parts.items()}


class Feed:
    """The parts of one page, each with the version at which it last changed.

    Example:
        >>> feed = Feed()
        >>> feed.update({"a": 1, "b": 2})
        >>> cursor = json.loads(feed.since(""))["cursor"]
        >>> feed.update({"a": 1, "c": 3})
        >>> json.loads(feed.since(cursor))["parts"]
        {'b': None, 'c': 3}
    """

    def __init__(self) -> None:
        self._id = uuid.uuid4().hex[:8]  # a cursor may be from another feed, as after a restart of the server
        self._version = 0
        self._parts: dict[str, tuple[int, str]] = {}  # the version and the JSON
        self._stamps: dict[str, object] = {}  # of those that were lazy

    def update(self, parts: Parts) -> None:
        """Replaces the parts. One that is gone becomes null."""
        self._version += 1
        earlier, self._stamps = self._stamps, {}  # so that none outlives an update that fails halfway
        stamps = {name: part.stamp for name, part in parts.items() if isinstance(part, LazyPart)}
        for name, part in (dict.fromkeys(self._parts) | parts).items():
            if name in stamps and name in earlier and stamps[name] == earlier[name]:
                continue
            text = _encode(part.build() if isinstance(part, LazyPart) else part)
            if name not in self._parts or self._parts[name][1] != text:
                self._parts[name] = self._version, text
        self._stamps = stamps

    def since(self, cursor: str) -> str:
        """Returns JSON with the `parts` that changed after the cursor, the next `cursor`, and whether it `is_whole`."""
        feed_id, _, version = cursor.partition("-")
        is_whole = feed_id != self._id or not version.isdecimal()
        seen = 0 if is_whole else int(version)
        parts = ",".join(f"{_encode(name)}:{text}" for name, (at, text) in self._parts.items() if at > seen)
        return f'{{"cursor":"{self._id}-{self._version}","is_whole":{_encode(is_whole)},"parts":{{{parts}}}}}'
