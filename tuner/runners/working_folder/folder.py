"""The folder in which one attempt at a command runs: a copy of the frozen image of the user's folder."""

from __future__ import annotations

import os
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path

from tuner.runners.working_folder.copy_on_write import copied_on_write
from tuner.runners.working_folder.image import IMAGE, PROJECT_LINK, inside, is_managed

ABOVE = "_parent"  # stands for `..` among the files that are kept
MAX_WATCHED = 200_000  # entries behind each link, nearest first, which take a second or two to look at


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    """Yields what a folder holds at any depth, each folder before its content, without following links."""
    with os.scandir(folder) as listing:
        entries = list(listing)
    for entry in entries:
        yield entry
        if entry.is_dir(follow_symlinks=False):
            yield from _entries(Path(entry.path))


def _stamp(path: str | Path) -> tuple[int, int, int]:
    status = os.lstat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


def kept_name(path: str, working: Path) -> str:
    """Returns the name under which a file of a working folder, or of the folders above that, is kept."""
    return "/".join(ABOVE if part == ".." else part for part in Path(os.path.relpath(path, working)).parts)


def _is_incidental(name: str) -> bool:
    """Returns whether merely reading code or data leaves a file or a folder of this name."""
    return name == "__pycache__" or name.endswith(".lock")


def _changes_under(top: Path, since: int) -> Iterator[str | None]:
    """Looks at each entry under a path, and yields its path if it has changed since a time, or else None."""
    waiting = deque([top])
    while waiting:
        path = waiting.popleft()
        try:
            has_changed = path.stat().st_ctime_ns > since
            if not path.is_dir():
                yield str(path) if has_changed and path.is_file() else None
                continue
            if is_managed(path):
                continue
            with os.scandir(path) as listing:
                entries = list(listing)
            is_explained = False  # a folder changes with each entry that is added, and with each that is deleted
            for entry in entries:
                is_new = entry.stat(follow_symlinks=False).st_ctime_ns > since
                is_explained |= is_new
                if _is_incidental(entry.name):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(Path(entry.path))
                else:
                    yield entry.path if is_new else None
            yield str(path) if has_changed and not is_explained else None
        except OSError:  # it cannot be read, or the user's own link leads nowhere
            continue


class WorkingFolder:
    """Builds an attempt's own copy of the image, and afterwards tells what the attempt did to it.

    Args:
        scratch: The folder that holds the image.
        root: Where the copy goes.

    Attributes:
        path: The project's place in the copy, which is the command's working directory.
        root: The copy.
    """

    def __init__(self, scratch: Path, root: Path) -> None:
        self.root = root
        self._project = (scratch / PROJECT_LINK).readlink()
        self._frozen_at = (scratch / PROJECT_LINK).lstat().st_ctime_ns
        self._stamps: dict[str, tuple[int, int, int]] = {}
        self._shared: dict[str, Path] = {}  # where each link leads that leaves the copy
        self.path = inside(root, self._project)
        self._copy(scratch / IMAGE)

    def _copy(self, image: Path) -> None:
        for entry in _entries(image):
            place = f"{self.root}{entry.path.removeprefix(str(image))}"
            if entry.is_dir(follow_symlinks=False):
                os.mkdir(place)
                continue
            if not entry.is_symlink():
                shutil.copy2(entry.path, place)
            else:
                target = os.readlink(entry.path)
                os.symlink(target, place)
                if os.path.isabs(target):
                    self._shared[place] = Path(target)
                    os.utime(place, ns=(0, 0), follow_symlinks=False)
            self._stamps[place] = _stamp(place)

    def protecting_linked_files(self) -> AbstractContextManager[None]:
        """Returns a context in which a write to a linked file goes to a copy, where the system allows that."""
        above = self._project.parents
        files = {link: target for link, target in self._shared.items() if target.parent not in above}
        return copied_on_write({link: file for link, file in files.items() if os.path.isfile(file)}, self._make_own)

    def _make_own(self, link: str) -> None:
        if os.path.islink(link):
            os.replace(shutil.copy2(self._shared[link], self.root / ".tuner-copy"), link)
            self._stamps[link] = _stamp(link)

    def own_version(self, path: str) -> str | None:
        """Returns the copy's place for an absolute path in the user's folder, or None if it has no copy of that."""
        if not os.path.isabs(path):
            return None
        real = Path(os.path.realpath(path))
        place = inside(self.root, real)
        if real.is_relative_to(self._project) and place.exists() and place.resolve() == place:
            return str(place)
        return None

    def restore(self, kept: Path) -> None:
        """Puts back what an earlier attempt wrote."""
        if not kept.is_dir():
            return
        for entry in _entries(kept):
            if entry.is_dir(follow_symlinks=False):
                continue
            parts = [".." if part == ABOVE else part for part in Path(entry.path).relative_to(kept).parts]
            place = Path(os.path.normpath(self.path.joinpath(*parts)))
            if place.parent.resolve() != place.parent:  # the folder has since grown too large to be copied
                continue
            place.parent.mkdir(parents=True, exist_ok=True)
            place.unlink(missing_ok=True)
            shutil.copy2(entry.path, place, follow_symlinks=False)

    def keep(self, kept: Path) -> None:
        """Moves the files that are new or have changed into a folder, in place of what that held."""
        shutil.rmtree(kept, ignore_errors=True)
        for entry in _entries(self.root):
            is_file_or_link = entry.is_symlink() or entry.is_file()
            if not is_file_or_link or self._stamps.get(entry.path) == _stamp(entry.path):
                continue
            place = self._place_among(kept, entry.path)
            if "__pycache__" in place.relative_to(kept).parts:
                continue
            place.parent.mkdir(parents=True, exist_ok=True)
            if entry.is_symlink() and Path(target := os.readlink(entry.path)).is_relative_to(self.root):
                place.symlink_to(os.path.relpath(self._place_among(kept, target), place.parent))
            else:
                shutil.move(entry.path, place)

    def _place_among(self, kept: Path, path: str) -> Path:
        return kept / kept_name(path, self.path)

    def changed_shared_path(self) -> str | None:
        """Returns a path that the attempt shared with the user and that has changed since the freeze, if any has.

        Following a link sets its time of access. So only what the attempt has used is looked at, and the user's other
        work stops no search. Where the disk keeps no such times, all that is linked within the project is looked at.
        """
        knows_use = self._records_access()
        for link, target in self._shared.items():
            if not os.path.islink(link):
                continue  # the attempt has put a file of its own there
            was_used = os.lstat(link).st_atime_ns > 0 if knows_use else target.is_relative_to(self._project)
            if was_used and not _is_incidental(target.name):
                changes = islice(_changes_under(target, self._frozen_at), MAX_WATCHED)
                if changed := next(filter(None, changes), None):
                    return changed
        return None

    def _records_access(self) -> bool:
        probe = self.root / ".tuner-probe"
        probe.symlink_to(".")
        os.utime(probe, ns=(0, 0), follow_symlinks=False)
        probe.stat()
        was_recorded = probe.lstat().st_atime_ns > 0
        probe.unlink()
        return was_recorded
