"""Counts the saves of a script that is too fast for each to be seen. It uses Linux's inotify."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
import threading
from collections import Counter
from contextlib import suppress

from tuner.runners.command.models.kinds import family_of

IN_CLOSE_WRITE = 0x08
IN_OPEN = 0x20  # only keeps the kernel from merging successive closings into one event
IN_MOVED_TO = 0x80
EVENT = struct.Struct("iIII")  # the watch, the kind, a cookie, and the length of the name that follows
MAX_FOLDERS = 50


class WriteCounter:
    """Counts how often each family of files is written, in the folders that it is given. Elsewhere it counts none."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._folders: dict[int, str] = {}  # by watch
        self._counts: Counter[str] = Counter()
        self._descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if sys.platform == "linux" else -1

    def watch(self, folder: str) -> None:
        """Counts in this folder from now on."""
        if self._descriptor >= 0 and len(self._folders) < MAX_FOLDERS:
            kinds = IN_CLOSE_WRITE | IN_OPEN | IN_MOVED_TO
            self._folders[self._libc.inotify_add_watch(self._descriptor, os.fsencode(folder), kinds)] = folder

    def count(self, path: str) -> int:
        """Returns how often the family of this file has been written so far."""
        with suppress(BlockingIOError):
            while self._descriptor >= 0:
                self._take(os.read(self._descriptor, 1 << 16))
        return self._counts[family_of(path)]

    def close(self) -> None:
        if self._descriptor >= 0:
            # The kernel makes this wait for some 10 ms, which every trial would pay.
            threading.Thread(target=os.close, args=[self._descriptor], daemon=True).start()

    def _take(self, events: bytes) -> None:
        offset = 0
        while offset < len(events):
            watch, kind, _, length = EVENT.unpack_from(events, offset)
            offset += EVENT.size + length
            if kind & (IN_CLOSE_WRITE | IN_MOVED_TO):
                name = os.fsdecode(events[offset - length : offset].rstrip(b"\0"))
                self._counts[family_of(f"{self._folders[watch]}/{name}")] += 1
