"""Lists a folder in a way that shows what has changed in it, and costs nothing while nothing does."""

from __future__ import annotations

import ctypes
import io
import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

CLOCK_TICK_NS = 20_000_000  # two writes within this may give a file the same time
IN_ANY_CHANGE = 0x3CE  # inotify's MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE and DELETE


class Stamp(NamedTuple):
    """What tells two versions of a file or a link apart. `shutil.copy2` preserves it, and all folders have the same."""

    mode: int
    size: int = 0
    mtime_ns: int = 0


FOLDER = Stamp(stat.S_IFDIR)
Listing = dict[str, Stamp]  # by relative path, with each folder before its content


def stamp_of(status: os.stat_result) -> Stamp:
    """Returns the stamp in a result of `lstat`."""
    return FOLDER if stat.S_ISDIR(status.st_mode) else Stamp(status.st_mode, status.st_size, status.st_mtime_ns)


def listing_of(root: Path, before_listing: Callable[[str], None] = lambda folder: None) -> Listing:
    """Returns what a folder holds at any depth, without following links."""
    listing = {}
    prefixes = [""]
    for prefix in prefixes:
        before_listing(f"{root}/{prefix}")
        with os.scandir(f"{root}/{prefix}") as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # a thread or a process of the trial has just removed it
                    status = entry.stat(follow_symlinks=False)
                    listing[prefix + entry.name] = stamp_of(status)
                    if stat.S_ISDIR(status.st_mode):
                        prefixes.append(f"{prefix}{entry.name}/")
                        if ~status.st_mode & stat.S_IRWXU:  # as an archive may leave it; it could never be emptied
                            os.chmod(entry.path, status.st_mode | stat.S_IRWXU)
    return listing


class WatchedFolder:
    """Lists one folder, and reads it again only if Linux's inotify has seen a change. Elsewhere it always does."""

    def __init__(self) -> None:
        self._listing: Listing | None = None
        self._events = None
        if sys.platform == "linux":
            self._libc = ctypes.CDLL(None)
            if (descriptor := self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) >= 0:
                self._events = os.fdopen(descriptor, "rb", buffering=0)

    def listing(self, root: Path) -> Listing:
        """Returns the same object as before if nothing has changed. `root` is the folder's present name."""
        if self._may_have_changed() or self._listing is None:
            self._listing = None  # or an error would leave the old one, with its events gone
            self._listing = listing_of(root, self._watch)
        return self._listing

    def close(self) -> None:
        """Stops watching."""
        if self._events:
            self._events.close()
            self._events = None

    def _may_have_changed(self) -> bool:
        has_events = False
        while self._events and self._events.read(io.DEFAULT_BUFFER_SIZE):  # `readall` may ask for less than one event
            has_events = True
        return has_events or not self._events

    def _watch(self, folder: str) -> None:
        if self._events and self._libc.inotify_add_watch(self._events.fileno(), os.fsencode(folder), IN_ANY_CHANGE) < 0:
            self.close()  # the user has run out of watches
