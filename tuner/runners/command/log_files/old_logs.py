"""Recognises copies of logs from before the command, such as those in a script's backup of its own folder."""

from __future__ import annotations

import os
import time

COMPARED_BYTES = 4096  # at each end of a file
TIMESTAMP_SECONDS = 2  # the coarsest that a file system keeps


def _ends(path: str, size: int) -> bytes:
    with open(path, "rb") as file:
        head = file.read(COMPARED_BYTES)
        file.seek(max(0, size - COMPARED_BYTES))
        return head + file.read(COMPARED_BYTES)


class OldLogs:
    """Remembers the logs that were there before the command. Make it just before the command starts."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._ends_by_size: dict[int, set[bytes]] = {}

    def add(self, path: str) -> None:
        """Remembers a log."""
        size = os.lstat(path).st_size
        self._ends_by_size.setdefault(size, set()).add(_ends(path, size))

    def has_copy_at(self, path: str) -> bool:
        """Returns whether a new file has kept a time from before the command, or has an old log's content."""
        status = os.lstat(path)
        # Both times are the file system's, whose clock may differ from ours.
        if status.st_ctime - status.st_mtime > time.monotonic() - self._began + TIMESTAMP_SECONDS:
            return True
        known = self._ends_by_size.get(status.st_size)
        return known is not None and _ends(path, status.st_size) in known
