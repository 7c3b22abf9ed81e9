"""The files that an attempt reads in the run's storage, and the trial's own folder."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from tuner.core.files import SavedFile, SharedFile, trial_folder
from tuner.errors import DamagedFile
from tuner.planning.attempts import Attempt
from tuner.record.retention.shared_files import missing_part
from tuner.record.run import Run
from tuner.storage.mirror import FolderMirror
from tuner.storage.store import LocalStore, Store, checksum
from tuner.training.checkpoint.frozen import fill_in_own
from tuner.training.checkpoint.tensor_files import load_shared, load_state, save_state
from tuner.training.state.registry import StateRegistry


class TrialArtifacts:
    """The weights, snapshots, checkpoints and own files of one trial.

    Args:
        store: The run's storage.
        attempt: The attempt, which names the trial and its snapshots.
    """

    def __init__(self, store: Store, attempt: Attempt) -> None:
        self.store = store
        self.attempt = attempt
        self.snapshots = list(attempt.snapshots)
        self._prefix = trial_folder(attempt.number)
        self._mirror: FolderMirror | None = None
        self.is_read_only = False  # whether `folder` is a copy that is never sent back

    @property
    def folder_in_use(self) -> Path | None:
        """`trial.folder`, if the task has asked for it."""
        return vars(self).get("folder")

    @cached_property
    def folder(self) -> Path:
        """`trial.folder`. On an object store it is a local copy, which `publish` sends back."""
        if isinstance(self.store, LocalStore) and not self.is_read_only:
            folder = self.store.root / self._prefix / "files"
            folder.mkdir(parents=True, exist_ok=True)
            return folder
        folder = Path(tempfile.mkdtemp(prefix="tuner-trial-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._mirror = FolderMirror(self.store, f"{self._prefix}/files", folder)
        self._mirror.download()
        return folder

    def path_of(self, file: Path) -> str:
        """Returns the path in the run of a file in `folder`."""
        return f"{self._prefix}/files/{file.relative_to(self.folder).as_posix()}"

    def publish(self) -> None:
        """Sends what has changed in `folder` to an object store."""
        if self._mirror and not isinstance(self.store, LocalStore):
            self._mirror.upload(follows_links=True)

    def read_weights(self, file: SavedFile, into: StateRegistry | None = None) -> dict[str, Any]:
        """Returns a saved state. With `into`, it has that task's own frozen weights wherever they are the same."""
        return read_state(self.store, file, into)

    def read_snapshots(self) -> Iterator[dict[str, Any]]:
        for file in self.snapshots:
            yield self.read_weights(file)

    def read_winner(self, location: str) -> dict[str, Any]:
        return read_winner(location)


def read_winner(location: str) -> dict[str, Any]:
    """Returns the weights of the winner of the run at a location."""
    run = Run(location)
    return read_state(run.store, run.weights(run.model()).saved)


def read_state(store: Store, file: SavedFile, into: StateRegistry | None = None) -> dict[str, Any]:
    """Returns what a saved file holds, with its frozen tensors, or raises DamagedFile."""

    def read_needed(shared: SharedFile) -> torch.Tensor:
        data = read_shared(store, shared)
        if data is None:
            raise DamagedFile(store.address(shared.path), file.path)
        return data

    if part := missing_part(store, file):
        raise DamagedFile(store.address(part), file.path)
    with store.reading(file.path) as local:
        if checksum(local) != file.crc:
            raise DamagedFile(store.address(file.path), file.path)
        return load_state(local, read_needed, partial(fill_in_own, into) if into and file.shared else None)


def copy_whole(store: Store, file: SavedFile, target: Path) -> None:
    """Writes a saved file anew with its frozen tensors in it, so that it loads away from its run."""
    save_state(read_state(store, file), target)


def read_shared(store: Store, shared: SharedFile) -> torch.Tensor | None:
    """Returns the bytes of a shared file, or None if it is missing or damaged."""
    try:
        with store.reading(shared.path) as local:
            return load_shared(local, shared)
    except FileNotFoundError:
        return None
