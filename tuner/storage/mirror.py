"""A local copy of a folder in the run's storage, for code that can only work with paths."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path

from tuner.core.files import LINKS_FILE, FileStamp, file_stamp
from tuner.storage.store import Store


def download_file(store: Store, path: str, file: Path) -> None:
    """Copies a stored file to a local one, and makes the folders above that."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with store.reading(path) as stored:
        shutil.copyfile(stored, file)


class FolderMirror:
    """Copies files between a local folder and a folder in a store, without holding any of them in memory.

    Args:
        store: The run's storage.
        prefix: The folder's path in the store.
        folder: The local folder.
    """

    def __init__(self, store: Store, prefix: str, folder: Path) -> None:
        self._folder = folder
        self._store = store
        self._prefix = prefix
        self._stamps: dict[Path, FileStamp] = {}  # of each file when it was last copied

    def download(self) -> None:
        """Copies every stored file into the local folder."""
        for path in self._store.sizes(self._prefix):
            file = self._folder / path.removeprefix(f"{self._prefix}/")
            download_file(self._store, path, file)
            self._stamps[file] = file_stamp(file.stat())
        links = self._folder / LINKS_FILE
        for name, target in (json.loads(links.read_bytes()) if links.exists() else {}).items():
            link = self._folder / name
            if link.parent.resolve().is_relative_to(self._folder.resolve()) and not os.path.lexists(link):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(target)

    def upload(self, *, follows_links: bool) -> None:
        """Stores the local files that are new or have changed.

        Args:
            follows_links: Whether a link is stored as its target. Otherwise it is listed in a file, since an object
                store has no links, and what is gone from the folder goes from the store too.
        """
        if not follows_links:
            self._list_links()
            for gone in [file for file in self._stamps if file.is_symlink() or not file.is_file()]:
                self._store.delete(f"{self._prefix}/{gone.relative_to(self._folder).as_posix()}")
                del self._stamps[gone]
        for file in self._folder.rglob("*"):
            if not file.is_file() or (file.is_symlink() and not follows_links):
                continue
            stamp = file_stamp(file.stat())
            if self._stamps.get(file) == stamp:
                continue
            with self._store.writing(f"{self._prefix}/{file.relative_to(self._folder).as_posix()}") as stored:
                shutil.copyfile(file, stored)
            self._stamps[file] = stamp

    def _list_links(self) -> None:
        links = {}
        for link in filter(Path.is_symlink, self._folder.rglob("*")):
            target = os.readlink(link)
            if Path(target).is_relative_to(self._folder):  # the next attempt's folder has another path
                target = os.path.relpath(target, link.parent)
            links[link.relative_to(self._folder).as_posix()] = target
        if links:
            (self._folder / LINKS_FILE).write_text(json.dumps(links), "utf-8")
        else:
            (self._folder / LINKS_FILE).unlink(missing_ok=True)
