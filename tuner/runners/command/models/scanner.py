"""Finds the files that a script may have saved, at a cost that does not grow with what it leaves alone."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import suppress

from tuner.runners.command.models.kinds import SKIPPED_FOLDERS
from tuner.runners.command.models.packing import Folders
from tuner.runners.working_folder.changes import FOLDER, Listing, Stamp
from tuner.runners.working_folder.folder import kept_name


def _is_written(before: Stamp | None, now: Stamp) -> bool:
    """Returns whether an entry is new or has other content. Other permissions make no save."""
    return before is None or (before.size, before.mtime_ns) != (now.size, now.mtime_ns)


class FileScanner:
    """Lists all files of an attempt's own folder, and those of its copy that have been written since this was made.

    The copy may hold thousands of the project's files and of links to its neighbours, so it is not read. Its listing
    says what has changed.

    Args:
        folders: Where to look. Links inside them are not followed.
        on_folder: Is called once with the path of each folder that is looked into.
    """

    def __init__(self, folders: Folders, on_folder: Callable[[str], None]) -> None:
        self._folders = folders
        self._on_folder = on_folder
        self._known_folders: set[str] = set()
        self._listing = folders.list_copy()
        self._written: list[str] = []  # by their names in the listing
        self._note_folder(str(folders.own))
        self._note_folder(str(folders.copy))
        self._note_changes({name: stamp for name, stamp in self._listing.items() if stamp == FOLDER})

    def files(self) -> dict[str, os.stat_result]:
        """Returns the present state of each of those files and links, by path."""
        return dict(self._own_files()) | dict(self._written_files())

    def _own_files(self) -> Iterator[tuple[str, os.stat_result]]:
        folders = [str(self._folders.own)]
        for folder in folders:
            self._note_folder(folder)
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    with suppress(OSError):
                        if not entry.is_dir(follow_symlinks=False):
                            yield entry.path, entry.stat(follow_symlinks=False)
                        elif entry.name not in SKIPPED_FOLDERS:
                            folders.append(entry.path)

    def _written_files(self) -> Iterator[tuple[str, os.stat_result]]:
        with suppress(OSError):  # such as a private folder that a container has for a while
            self._follow(self._folders.list_copy())
        for name in self._written:
            path = f"{self._folders.copy}/{name}"
            with suppress(OSError):
                yield path, os.lstat(path)

    def _follow(self, listing: Listing) -> None:
        if listing is self._listing:
            return
        changes = {name: stamp for name, stamp in listing.items() if _is_written(self._listing.get(name), stamp)}
        self._written = [name for name in self._written if name in listing and name not in changes]
        self._listing = listing
        self._note_changes(changes)

    def _note_changes(self, changes: Listing) -> None:
        for name, stamp in changes.items():
            path = f"{self._folders.copy}/{name}"
            if self._is_skipped(path):
                continue
            if stamp == FOLDER:
                self._note_folder(path)
            else:
                self._written.append(name)

    def _is_skipped(self, path: str) -> bool:
        """The folders around the project do not count, since it may itself lie under `~/.cache`."""
        return any(part in SKIPPED_FOLDERS for part in kept_name(path, self._folders.working).split("/"))

    def _note_folder(self, path: str) -> None:
        if path not in self._known_folders:
            self._known_folders.add(path)
            self._on_folder(path)
