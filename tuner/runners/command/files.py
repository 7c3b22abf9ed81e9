"""The files that a command is given, and the folders that it writes to."""

from __future__ import annotations

import filecmp
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tuner.core.files import command_folder, trial_folder, written_folder
from tuner.planning.attempts import Attempt
from tuner.record.code.snapshot import MAX_FILE_BYTES
from tuner.spec.commands.macros import ARGS_FILE, CONFIG_FILE, INPUTS_FOLDER, tuned_values
from tuner.spec.files.writer import as_yaml
from tuner.storage.mirror import FolderMirror
from tuner.storage.store import LocalStore, Store


@dataclass(frozen=True)
class TrialFolders:
    """A trial's folders on this machine.

    Attributes:
        inputs: Holds the config, in each of the forms that a command can ask for.
        own: The folder that `${trial_dir}` names.
        written: Keeps what the command has written to relative paths.
    """

    inputs: Path
    own: Path
    written: Path

    def write_inputs(self, attempt: Attempt) -> None:
        """Writes the attempt's config."""
        values = tuned_values(attempt.params, attempt.config)
        self.inputs.mkdir(parents=True, exist_ok=True)
        (self.inputs / CONFIG_FILE).write_text(as_yaml(attempt.config), "utf-8")
        (self.inputs / ARGS_FILE).write_text(json.dumps(values), "utf-8")


def _set_aside(folder: Path, attempt: Attempt) -> None:
    """Moves an earlier attempt's files away. A script that resumed from them would give its scores at wrong epochs."""
    if folder.is_dir() and any(folder.iterdir()):
        folder.rename(folder.with_name(f"{folder.name}-before-{attempt.id}"))


def _store_downloads_once(first: Path, written: Path) -> None:
    """Replaces each large file that the first trial has too, such as a data set, with a hard link to that trial's."""
    if written == first:
        return
    for file in list(written.rglob("*")):
        twin = first / file.relative_to(written)
        with suppress(OSError):  # there is no twin, or the disk has no hard links
            if file.lstat().st_size > MAX_FILE_BYTES and filecmp.cmp(file, twin, shallow=False):
                link = file.with_name(f"{file.name}.tuner-link")
                link.hardlink_to(twin)
                link.replace(file)


@contextmanager
def trial_folders(store: Store, attempt: Attempt) -> Iterator[TrialFolders]:
    """Gives an attempt its folders. On an object store they are local ones, which are uploaded when it ends."""
    inputs = f"{trial_folder(attempt.number)}/{INPUTS_FOLDER}"
    own = command_folder(attempt.number, attempt.repeat)
    written = written_folder(attempt.number, attempt.repeat)

    if isinstance(store, LocalStore):
        folders = TrialFolders(store.root / inputs, store.root / own, store.root / written)
        if attempt.checkpoint is None:
            _set_aside(folders.own, attempt)
            _set_aside(folders.written, attempt)
        folders.own.mkdir(parents=True, exist_ok=True)
        yield folders
        _store_downloads_once(store.root / written_folder(0, 0), folders.written)
        return

    with tempfile.TemporaryDirectory(prefix="tuner-trial-", ignore_cleanup_errors=True) as local:
        folders = TrialFolders(*(Path(local, Path(path).name) for path in (inputs, own, written)))
        folders.own.mkdir()
        mirrors = [FolderMirror(store, own, folders.own), FolderMirror(store, written, folders.written)]
        if attempt.checkpoint:
            for mirror in mirrors:
                mirror.download()
        else:
            for path in (*store.sizes(own), *store.sizes(written)):  # an earlier attempt's
                store.delete(path)
        try:
            yield folders
        finally:
            for mirror in (FolderMirror(store, inputs, folders.inputs), *mirrors):
                mirror.upload(follows_links=False)  # W&B links to its own logs, and to files outside the folder
