"""`trials/N/work`: the files that a trial has written in its working folder, as the run keeps them."""

from __future__ import annotations

import filecmp
import os
import shutil
from contextlib import suppress
from pathlib import Path

from tuner.core.files import written_folder
from tuner.planning.attempts import Attempt
from tuner.record.code.file_kinds import MAX_FILE_BYTES
from tuner.runners.tracker_logs import hide_in_wandb_logs
from tuner.secrets.saved_files import hide_in
from tuner.storage.mirror import FolderMirror
from tuner.storage.store import LocalStore, Store


def discard_earlier(store: Store, folder: str, attempt: Attempt) -> None:
    """Clears a folder of the run for an attempt that starts afresh. On a disk, its files are only moved aside.

    Code that resumed from them would give its scores at wrong epochs.
    """
    if not isinstance(store, LocalStore):
        for path in store.sizes(folder):
            store.delete(path)
    elif os.path.isdir(local := f"{store.root}/{folder}") and os.listdir(local):
        os.rename(local, f"{local}-before-{attempt.id}")


class KeptFiles:
    """One attempt's access to the kept files of its trial. Nothing is made in the run until a file is put there.

    Args:
        store: The run's storage.
        attempt: Names the trial and the repeat.
        spare: A local path that is free, for the files on their way to and from an object store.

    Attributes:
        folder: Holds the files on this machine.
    """

    def __init__(self, store: Store, attempt: Attempt, spare: Path) -> None:
        prefix = written_folder(attempt.number, attempt.repeat)
        self._store = store
        self._has_changed = False
        self._mirror = None
        if isinstance(store, LocalStore):
            self.folder = store.root / prefix
        else:
            self.folder = spare
            self._mirror = FolderMirror(store, prefix, spare)

    def fetch(self) -> None:
        """Brings what earlier attempts have kept into `folder`."""
        if self._mirror:
            self._mirror.download()

    def place_for(self, name: str) -> Path:
        """Returns where to put the entry of this name, which the caller then does."""
        self._has_changed = True
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / name

    def remove(self, name: str) -> None:
        """Removes a file, a link or a folder, if it is kept."""
        place = self.folder / name
        if os.path.lexists(place):
            self._has_changed = True
            if place.is_dir() and not place.is_symlink():
                shutil.rmtree(place)
            else:
                place.unlink()

    def publish(self) -> None:
        """Takes the secrets out of the files, and sends the changes to an object store."""
        if self._has_changed:
            hide_in_wandb_logs(self.folder)
            hide_in(self.folder)
            if self._mirror:
                self._mirror.upload(follows_links=False)  # W&B links to its own logs, and to files outside the folder

    def close(self) -> None:
        """Frees the room that the attempt no longer needs."""
        if not isinstance(self._store, LocalStore):
            shutil.rmtree(self.folder, ignore_errors=True)
        elif self._has_changed:
            self._store_downloads_once(self._store.root / written_folder(0, 0))

    def _store_downloads_once(self, first: Path) -> None:
        """Replaces each large file that the first trial has too, such as a data set, with a hard link to that one."""
        for file in list(self.folder.rglob("*")):
            twin = first / file.relative_to(self.folder)
            with suppress(OSError):  # there is no twin, or the disk has no hard links
                is_candidate = file.lstat().st_size > MAX_FILE_BYTES and not file.samefile(twin)
                if is_candidate and filecmp.cmp(file, twin, shallow=False):
                    link = file.with_name(f"{file.name}.tuner-link")
                    link.hardlink_to(twin)
                    link.replace(file)
