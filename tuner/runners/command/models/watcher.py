"""Notices each file that a script saves, once it is whole, and holds on to its content."""

from __future__ import annotations

import os
import stat
import tempfile
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tuner.core.files import file_stamp
from tuner.runners.command.models import kinds
from tuner.runners.command.models.packing import Folders
from tuner.runners.command.models.scanner import FileScanner
from tuner.runners.command.models.versions import LostVersion, Version
from tuner.runners.command.models.write_counter import WriteCounter
from tuner.runners.working_folder.leases import MAX_LEASES, end_lease, take_lease

SMALL_BYTES = 1 << 20  # such a file is copied at once, which costs less than holding its writer up later


@dataclass
class _OpenFile:
    """A file that the script has changed, and still has open."""

    began: float
    scores_at_start: int  # how many had come by then


def _is_model(path: str) -> bool:
    return kinds.is_named_as_model(os.path.basename(path)) and not kinds.is_description(os.path.basename(path))


def _has_leases(folder: Path) -> bool:
    with suppress(OSError), tempfile.NamedTemporaryFile(dir=folder, prefix=".tuner-", delete=False) as probe:
        probe.close()
        lease = take_lease(probe.name)
        os.unlink(probe.name)
        if lease is not None:
            end_lease(lease)
            return True
    return False


def _files_open_for_writing() -> set[str]:
    """Returns those of this process's descendants. Outside Linux, that is every file that they have open."""
    paths = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError):
            paths |= {file.path for file in process.open_files() if getattr(file, "mode", "w") != "r"}
    return paths


def _is_extension(earlier: Version, later: Version) -> bool:
    """Returns whether lines were only added to a file."""
    if not (earlier.is_file and later.is_file and 0 < earlier.size < later.size and earlier.size <= SMALL_BYTES):
        return False
    with suppress(LostVersion), earlier.reading() as old, later.reading() as new:
        lines = old.read()
        return lines.endswith(b"\n") and new.read(len(lines)) == lines
    return False


class FileWatcher:
    """Keeps the history of the files that a script writes. Make it just before the command starts.

    Args:
        folders: Where to look. Links inside them are not followed.
        copies: The folder for the content of files that the script goes on to overwrite.

    Attributes:
        versions: Every state of a file that was seen, oldest first. Logs have none.
        current: The latest of those, by path.
        logs: The paths of the files that record the training.
        changed_at: When anything but a log was last seen to change.
    """

    def __init__(self, folders: Folders, copies: Path) -> None:
        self.versions: list[Version] = []
        self.current: dict[str, Version] = {}
        self.logs: set[str] = set()
        self.changed_at = 0.0
        self._folders = folders
        self._copies = copies
        self._leasable = tuple(f"{folder}/" for folder in (folders.own, folders.copy) if _has_leases(folder))
        self._leased: set[Version] = set()
        self._open: dict[str, _OpenFile] = {}
        self._released_at: dict[str, float] = {}  # when a writer that had to wait was given the file
        self._open_elsewhere: set[str] | None = None  # is looked up at most once in a look
        self._counter = WriteCounter()
        self._scanner = FileScanner(folders, self._counter.watch)
        self._looked_at = time.time()
        self._stamps = {path: file_stamp(status) for path, status in self._scanner.files().items()}

    @property
    def has_leases(self) -> bool:
        return bool(self._leased)

    @property
    def has_waiting_writer(self) -> bool:
        return any(version.has_waiting_writer for version in self._leased)

    def is_saving(self, scores: int) -> bool:
        """Returns whether a save is under way. A file that has stayed open across a score may be a log instead."""
        return any(scores - file.scores_at_start <= (2 if _is_model(path) else 0) for path, file in self._open.items())

    def look(self, scores: int, *, is_in_step: bool = False) -> None:
        """Takes note of what has changed.

        Args:
            scores: How many the script has given so far.
            is_in_step: Whether the script waits at each score, so that no lease has to hold it up.
        """
        began = time.time()
        self._open_elsewhere = None
        present = self._scanner.files()
        for path, status in present.items():
            if self._stamps.get(path) != file_stamp(status) and path not in self.logs:
                with suppress(FileNotFoundError):
                    self._take(path, status, scores, is_in_step=is_in_step)
        for path in (self._stamps.keys() | self._open.keys()) - present.keys():
            self._stamps.pop(path, None)
            self._open.pop(path, None)
            if gone := self.current.get(path):
                self._add(Version(path, gone.name, None, self._looked_at, self._looked_at, time.time(), scores))
        self._looked_at = began

    def hold_only(self, needed: Collection[Version]) -> None:
        """Lets go of the earlier versions that are not needed, and gives waiting writers their files."""
        latest = {version.family: version.scores for version in self.versions}
        for version in self.versions:
            # The score of a family's last two saves may still be to come.
            is_recent = version.scores >= latest[version.family] - 1
            is_current = is_recent and self.current.get(version.path) is version and not version.has_waiting_writer
            if version.is_held and not is_current and version not in needed:
                self._note_writer(version)
                version.let_go()
        for version in self._leased:
            if version.has_waiting_writer:
                self._note_writer(version)
                version.copy_into(self._copies)
        self._leased = {version for version in self._leased if version.lease is not None}

    def close(self) -> None:
        """Lets go of everything."""
        for version in self.versions:
            version.let_go()
        self._counter.close()

    def _note_writer(self, version: Version) -> None:
        if version.has_waiting_writer:
            self.changed_at = time.time()
            self._released_at[version.path] = self.changed_at

    def _take(self, path: str, status: os.stat_result, scores: int, *, is_in_step: bool) -> None:
        name = self._folders.name_of(path)
        if name is None or not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            self._stamps[path] = file_stamp(status)
            return
        if kinds.is_log(name) and stat.S_ISREG(status.st_mode):
            self.logs.add(path)
            return
        began = self._released_at.get(path, status.st_mtime)
        if not self._looked_at <= began <= time.time():  # it was renamed, or the disk has another clock
            began = self._looked_at
        version = Version(path, name, status, self._looked_at, began, time.time(), scores)
        # A download may be huge, so it is not held. It is read from its place if that is ever needed.
        may_be_download = not scores and (kinds.is_in_data_folder(name) or len(self.current) > MAX_LEASES)
        if stat.S_ISLNK(status.st_mode):
            version.target = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
        elif not self._lease_if_closed(version):
            self._note_open_file(version, scores)
            return
        elif may_be_download or kinds.is_temporary(name):
            version.let_go()
        elif version.lease is None or len(self._leased) >= MAX_LEASES or (is_in_step and version.size <= SMALL_BYTES):
            version.copy_into(self._copies)
        else:
            self._leased.add(version)
        self._accept(version, scores)

    def _lease_if_closed(self, version: Version) -> bool:
        """Returns whether nothing has the file open for writing."""
        if not version.path.startswith(self._leasable):
            if self._open_elsewhere is None:
                self._open_elsewhere = _files_open_for_writing()
            return os.path.realpath(version.path) not in self._open_elsewhere
        version.lease = take_lease(version.path)
        if version.lease is None:
            assert version.status
            return os.geteuid() not in (0, version.status.st_uid)  # there are none on what a container's root wrote
        version.status = os.fstat(version.lease)
        return True

    def _note_open_file(self, version: Version, scores: int) -> None:
        file = self._open.setdefault(version.path, _OpenFile(version.began, scores))
        if scores > file.scores_at_start + 2 and not _is_model(version.path):
            self._regard_as_log(version.path)  # no save takes that long

    def _accept(self, version: Version, scores: int) -> None:
        assert version.status
        self._stamps[version.path] = file_stamp(version.status)
        self._released_at.pop(version.path, None)
        was_open = self._open.pop(version.path, None)
        if was_open and scores <= was_open.scores_at_start + 1:  # a save in the background may outlast a score
            version.began = was_open.began
        version.writes = self._counter.count(version.path)
        earlier = self.current.get(version.path)
        if kinds.is_temporary(version.name):
            self.changed_at = time.time()
        elif earlier and not _is_model(version.path) and _is_extension(earlier, version):
            version.let_go()
            self._regard_as_log(version.path)
        else:
            self._add(version)

    def _add(self, version: Version) -> None:
        self.versions.append(version)
        self.current[version.path] = version
        self.changed_at = time.time()

    def _regard_as_log(self, path: str) -> None:
        self.logs.add(path)
        self._open.pop(path, None)
        self.current.pop(path, None)
        for version in self.versions:
            if version.path == path:
                version.let_go()
        self.versions = [version for version in self.versions if version.path != path]
