"""A copy of the image that is made once, and put back as it was after each trial that has changed it."""

from __future__ import annotations

import gc
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

import psutil

from tuner.runners.working_folder.changes import FOLDER, Listing, WatchedFolder, differing, listing_of
from tuner.runners.working_folder.image import Image


def copy_file(source: str | Path, place: str | Path) -> None:
    """Copies a file or a link with its stamp, and in one step replaces whatever was there."""
    part = f"{place}.tuner-part{os.getpid()}"
    try:
        os.replace(shutil.copy2(source, part, follow_symlinks=False), place)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(part)


def _cut_back(descriptors: list[int], size: int) -> None:
    """Shortens an open log, so that each trial keeps its own lines of it."""
    for descriptor in descriptors:
        with suppress(OSError):  # a thread has just closed it
            os.ftruncate(descriptor, size)
            os.lseek(descriptor, size, os.SEEK_SET)


class ImageCopy:
    """One worker's copy of the image.

    Args:
        image: What to copy.
        home: A folder of the worker's own.

    Attributes:
        root: The copy, under its present name.
        first_root: Its name between trials, which always leads to it.
    """

    def __init__(self, image: Image, home: Path) -> None:
        self.root = self.first_root = home / "root"
        self._image = image
        self._lasting = home / "lasting"  # lies over the image
        self._watched = WatchedFolder()
        self._when_clean: Listing | None = None
        self.root.mkdir()
        self._lasting.mkdir()
        self.reset()

    def listing(self) -> Listing:
        """Returns what the copy holds. This is the same object for as long as nothing changes."""
        return self._watched.listing(self.root)

    def close(self) -> None:
        self._watched.close()

    def rename(self, root: Path) -> None:
        """Moves the copy, and leaves a link behind for code that has remembered an absolute path."""
        if root == self.root:
            return
        with suppress(FileNotFoundError):
            os.unlink(root)
        os.rename(self.root, root)
        os.symlink(root, self.root)
        self.root = root

    def give_way_to(self, other: Path) -> None:
        """Makes this a link to the copy of another worker, which alone is to reset it."""
        self.root.rename(self.root.with_name("unused"))  # a pool that the import has started may still be in there
        self.root.symlink_to(other)
        self.close()

    def make_lasting(self, before: Listing) -> None:
        """Has every reset from now on put back what has been written since an earlier listing."""
        for name, stamp in self.listing().items():
            if stamp == before.get(name):
                continue
            place = self._lasting / name
            place.parent.mkdir(parents=True, exist_ok=True)
            if stamp == FOLDER:
                place.mkdir(exist_ok=True)
            elif stat.S_ISREG(stamp.mode) or stat.S_ISLNK(stamp.mode):
                with suppress(FileNotFoundError):  # it was another rank's temporary file
                    copy_file(self.root / name, place)

    def is_lasting(self, name: str) -> bool:
        """Returns whether `make_lasting` has taken this entry."""
        return os.path.lexists(self._lasting / name)

    def open_files(self) -> dict[str, list[int]]:
        """Returns the files that this process is still writing to. A log, which is never read, has its descriptors."""
        if self.listing() is self._when_clean or not self._open_files():
            return {}
        gc.collect()  # which closes those of the trial's own objects
        return self._open_files()

    def reset(self) -> None:
        """Undoes every change, except to a file that is still open: a library's database, or a logger's file."""
        held = self.open_files()
        now = self.listing()
        if now is self._when_clean:
            return
        lasting = listing_of(self._lasting)
        wanted = self._image.listing | lasting
        names = differing(wanted, now)
        for name in reversed(names):
            if name in held:
                _cut_back(held[name], wanted[name].size if name in wanted else 0)
            elif name in now:
                self._remove(name, is_folder=now[name] == FOLDER)
        for name in names:
            if name in wanted and name not in held:
                self._put_back(self._lasting if name in lasting else self._image.root, name, wanted)
        self._when_clean = None if held else self.listing()

    def _open_files(self) -> dict[str, list[int]]:
        prefix = f"{self.root}/"
        held: dict[str, list[int]] = {}
        for file in psutil.Process().open_files():
            mode = getattr(file, "mode", "r")  # Linux gives it
            if file.path.startswith(prefix) and mode != "r":
                descriptors = held.setdefault(file.path.removeprefix(prefix), [])
                if mode != "r+":
                    descriptors.append(file.fd)
        return held

    def _remove(self, name: str, *, is_folder: bool) -> None:
        if is_folder:
            with suppress(OSError):  # it holds an open file
                os.rmdir(self.root / name)
        else:
            (self.root / name).unlink(missing_ok=True)

    def _put_back(self, source: Path, name: str, wanted: Listing) -> None:
        place = f"{self.root}/{name}"
        if wanted[name] == FOLDER:
            os.mkdir(place)
        elif stat.S_ISLNK(wanted[name].mode):
            os.symlink(os.readlink(f"{source}/{name}"), place)
            os.utime(place, ns=(0, wanted[name].mtime_ns), follow_symlinks=False)  # so that its first use shows
        else:
            shutil.copy2(f"{source}/{name}", place)
