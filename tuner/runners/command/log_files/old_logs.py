"""Knows the logs that were in a command's folders before it started, so that their rows do not count as its own."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from tuner.core.files import FileStamp, file_stamp
from tuner.runners.command.log_files.rows import MetricMatcher
from tuner.runners.command.log_files.text_file import COMPARED_BYTES, TextFile

TIMESTAMP_SECONDS = 2  # the coarsest that a file system keeps


class _OldFile(NamedTuple):
    """What one version of a file holds."""

    relative: str  # its path within its folder, since each trial's copy of the project has another name
    stamp: FileStamp
    changed_ns: int  # tells it from a later file that was given the same inode and times
    reader: TextFile | None  # which has got to its end. An event file has none
    ends: bytes | None  # if it is a log


def is_event_file(name: str) -> bool:
    """Returns whether a file has a name that TensorBoard would read."""
    return "tfevents" in name


def _ends(path: str, size: int) -> bytes:
    with open(path, "rb") as file:
        head = file.read(COMPARED_BYTES)
        file.seek(max(0, size - COMPARED_BYTES))
        return head + file.read(COMPARED_BYTES)


def _read(path: str, relative: str, status: os.stat_result, objective: MetricMatcher) -> _OldFile:
    reader = None
    if not is_event_file(os.path.basename(path)):
        reader = TextFile(path, relative, objective, {})
        reader.skip_present_rows()
    ends = _ends(path, status.st_size) if reader is None or reader.is_log else None
    return _OldFile(relative, file_stamp(status), status.st_ctime_ns, reader, ends)


class OldLogs:
    """Remembers the files that may be logs. A worker keeps one, so that it reads the project's own only once."""

    def __init__(self) -> None:
        self._began = 0.0
        self._files: dict[str, _OldFile] = {}  # by path
        self._ends_by_size: dict[int, set[bytes]] = {}

    def note(self, paths: Iterable[tuple[str, str]], objective: MetricMatcher) -> None:
        """Takes the path and the relative path of each file that is there just before a command starts."""
        self._began = time.monotonic()
        earlier = {file.relative: file for file in self._files.values()}
        self._files = {}
        self._ends_by_size = {}
        for path, relative in paths:
            with suppress(OSError):
                status = os.lstat(path)
                file = earlier.get(relative)
                if not file or (file.stamp, file.changed_ns) != (file_stamp(status), status.st_ctime_ns):
                    file = _read(path, relative, status, objective)
                self._files[path] = file
                if file.ends is not None:
                    self._ends_by_size.setdefault(status.st_size, set()).add(file.ends)

    def __contains__(self, path: str) -> bool:
        return path in self._files

    def take_if_changed(self, path: str) -> TextFile | None:
        """Returns what has read an old text file, and forgets the file, once the command has written to it.

        It returns none for a file that another old log has replaced, such as a backup. That one counts as new.
        """
        if file_stamp(os.lstat(path)) == self._files[path].stamp:
            return None
        is_replaced = self.has_copy_at(path, unless=self._files[path].ends)
        file = self._files.pop(path)
        return None if is_replaced else file.reader

    def has_copy_at(self, path: str, unless: bytes | None = None) -> bool:
        """Returns whether a file has kept a time from before the command, or has an old log's content.

        Args:
            path: A file that the command has made or changed.
            unless: The ends of its own earlier content, which a script may well write again.
        """
        status = os.lstat(path)
        # Both times are the file system's, whose clock may differ from ours.
        if status.st_ctime - status.st_mtime > time.monotonic() - self._began + TIMESTAMP_SECONDS:
            return True
        known = self._ends_by_size.get(status.st_size)
        return known is not None and _ends(path, status.st_size) in known - {unless}
