"""Lists a folder in a way that shows what has changed in it, and costs nothing while nothing does."""

from __future__ import annotations

import ctypes
import io
import os
import stat
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

CLOCK_TICK_NS = 20_000_000  # two writes within this may give a file the same time
IN_ANY_CHANGE = 0x3CE  # inotify's MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE and DELETE
IN_WRITING = 0x102  # MODIFY and CREATE
IN_NO_LONGER_WRITING = 0x248  # CLOSE_WRITE, MOVED_FROM and DELETE
IN_Q_OVERFLOW = 0x4000
REMOVED = (FileNotFoundError, NotADirectoryError)  # a trial goes on working while its folder is listed
_EVENT = struct.Struct("iIII")  # the watch, the mask, a cookie, and the length of the name that follows


class Stamp(NamedTuple):
    """What tells two versions of a file or a link apart. All folders have the same.

    Unlike a `FileStamp` it has no inode, so that a file and its copy by `shutil.copy2` have the same.
    """

    mode: int
    size: int = 0
    mtime_ns: int = 0


FOLDER = Stamp(stat.S_IFDIR)
Listing = dict[str, Stamp]  # by relative path, with each folder before its content


def stamp_of(status: os.stat_result) -> Stamp:
    """Returns the stamp in a result of `lstat`."""
    return FOLDER if stat.S_ISDIR(status.st_mode) else Stamp(status.st_mode, status.st_size, status.st_mtime_ns)


def differing(old: Listing, new: Listing) -> list[str]:
    """Returns the names that were added, changed or removed, with each folder before its content."""
    names = [name for name, stamp in new.items() if stamp != old.get(name)]
    if len(old) + sum(name not in old for name in names) != len(new):
        names += old.keys() - new.keys()
    return sorted(names)


def _make_accessible(folder: str, mode: int) -> None:
    if ~mode & stat.S_IRWXU:  # as an archive may leave it; it could never be emptied
        os.chmod(folder, mode | stat.S_IRWXU)


def listing_of(root: Path, before_listing: Callable[[str], None] = lambda prefix: None, start: str = "") -> Listing:
    """Returns what a folder holds at any depth, without following links. `start`, like "logs/", limits it to a part."""
    listing = {}
    prefixes = [start]
    for prefix in prefixes:
        before_listing(prefix)
        with suppress(*REMOVED if prefix else ()), os.scandir(f"{root}/{prefix}") as entries:
            for entry in entries:
                with suppress(*REMOVED):
                    status = entry.stat(follow_symlinks=False)
                    listing[prefix + entry.name] = stamp_of(status)
                    if stat.S_ISDIR(status.st_mode):
                        prefixes.append(f"{prefix}{entry.name}/")
                        _make_accessible(entry.path, status.st_mode)
    return listing


class WatchedFolder:
    """Lists one folder, and reads again only what Linux's inotify has seen change. Elsewhere it reads it all."""

    def __init__(self) -> None:
        self._listing: Listing | None = None
        self._prefixes: dict[int, str] = {}  # of each watched folder
        self._being_written: set[str] = set()  # a write to a mapped file raises no event until it is closed
        self._events = None
        if sys.platform == "linux":
            self._libc = ctypes.CDLL(None)
            if (descriptor := self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) >= 0:
                self._events = os.fdopen(descriptor, "rb", buffering=0)

    def listing(self, root: Path) -> Listing:
        """Returns the same object as before if nothing has changed. `root` is the folder's present name."""
        names = self._changed_names()
        earlier = self._listing
        self._listing = None  # or an error would leave the old one, with its events gone
        if names is None or earlier is None:
            self._listing = listing_of(root, partial(self._watch, root))
        else:
            self._listing = self._updated(earlier, root, names | self._being_written) if names else earlier
        return self._listing

    def close(self) -> None:
        """Stops watching."""
        if self._events:
            self._events.close()
            self._events = None

    def _changed_names(self) -> set[str] | None:
        """Returns the entries that have had events since the last call, or None if any may have changed."""
        names = set()
        has_lost_events = False
        while self._events and (events := self._events.read(io.DEFAULT_BUFFER_SIZE)):
            end = 0
            while end < len(events):
                watch, mask, _, length = _EVENT.unpack_from(events, end)
                end += _EVENT.size + length
                has_lost_events |= bool(mask & IN_Q_OVERFLOW)
                if length:  # or it is about the watched folder itself, of which its parent tells too
                    name = self._prefixes[watch] + os.fsdecode(events[end - length : end].rstrip(b"\0"))
                    names.add(name)
                    if mask & IN_WRITING:
                        self._being_written.add(name)
                    elif mask & IN_NO_LONGER_WRITING:
                        self._being_written.discard(name)
        return None if has_lost_events or not self._events else names

    def _updated(self, earlier: Listing, root: Path, names: set[str]) -> Listing:
        """Returns a listing in which these entries, and all under them, have been read again."""
        listing = earlier.copy()
        if folders := tuple(f"{name}/" for name in names if earlier.get(name) == FOLDER):
            listing = {name: stamp for name, stamp in earlier.items() if not name.startswith(folders)}
        for name in names:
            listing.pop(name, None)
        for name in sorted(names):
            parent = os.path.dirname(name)
            if name not in listing and (not parent or listing.get(parent) == FOLDER):
                with suppress(*REMOVED):
                    status = os.lstat(f"{root}/{name}")
                    listing[name] = stamp_of(status)
                    if listing[name] == FOLDER:
                        _make_accessible(f"{root}/{name}", status.st_mode)
                        listing |= listing_of(root, partial(self._watch, root), f"{name}/")
        self._being_written = {name for name in self._being_written if stat.S_ISREG(listing.get(name, FOLDER).mode)}
        return listing

    def _watch(self, root: Path, prefix: str) -> None:
        if self._events:
            watch = self._libc.inotify_add_watch(self._events.fileno(), os.fsencode(root / prefix), IN_ANY_CHANGE)
            self._prefixes[watch] = prefix
            if watch < 0 and os.path.isdir(root / prefix):
                self.close()  # the user has run out of watches
