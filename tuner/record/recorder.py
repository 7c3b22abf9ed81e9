"""The driver's hold on a run: the lock, and the only writers of its ledgers."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from tuner.errors import InputError
from tuner.record.events import (
    CheckpointSaved,
    DriverStarted,
    Evaluated,
    Event,
    FilesDeleted,
    Logged,
    ModelSaved,
    SnapshotSaved,
    TrialEvent,
    redacted,
)
from tuner.record.ledger.segments import CURVES, LedgerReader, LedgerWriter
from tuner.record.retention.shared_files import missing_part, shared_by, unneeded_shared_files
from tuner.record.run import FORMAT, Run, create_run, is_run, write_marker
from tuner.record.trials import TrialRecord
from tuner.storage.lock import acquire_lock
from tuner.storage.store import Store

_TASK_STATE = r"(checkpoint-[^/]+/state|(weights|snapshot)-[^/]+)\.pt"
_REPORTED_STATE = r"checkpoint-[\d.]+-report\d+(\.tar(\.resume)?|/[^/]+)"
RESUME_SUFFIX = ".resume"  # of a reported checkpoint's companion, which no event names
SAVED_STATE = re.compile(rf"trials/\d+/({_TASK_STATE}|{_REPORTED_STATE})")
DELETE_AT_ONCE = 1 << 18  # bytes; smaller files wait for the ledger's next sync, since syncing takes time
DELETE_EVERY_SECONDS = 1


def with_companion(path: str) -> list[str]:
    """Returns the path, after that of the file which lives and dies with it if it is a reported checkpoint."""
    if re.search(_REPORTED_STATE, path) and not path.endswith(RESUME_SUFFIX):
        return [path + RESUME_SUFFIX, path]
    return [path]


class Recorder:
    """Opens a run for writing, or creates it, and holds its lock until `close`.

    Args:
        store: The run's folder.
        name: The name to give a new run.
        say: Tells the user when the lock has to be waited for.
    """

    def __init__(self, store: Store, name: str, say: Callable[[str], None]) -> None:
        self.store = store
        try:
            self._lock = acquire_lock(store, say)
        except OSError as error:
            raise InputError(f"{store}: cannot write here: {error.strerror}. Choose another `storage`.") from None
        with ExitStack() as cleanup:
            cleanup.callback(self._lock.release)
            store.check_lease = self._lock.check
            if not is_run(store):
                create_run(store, name)
            self.run = Run(store)
            curves = LedgerReader(store, CURVES)
            curves.skip_to_end()
            # A driver that lost the lease may be in the middle of writing the next segment, so its number is skipped.
            self._events = LedgerWriter(self.run.reader, skip=self._lock.takeovers)
            self._curves = LedgerWriter(curves, skip=self._lock.takeovers)
            cleanup.callback(self._events.close)
            cleanup.callback(self._curves.close)
            self._cleanup = cleanup.pop_all()
        self.state = self.run.state
        self.state.released.clear()  # `delete_orphans` finds whichever of them are left
        self._unsynced_files: set[str] = set()
        self._deleted_at = 0.0
        self._leader: int | None = None  # among the trials with weights, when files were last deleted
        self._changed: set[int] = set()  # the trials with events since then

    def write(self, event: Event) -> None:
        """Appends the event to the ledger, and applies it to the run's state."""
        if self.run.format < FORMAT:  # an earlier release would misread what follows, so it has to refuse the run
            write_marker(self.store, self.run.name, self.run.id)
            self.run.format = FORMAT
        event = replace(redacted(event), time=round(time.time(), 3))
        match event:
            case Logged():
                self._curves.append(event)
                return
            case DriverStarted():
                event = replace(event, line=self._events.count)
                self._leader = None  # the objective may have changed
            case Evaluated(weights=file) if file:
                self._unsynced_files.add(file.path)
            case CheckpointSaved() | SnapshotSaved() | ModelSaved():
                self._unsynced_files.add(event.file.path)
        if isinstance(event, TrialEvent):
            self._changed.add(event.trial)
        self._events.append(event)
        self.state.apply(event)
        if isinstance(event, FilesDeleted):  # at once, since a trial that starts again writes to the same paths
            self._events.sync()
            for path in event.paths:
                self.store.delete(path)

    def flush(self, *, now: bool = False) -> None:
        """Syncs the ledgers and deletes released files, if that is due or `now` is set. It is cheap to call often."""
        self._lock.check()
        is_due = now or time.monotonic() - self._deleted_at > DELETE_EVERY_SECONDS
        if is_due or sum(file.size for file in self.state.released) > DELETE_AT_ONCE:
            self._delete_released()
        for ledger in (self._events, self._curves):
            if now:
                ledger.sync()
            else:
                ledger.sync_if_due()

    def delete_orphans(self) -> None:
        """Removes saved state that no event names: half-written, or written by a worker given up for lost."""
        if self.run.damage:
            return  # a damaged line may have named it
        stored = {path for path in self.store.sizes("trials") if SAVED_STATE.fullmatch(path)}
        kept = (file.path for trial in self.state.all_trials() for file in trial.files())
        named = {part for path in kept for part in with_companion(path)}
        self._delete((stored - named) | unneeded_shared_files(self.state, self.store))

    def close(self) -> None:
        """Syncs the ledgers, and releases the lock."""
        self._cleanup.close()

    def _delete_released(self) -> None:
        """Deletes what the record has let go of, once the files that replace it are safely stored."""
        released = {file.path for file in self.state.released}
        for path in self._unsynced_files - released:
            for part in with_companion(path):
                self.store.make_durable(part)
        self._unsynced_files.clear()
        if shared_by(self.state.released) and not self.run.damage:
            released |= unneeded_shared_files(self.state, self.store)
        if released and self._delete(released):
            self.state.released.clear()
        self._deleted_at = time.monotonic()

    def _delete(self, paths: set[str]) -> bool:
        """Deletes saved state if that is safe now, and returns whether it was."""
        if not self._may_delete():
            return False
        self._events.sync()
        for path in paths:
            for part in with_companion(path):
                self.store.delete(part)
        return True

    def _may_delete(self) -> bool:
        """Returns whether the best weights on record are in storage.

        Every deletion of saved state asks this first. So whichever weights led before are deleted only after better
        ones have been seen whole, and not merely reported by a worker.
        """
        leader = self._best_with_weights()
        if leader is None:
            return not any(trial.has_lost_weights and trial.score is not None for trial in self.state.trials.values())
        weights = self.state.best_weights(leader)
        return not weights or missing_part(self.store, weights.saved) is None

    def _best_with_weights(self) -> TrialRecord | None:
        state = self.state
        if state.rounds and (winner := state.winner()) and state.best_weights(winner):
            return winner
        trials = state.trials
        if self._leader is not None and self._leader not in self._changed:  # only a changed trial can have passed it
            trials = {number: trials[number] for number in (self._leader, *self._changed) if number in trials}
        with_weights = (trial for trial in trials.values() if any(repeat.weights for repeat in trial.repeats))
        leader = min(with_weights, key=state.standing, default=None)
        self._leader = leader.number if leader else None
        self._changed.clear()
        return leader
