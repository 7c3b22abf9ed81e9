"""Notices a trial that writes a file in its working folder and reads it in the user's, or the other way round.

A relative path leads to the trial's copy, and one made from `__file__` to the original, so such a read is stale. Only
what the trial itself is seen to do counts, since the user may edit the original at any time.
"""

from __future__ import annotations

import filecmp
import functools
import math
import os
import re
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from tuner.runners.working_folder.changes import CLOCK_TICK_NS, stamp_of
from tuner.runners.working_folder.copy import ImageCopy
from tuner.runners.working_folder.image import Image

FIX = (
    "A relative path leads to the trial's own copy of your folder, and an absolute one, as from __file__, to your "
    "folder itself. Use only one of the two kinds of path for this file"
)
_EVENTS = {"open", "os.rename", "os.system", "subprocess.Popen"}
_BETWEEN_PATHS = re.compile(r"""[\s="';<>]+""")  # in `--out=PATH`, or in a line for a shell

_watches: list[MixedPaths] = []
_thread = threading.local()


@contextmanager
def unwatched() -> Iterator[None]:
    """Keeps what this thread does within the block from counting as the trial's."""
    was_unwatched = getattr(_thread, "is_unwatched", False)
    _thread.is_unwatched = True
    try:
        yield
    finally:
        _thread.is_unwatched = was_unwatched


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and _watches and not getattr(_thread, "is_unwatched", False):
        with unwatched(), suppress(OSError, TypeError, ValueError):  # a descriptor, or a path that the call will refuse
            _watches[-1].on_event(event, arguments)


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_audit)  # which can never be removed


@contextmanager
def _torch_save_audited() -> Iterator[None]:
    """`torch.save` opens its file in C++, which raises no audit event."""
    torch: Any = sys.modules.get("torch")
    if torch is None:
        yield
        return
    save = torch.save

    @functools.wraps(save, assigned=("__name__", "__qualname__", "__doc__"))
    def audited(obj: Any, f: Any, *arguments: Any, **options: Any) -> Any:
        _audit("open", (f, "w", os.O_WRONLY))
        return save(obj, f, *arguments, **options)

    audited.__module__ = "torch"  # under which a pickle finds it
    torch.save = audited
    try:
        yield
    finally:
        if torch.save is audited:
            torch.save = save


@dataclass
class _Visit:
    """The time, in nanoseconds, for which a child process had been sent into the user's folder."""

    start: float
    end: float = math.inf

    def finish(self) -> None:
        self.end = time.time_ns()


class MixedPaths:
    """Watches one attempt of a function or a task, through Python's audit events.

    A file goes by its name in the image, under which both its original and its copy are found.

    Args:
        image: What was frozen.
        copy: The attempt's copy of it.

    Attributes:
        problem: Says which file the attempt has read under the wrong one of its two paths, if any.
    """

    def __init__(self, image: Image, copy: ImageCopy) -> None:
        self.problem: str | None = None
        self._image = image
        self._copy = copy
        self._written_originals: set[str] = set()
        self._visits: list[_Visit] = []
        self._locate_folder = functools.cache(self._locate_uncached)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watches the block. If that misses a file which the other kind of path would find, its error says so."""
        _install_hook()
        _watches.append(self)
        try:
            with _torch_save_audited():
                yield
        except FileNotFoundError as error:
            with suppress(OSError, TypeError, ValueError):
                self._explain(error)
            raise
        finally:
            _watches.remove(self)

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Takes one of the audit events."""
        if event == "open":
            path, _, flags = arguments
            if not flags & (os.O_WRONLY | os.O_TRUNC):
                self._on_read(path)
            if flags & (os.O_WRONLY | os.O_RDWR):
                self._on_write(path)
        elif event == "os.rename":
            self._on_write(arguments[1])
        elif event == "os.system":
            self._on_process(arguments, ".")
        elif visit := self._on_process(arguments[1], arguments[2] or "."):
            popen = sys._getframe(2).f_locals.get("self")  # which `subprocess.run` drops as the process ends
            weakref.finalize(popen, visit.finish)

    def _on_write(self, path: Any) -> None:
        name, is_copy = self._locate(path)
        if name and not is_copy:
            self._written_originals.add(name)

    def _on_process(self, command: Any, folder: Any) -> _Visit | None:
        """Takes each path in a command as read. Returns a visit if one, or the folder, is in the user's project."""
        words = list(map(os.fsdecode, command))
        words += [part for word in words for part in _BETWEEN_PATHS.split(word)]
        paths = {os.path.abspath(os.path.join(os.fsdecode(folder), word)) for word in [".", *words]}
        names = Counter(self._locate(path)[0] for path in paths)
        for path in paths:
            if names[self._locate(path)[0]] == 1:  # a command with both paths of a file copies or compares them
                with suppress(OSError):  # the word is no path
                    self._on_read(path)
        if not any(map(self._is_in_project, paths)):
            return None
        self._visits.append(_Visit(time.time_ns() - CLOCK_TICK_NS))
        return self._visits[-1]

    def _is_in_project(self, path: str) -> bool:
        name, is_copy = self._locate(path)
        return bool(name) and not is_copy and f"/{name}/".startswith(f"{self._image.project}/")

    def _on_read(self, path: Any) -> None:
        name, is_copy = self._locate(path)
        if not name or self.problem:
            return
        other_written_at = self._written_at(name, is_copy=not is_copy)
        if not other_written_at or other_written_at <= self._written_at(name, is_copy=is_copy):
            return
        own = self._path(name, is_copy=is_copy)
        other = self._path(name, is_copy=not is_copy)
        if os.path.isfile(other) and not (os.path.exists(own) and filecmp.cmp(own, other)):
            places = ("its working folder", "your folder")
            self.problem = (
                f"a trial wrote {os.path.relpath(f'/{name}', self._image.project)} in {places[is_copy]} and read it in "
                f"{places[not is_copy]}, so it did not read what it wrote. {FIX}"
            )

    def _written_at(self, name: str, *, is_copy: bool) -> int:
        """Returns when the trial last wrote the copy or the original of a file, or 0 if it is not known to have."""
        if not is_copy and not self._visits and name not in self._written_originals:
            return 0
        try:
            status = os.lstat(self._path(name, is_copy=is_copy))
        except OSError:
            return 0
        if is_copy:
            is_written = stamp_of(status) != self._image.listing.get(name)
        else:
            was_visited = any(visit.start <= status.st_ctime_ns <= visit.end for visit in self._visits)
            is_written = was_visited or name in self._written_originals
        return status.st_ctime_ns if is_written else 0

    def _explain(self, error: FileNotFoundError) -> None:
        name, is_copy = self._locate(error.filename)
        if not name or name in self._image.listing:  # then the trial has deleted it
            return
        missing = name  # or the first of its folders that is missing
        while not os.path.exists(self._path(os.path.dirname(missing), is_copy=is_copy)):
            missing = os.path.dirname(missing)
        if os.path.exists(self._path(missing, is_copy=not is_copy)):
            shown = os.path.relpath(f"/{missing}", self._image.project)
            place = "your folder" if is_copy else "the trial's working folder"
            error.strerror = f"{error.strerror} ({shown} is only in {place}. {FIX})"

    def _path(self, name: str, *, is_copy: bool) -> str:
        return f"{self._copy.root}/{name}" if is_copy else f"/{name}"

    def _locate(self, path: Any) -> tuple[str | None, bool]:
        """Returns a path's name, or None if both kinds of path lead to one file, and whether it is in the copy."""
        folder, file = os.path.split(os.path.abspath(os.fsdecode(path)))
        folder_name, is_copy = self._locate_folder(folder)
        name = None if folder_name is None else os.path.join(folder_name, file)
        return None if name in self._image.links else name, is_copy

    def _locate_uncached(self, folder: str) -> tuple[str | None, bool]:
        real = os.path.realpath(folder)
        name = real.removeprefix(str(self._copy.root))
        parts = name.split("/")[1:]
        # Following one of the image's links would also mark it as used by the trial.
        is_linked = any("/".join(parts[:end]) in self._image.links for end in range(1, len(parts) + 1))
        return None if is_linked or "__pycache__" in parts else "/".join(parts), name != real
