"""The files that a command is given, and the folders that it writes to."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.core.files import command_folder, trial_folder
from tuner.planning.attempts import Attempt
from tuner.runners.tracker_logs import hide_left_secrets
from tuner.runners.working_folder.kept_files import discard_earlier
from tuner.secrets.placeholders import names_in, reveal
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
    """

    inputs: Path
    own: Path

    def write_inputs(self, attempt: Attempt) -> None:
        """Writes the attempt's config."""
        values = tuned_values(attempt.params, attempt.config)
        self.inputs.mkdir(parents=True, exist_ok=True)
        (self.inputs / CONFIG_FILE).write_text(as_yaml(attempt.config), "utf-8")
        (self.inputs / ARGS_FILE).write_text(json.dumps(values), "utf-8")


@contextmanager
def trial_folders(store: Store, attempt: Attempt) -> Iterator[TrialFolders]:
    """Gives an attempt its folders. On an object store they are local ones, which are uploaded when it ends."""
    inputs = f"{trial_folder(attempt.number)}/{INPUTS_FOLDER}"
    own = command_folder(attempt.number, attempt.repeat)
    if attempt.checkpoint is None:
        if isinstance(store, LocalStore):
            hide_left_secrets(store.root / own)  # nothing looks at a folder once it is set aside
        discard_earlier(store, own, attempt)

    if isinstance(store, LocalStore):
        (store.root / own).mkdir(parents=True, exist_ok=True)
        yield TrialFolders(store.root / inputs, store.root / own)
        return

    with tempfile.TemporaryDirectory(prefix="tuner-trial-", ignore_cleanup_errors=True) as local:
        folders = TrialFolders(Path(local, INPUTS_FOLDER), Path(local, Path(own).name))
        folders.own.mkdir()
        own_mirror = FolderMirror(store, own, folders.own)
        if attempt.checkpoint:
            own_mirror.download()
        try:
            yield folders
        finally:
            for mirror in (FolderMirror(store, inputs, folders.inputs), own_mirror):
                mirror.upload(follows_links=False)  # W&B links to its own logs, and to files outside the folder


@contextmanager
def with_secrets(attempt: Attempt, folders: TrialFolders, scratch: Path) -> Iterator[tuple[Attempt, TrialFolders]]:
    """Yields the attempt and the folders as the command gets them.

    If its config holds a secret, its inputs are written again into a private folder under `scratch`.
    """
    if not names_in([attempt.config, attempt.params]):
        yield attempt, folders
        return
    attempt = replace(attempt, config=reveal(attempt.config), params=reveal(attempt.params))
    with tempfile.TemporaryDirectory(dir=scratch) as private:
        folders = replace(folders, inputs=Path(private))
        folders.write_inputs(attempt)
        yield attempt, folders
