"""Keeps a page's data in named parts, so that an update has to send only the parts that changed."""

from __future__ import annotations

import json
import uuid
from typing import Any

Parts = dict[str, Any]

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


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

    def update(self, parts: Parts) -> None:
        """Replaces the parts. One that is gone becomes null."""
        self._version += 1
        for name, part in (dict.fromkeys(self._parts) | parts).items():
            text = _encode(part)
            if name not in self._parts or self._parts[name][1] != text:
                self._parts[name] = self._version, text

    def since(self, cursor: str) -> str:
        """Returns JSON with the `parts` that changed after the cursor, the next `cursor`, and whether it `is_whole`."""
        feed_id, _, version = cursor.partition("-")
        is_whole = feed_id != self._id or not version.isdecimal()
        seen = 0 if is_whole else int(version)
        parts = ",".join(f"{_encode(name)}:{text}" for name, (at, text) in self._parts.items() if at > seen)
        return f'{{"cursor":"{self._id}-{self._version}","is_whole":{_encode(is_whole)},"parts":{{{parts}}}}}'
