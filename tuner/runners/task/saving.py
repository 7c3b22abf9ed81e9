"""Writes an attempt's weights and checkpoints: frozen tensors once for the run, and large files in the background."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from tuner.core.files import SHARED_FOLDER, SavedFile, SharedFile, trial_folder
from tuner.planning.attempts import Attempt
from tuner.runners.reporter import Reporter
from tuner.runners.task.artifacts import read_shared
from tuner.runners.task.context import TaskContext
from tuner.runners.working_folder.mixed_paths import unwatched
from tuner.storage.store import checksum
from tuner.training.checkpoint.frozen import FrozenTensors
from tuner.training.checkpoint.staging import StagingBuffer
from tuner.training.checkpoint.tensor_files import CHECKPOINT, pack_state, write_packed
from tuner.training.trainer import Trainer

SharedData = dict[SharedFile, torch.Tensor]


class StateSaver:
    """Saves one state at a time, on rank 0.

    A save in the background returns a `SavedFile` that has only its path. The reporter holds back every message from
    then on, and passes them on with the file's size and checksum once it is whole.

    Args:
        context: What all attempts on this worker share.
        attempt: The attempt, whose id is part of the name of each file that it writes.
        reporter: Takes the attempt's events.
    """

    def __init__(self, context: TaskContext, attempt: Attempt, reporter: Reporter) -> None:
        self._context = context
        self._store = context.store
        self._attempt = attempt
        self._reporter = reporter
        self._frozen: FrozenTensors | None = None
        self._claimed: frozenset[SharedFile] = frozenset()
        self._buffer = StagingBuffer()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="saving")

    def note_frozen(self, trainer: Trainer) -> None:
        """Notes the task's frozen tensors, before it trains."""
        if self._context.shares_frozen_tensors and self._context.ranks.rank == 0:
            self._frozen = FrozenTensors(trainer.components.registry, trainer.components.counters.steps)

    def save(self, kind: str, steps: int, state: dict[str, Any], *, wait: bool) -> SavedFile:
        """Saves "weights", a "snapshot" or a "checkpoint". With `wait`, it is whole when this returns."""
        self._reporter.wait_for_save()  # which frees the buffer, and raises if the last save has failed
        stem = f"{trial_folder(self._attempt.number)}/{kind}-{self._attempt.id}-{steps}"
        path = f"{stem}/{CHECKPOINT}" if kind == "checkpoint" else f"{stem}.pt"
        packed = pack_state(state)
        frozen: SharedData = {}
        if self._frozen:
            packed, frozen = self._frozen.take_out(packed, steps)
        shared = frozenset(frozen)
        unconfirmed = self._claim(frozen)

        staged = None if wait else self._buffer.stage((packed, unconfirmed))
        if staged is None:
            return self._write(path, shared, packed, unconfirmed)
        self._reporter.hold_until(self._thread.submit(self._write, path, shared, *staged))
        return SavedFile(path, size=0)

    def distrust_shared_files(self) -> None:
        """Has the next save read the shared files through, and write those again that are damaged."""
        self._context.intact_shared_files.clear()

    def close(self) -> None:
        """Waits until nothing is being written, and gives back the buffer."""
        self._thread.shutdown()
        self._buffer.release()

    def _claim(self, frozen: SharedData) -> SharedData:
        """Keeps the driver from deleting these shared files, and returns those that may still have to be written."""
        if frozen.keys() != self._claimed:
            self._claimed = frozenset(frozen)
            self._reporter.claim(self._claimed)
        if not frozen:
            return {}
        sizes = self._store.sizes(SHARED_FOLDER)  # only after the claim, or a file could go right after this look
        intact = self._context.intact_shared_files
        intact.difference_update([file for file in frozen if sizes.get(file.path) != file.size])
        return {file: data for file, data in frozen.items() if file not in intact}

    @unwatched()
    def _write(self, path: str, shared: frozenset[SharedFile], packed: Any, unconfirmed: SharedData) -> SavedFile:
        for shared_file, data in unconfirmed.items():
            # Another worker may have written it, or be writing it now. Its bytes are the same, so either may win.
            if read_shared(self._store, shared_file) is None:
                self._store.write_durably(shared_file.path, data.cpu().numpy().data)
            self._context.intact_shared_files.add(shared_file)
        with self._store.writing(path) as file:
            write_packed(packed, file)
            return SavedFile(path, file.stat().st_size, checksum(file), shared)
