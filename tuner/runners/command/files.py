"""The files that a command is given, and the folder that it writes to."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tuner.core.files import command_folder, trial_folder
from tuner.record.mirror import FolderMirror
from tuner.record.storage import LocalStore, Store
from tuner.search.attempts import Attempt
from tuner.spec.macros import ARGS_FILE, CONFIG_FILE, INPUTS_FOLDER, tuned_values
from tuner.spec.writer import as_yaml


@dataclass(frozen=True)
class TrialFolders:
    """A trial's folders on this machine.

    Attributes:
        inputs: Holds the config, in each of the forms that a command can ask for.
        own: The folder that `${trial_dir}` names.
    """

    inputs: Path
    own: Path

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


@contextmanager
def trial_folders(store: Store, attempt: Attempt) -> Iterator[TrialFolders]:
    """Gives an attempt its folders. On an object store they are local ones, which are uploaded when it ends."""
    inputs = f"{trial_folder(attempt.number)}/{INPUTS_FOLDER}"
    own = command_folder(attempt.number, attempt.repeat)

    if isinstance(store, LocalStore):
        folders = TrialFolders(store.root / inputs, store.root / own)
        if attempt.checkpoint is None:
            _set_aside(folders.own, attempt)
        folders.own.mkdir(parents=True, exist_ok=True)
        yield folders
        return

    with tempfile.TemporaryDirectory(prefix="tuner-trial-", ignore_cleanup_errors=True) as local:
        folders = TrialFolders(Path(local, INPUTS_FOLDER), Path(local, Path(own).name))
        folders.own.mkdir()
        mirror = FolderMirror(store, own, folders.own)
        if attempt.checkpoint:
            mirror.download()
        try:
            yield folders
        finally:
            FolderMirror(store, inputs, folders.inputs).upload(follows_links=False)
            mirror.upload(follows_links=False)  # W&B links to its own logs, and to files outside the folder
