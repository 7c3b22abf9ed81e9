"""Stores a snapshot of the task's code in a run, and unpacks it again.

An archive holds only the files that changed since the previous one. Its index names the archive of each other file.
"""

from __future__ import annotations

import hashlib
import io
import json
import warnings
import zipfile
import zlib
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tuner.errors import InputError
from tuner.record.code.snapshot import PROJECT, Snapshot
from tuner.secrets.placeholders import active, as_name, names_in
from tuner.storage.store import Store

INDEX = "unchanged.json"


@dataclass(frozen=True)
class _Archive:
    path: str
    content: zipfile.ZipFile


def _open_archive(store: Store, path: str) -> _Archive:
    try:
        content = zipfile.ZipFile(io.BytesIO(store.read(path)))
        is_whole = content.testzip() is None
    except (FileNotFoundError, zipfile.BadZipFile, zlib.error):
        is_whole = False
    if not is_whole:
        raise InputError(
            f"{store.address(path)}: the run's copy of the task's code is missing or damaged. Restore that file."
        )
    return _Archive(path, content)


def _archive_of_each_file(store: Store, path: str) -> dict[str, _Archive]:
    archive = _open_archive(store, path)
    archives = dict.fromkeys(archive.content.namelist(), archive)
    if INDEX in archives:
        del archives[INDEX]
        for earlier_path, names in json.loads(archive.content.read(INDEX)).items():
            archives |= dict.fromkeys(names, _open_archive(store, earlier_path))
    return archives


def snapshot_files(store: Store, path: str) -> dict[str, bytes]:
    """Returns the content of every file of the snapshot at `path`, with placeholders for its secrets."""
    return {name: archive.content.read(name) for name, archive in _archive_of_each_file(store, path).items()}


def _stored_files(store: Store, previous: str | None) -> dict[str, _Archive]:
    if previous is None:
        return {}
    try:
        return _archive_of_each_file(store, previous)
    except InputError:
        return {}  # a damaged archive cannot be built on, so everything is stored again


def store_snapshot(store: Store, snapshot: Snapshot, previous: str | None) -> str:
    """Writes what the snapshot adds to the archive at `previous`, and returns the path that stands for all of it."""
    stored = _stored_files(store, previous)
    unchanged: dict[str, list[str]] = defaultdict(list)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(snapshot.files):
            content = snapshot.content(name)
            if name in stored and stored[name].content.read(name) == content:
                unchanged[stored[name].path].append(name)
            else:
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)
        if previous and unchanged and not archive.namelist() and stored.keys() == snapshot.files.keys():
            return previous
        if unchanged:
            archive.writestr(zipfile.ZipInfo(INDEX), json.dumps(unchanged), zipfile.ZIP_DEFLATED)
    data = buffer.getvalue()
    path = f"code/{hashlib.sha256(data).hexdigest()[:16]}.zip"
    store.write(path, data)
    store.restrict_to(snapshot.files.values(), path)
    store.make_durable(path)
    return path


def unpack_snapshot(store: Store, path: str, folder: Path, home: Path | None = None) -> None:
    """Writes every file of the snapshot at `path` into a private folder, with its secrets.

    Args:
        store: The run's folder.
        path: The archive.
        folder: Where to write.
        home: The user's own folder, from which the secrets that this process lacks are read again.
    """
    for name, archive in _archive_of_each_file(store, path).items():
        file = Path(archive.content.extract(name, folder))
        own_name = name.removeprefix(f"{PROJECT}/")
        if f"<secret:{as_name(own_name)}:".encode() in (content := file.read_bytes()):
            file.write_bytes(_with_secrets(content.decode(), home and home / own_name).encode())


def _with_secrets(text: str, original: Path | None) -> str:
    secrets = active()
    if original:
        with suppress(OSError):
            secrets.find_in_file(text, original.read_bytes().decode(errors="replace"))
    text = secrets.fill(text)
    for name in names_in(text):  # only a warning, since nothing may ever read this file
        warnings.warn(secrets.describe_missing(name), stacklevel=2)
    return text
