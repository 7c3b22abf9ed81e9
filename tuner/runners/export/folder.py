"""Replaces the export in a folder that may also hold the user's files.

An export lists its files with their digests in its manifest. A file is the export's own only while it matches that
list, and no other file is ever overwritten or deleted.
"""

from __future__ import annotations

import ctypes
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from tuner.errors import InputError

MANIFEST = "tuner-export.json"
SCRATCH = ".tuner-export"


def _leaves(folder: Path) -> Iterator[str]:
    """Yields the relative path of each file, link and empty folder, without following links."""
    for entry in folder.iterdir():
        if entry.is_symlink() or not entry.is_dir() or not any(entry.iterdir()):
            yield entry.name
        else:
            yield from (f"{entry.name}/{name}" for name in _leaves(entry))


def _digest(path: Path) -> str | None:
    """Returns a text that changes with the content, or None if there is no file, link or folder."""
    if path.is_symlink():
        return f"link:{os.readlink(path)}"
    if path.is_file():
        with path.open("rb") as stream:
            return f"sha256:{hashlib.file_digest(stream, 'sha256').hexdigest()}"
    return "folder" if path.is_dir() else None


def _listed(folder: Path) -> dict[str, str]:
    """Returns the digest of each file that the folder's manifest names, the manifest last, if it has a readable one."""
    try:
        files = dict(json.loads((folder / MANIFEST).read_bytes())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    inside = {name: digest for name, digest in files.items() if not os.path.isabs(name) and ".." not in name.split("/")}
    return inside | {MANIFEST: str(_digest(folder / MANIFEST))}


def _obstacle(folder: Path, name: str) -> str | None:
    """Returns the path of a file or a link that stands where this name needs a folder."""
    for parent in reversed(Path(name).parents[:-1]):
        if (folder / parent).is_symlink() or ((folder / parent).exists() and not (folder / parent).is_dir()):
            return str(parent)
    return None


def _matches(folder: Path, name: str, digest: str) -> bool:
    return not _obstacle(folder, name) and _digest(folder / name) == digest


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_empty_parents(folder: Path, name: str) -> None:
    for parent in Path(name).parents[:-1]:
        with suppress(OSError):
            (folder / parent).rmdir()


def _move(name: str, source: Path, target: Path) -> None:
    """Moves a leaf from one folder to another."""
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    (source / name).rename(target / name)
    _remove_empty_parents(source, name)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, and returns whether the system could. Python has no call for this."""
    at_working_folder, rename_exchange = -100, 2
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return not renameat2(at_working_folder, bytes(first), at_working_folder, bytes(second), rename_exchange)


class ExportFolder:
    """Builds an export out of sight, and then puts it in the place of the folder's earlier one.

    A folder with nothing else in it is replaced in one step. In any other, all the old files leave before a new one
    arrives, and the manifest is there only while the export is whole. If that fails or is killed half-way, it is undone
    at once or by the next export.

    Args:
        folder: Where the export goes. It need not exist.
    """

    def __init__(self, folder: Path) -> None:
        self._given = folder
        self._folder = folder.resolve()
        self._inside = self._folder / SCRATCH
        self._beside = self._folder.parent / f".{self._folder.name}{SCRATCH}"

    @contextmanager
    def replacing(self, statement: Mapping[str, Any]) -> Iterator[Path]:
        """Yields an empty folder to fill. Its files are exported when the block ends, with the statement as manifest.

        Raises:
            InputError: If somebody else's file is in the way.
            OSError: If a file cannot be written.
        """
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        with self._locked():
            self._clean_up()
            try:
                scratch = self._new_scratch()
                yield scratch / "new"
                self._commit(scratch, self._seal(scratch / "new", statement))
            finally:
                self._clean_up()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Lets two exports take turns, where the file system can lock. The folder itself may be swapped."""
        with ExitStack() as stack:
            with suppress(OSError):
                descriptor = os.open(self._folder.parent, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield

    def _new_scratch(self) -> Path:
        """Returns a folder from which files can be renamed into place. It lies outside if the folder may be swapped."""
        if not self._folder.exists():
            (self._beside / "new").mkdir(parents=True)
            return self._beside
        (self._inside / "new").mkdir(parents=True)
        # A swap would leave this process in a deleted folder, or change the folder's owner.
        if not Path.cwd().is_relative_to(self._folder) and self._folder.stat().st_uid == os.geteuid():
            with suppress(OSError):  # the folder is a mount point, or its parent is read-only
                return self._inside.rename(self._beside)
        return self._inside

    @staticmethod
    def _seal(new: Path, statement: Mapping[str, Any]) -> dict[str, str]:
        """Writes the manifest, makes every file survive a power cut, and returns their digests."""
        (new / MANIFEST).unlink(missing_ok=True)  # a script has copied it from the export that it started from
        files = {name: _digest(new / name) for name in sorted(_leaves(new))}
        (new / MANIFEST).write_text(json.dumps({**statement, "files": files}, indent=2) + "\n", "utf-8")
        for name in [*files, MANIFEST]:
            if not (new / name).is_symlink():
                _sync(new / name)
        return _listed(new)

    def _commit(self, scratch: Path, files: dict[str, str]) -> None:
        folder, new = self._folder, scratch / "new"
        if not folder.exists():
            new.rename(folder)
            return
        own = self._own_files()
        if scratch == self._beside and all(name in own for name in _leaves(folder)):
            shutil.copymode(folder, new)
            if _exchange(new, folder):
                return

        # A file that is there already, with the very same content, stays its owner's.
        if present := [name for name in files if name not in own and _matches(folder, name, files[name])]:
            manifest = json.loads((new / MANIFEST).read_bytes())
            manifest["files"] = {name: digest for name, digest in manifest["files"].items() if name not in present}
            (new / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")
            _sync(new / MANIFEST)
        arriving = [name for name in files if name not in present]
        for name in arriving:
            if foreign := [leaf for leaf in self._leaves_at(name) if leaf not in own]:
                raise InputError(
                    f"{self._given / foreign[0]}: this is in the way of the export, and is not known to be an earlier "
                    "export's. Nothing was written. Move it away, or choose another folder."
                )
        (scratch / "old").mkdir()
        for name in reversed(own):
            _move(name, folder, scratch / "old")
        for name in arriving:
            _move(name, new, folder)

    def _own_files(self) -> list[str]:
        """Returns what is left of the earlier export, its manifest last."""
        own = []
        for name, digest in _listed(self._folder).items():
            path = self._folder / name
            if not os.path.lexists(path):
                continue
            if not _matches(self._folder, name, digest):
                raise InputError(
                    f"{self._given / name}: this has changed since it was exported, so it is neither replaced nor left "
                    "beside another model. Nothing was written. Move it away, or choose another folder."
                )
            if digest != "folder" or not any(path.iterdir()):
                own.append(name)
        return own

    def _leaves_at(self, name: str) -> list[str]:
        """Returns what would have to leave the folder before a file could have this name."""
        path = self._folder / name
        if obstacle := _obstacle(self._folder, name):
            return [obstacle]
        if path.is_dir() and not path.is_symlink():
            return [f"{name}/{leaf}" for leaf in _leaves(path)] or [name]
        return [name] if os.path.lexists(path) else []

    def _clean_up(self) -> None:
        """Removes the scratch folder, after putting the earlier export back if this one had begun to move in."""
        for scratch in (self._inside, self._beside):
            new, old = scratch / "new", scratch / "old"
            if old.is_dir() and (new / MANIFEST).exists():
                for name, digest in _listed(new).items():
                    if not os.path.lexists(new / name) and _matches(self._folder, name, digest):
                        _move(name, self._folder, new)
                    elif not _obstacle(self._folder, name):
                        _remove_empty_parents(self._folder, name)
                for name in sorted(_leaves(old), key=lambda name: name == MANIFEST):
                    if not self._leaves_at(name):
                        _move(name, old, self._folder)
            shutil.rmtree(old, ignore_errors=True)  # first, since it is what marks a move as unfinished
            shutil.rmtree(scratch, ignore_errors=True)
