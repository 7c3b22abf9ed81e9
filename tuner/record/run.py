"""Opening a run folder to read it."""

from __future__ import annotations

import glob
import json
import os
import uuid
from collections import Counter
from typing import Any

from tuner.core.files import MARKER, command_folder, saved_name, written_folder
from tuner.core.states import SearchState, TrialState
from tuner.errors import InputError, SearchFailed
from tuner.record.checks import check_warnings
from tuner.record.events import TrialEvent
from tuner.record.ledger.segments import EVENTS, LedgerReader
from tuner.record.state import RunState
from tuner.record.text import counted
from tuner.record.trials import KeptFile, TrialRecord
from tuner.storage.lock import LOCK, is_locked
from tuner.storage.store import LocalStore, Store, open_store

FORMAT = 3


def is_run(store: Store) -> bool:
    """Returns whether the folder holds a run."""
    return store.size(MARKER) is not None


def create_run(store: Store, name: str) -> None:
    """Makes an empty folder a run. The caller holds the lock."""
    others = [path for path in store.sizes("") if not path.startswith((LOCK, MARKER, ".gitignore"))]
    if others:
        raise InputError(
            f"{store}: this folder holds files ({others[0]}) but no {MARKER}, so it is not a run. "
            "Choose another --name or --storage, or move the folder away."
        )
    write_marker(store, name, uuid.uuid4().hex)


def write_marker(store: Store, name: str, run_id: str) -> None:
    """Marks the folder as a run of the present format."""
    store.write(MARKER, json.dumps({"format": FORMAT, "name": name, "id": run_id}).encode() + b"\n")
    store.make_durable(MARKER)


def _read_marker(store: Store) -> dict[str, Any]:
    if not is_run(store):
        inside = sorted(store.root.glob(f"*/{MARKER}")) if isinstance(store, LocalStore) else []
        if isinstance(store, LocalStore) and not store.root.exists():  # it may be a run's bare name
            inside = list(store.root.parent.glob(f"*/{glob.escape(store.root.name)}/{MARKER}"))
        fix = f"Did you mean {inside[0].parent}?" if inside else "Give the run's folder, which is <storage>/<name>."
        raise InputError(f"{store}: there is no run here (no {MARKER}). {fix}")
    try:
        marker = dict(json.loads(store.read(MARKER)))
        if marker["format"] <= FORMAT:
            return {"format": marker["format"], "name": marker["name"], "id": marker["id"]}
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{store.address(MARKER)}: this file is damaged. "
            f'Write it anew as {{"format": {FORMAT}, "name": "NAME", "id": "ANY TEXT"}}; the ledger holds the rest.'
        ) from None
    raise InputError(
        f"{store}: this run has format version {marker['format']}, and this release of tuner reads up to "
        f"version {FORMAT}. Upgrade tuner to open it."
    )


class Run:
    """A run's record as it is now. It is also a path, so it can be handed to `load_best`.

    Args:
        location: The run's folder or URI.

    Example:
        >>> Run("runs/digits").winner().params
        {'lr': 0.003}
    """

    def __init__(self, location: str | os.PathLike[str] | Store) -> None:
        self.store = location if isinstance(location, Store) else open_store(location)
        marker = _read_marker(self.store)
        self.name: str = marker["name"]
        self.id: str = marker["id"]
        self.format: int = marker["format"]
        self.state = RunState()
        self.reader = LedgerReader(self.store)
        self.is_live = False
        self.updated: float | None = None  # the time of the last event that was read
        self.event_counts: Counter[int] = Counter()  # by trial, so that a view can tell which have changed
        self.refresh()

    def __fspath__(self) -> str:
        return self.store.location

    def refresh(self) -> None:
        """Reads what a running search has added since."""
        self.is_live = is_locked(self.store)
        for event in self.reader.read():
            self.state.apply(event)
            self.updated = event.time or self.updated
            if isinstance(event, TrialEvent):
                self.event_counts[event.trial] += 1
        if not self.is_live:
            self.state.pause_running("interrupted")

    @property
    def short_location(self) -> str:
        """The location, relative to the working directory if the run is under it."""
        return str(self.store).removeprefix(os.path.join(os.getcwd(), ""))

    @property
    def has_own_loop(self) -> bool:
        """Whether its trials are a function or a command, and not a Task."""
        return any(driver.has_own_loop for driver in self.state.drivers)

    @property
    def damage(self) -> list[str]:
        """What could not be read, each as a sentence."""
        notes = list(self.reader.damage)
        if self.state.trials and not self.state.drivers:
            notes.append(
                f"{self.store}: the ledger's line with the objective is lost, so trials cannot be ranked. "
                "Run the same tune-run command again to restore it."
            )
        is_empty = not (notes or self.state.drivers or self.is_live)
        if is_empty and not self.store.sizes(EVENTS) and "trials" in self.store.folders():
            notes.append(
                f"{self.store}: the ledger is lost, so the trials in the folder `trials` cannot be shown. "
                "Restore the folder `ledger` from a copy."
            )
        for kind, count in self.state.unknown_kinds.items():
            notes.append(
                f"{self.store}: passed over {counted(count, 'event')} of the unknown kind {kind!r:.60}. "
                "A later release of tuner may read more."
            )
        return notes

    @property
    def warnings(self) -> list[str]:
        """What the safety net's checks have found wrong, each as a few sentences."""
        return check_warnings(self.state)

    @property
    def phase(self) -> SearchState:
        """Whether the search is running, completed, failed or interrupted."""
        if self.state.ending:
            return self.state.ending.state
        return SearchState.RUNNING if self.is_live else SearchState.INTERRUPTED

    def winner(self) -> TrialRecord:
        """Returns the trial with the best score, or raises SearchFailed if none has one."""
        if winner := self.state.winner():
            return winner
        if self.state.trials and not self.state.drivers:
            raise SearchFailed(
                f"{self.store}: the objective is unknown, so there is no winner. Run the same tune-run command again."
            )
        if any(trial.score is not None for trial in self.state.trials.values()):
            conditions = " and ".join(map(str, self.state.tradeoffs.conditions))
            raise SearchFailed(f"{self.store}: no trial meets {conditions}, so there is no winner.")
        raise SearchFailed(f"{self.store}: no trial has a score, so there is no winner. `tuner status` shows why.")

    def trial(self, number: int) -> TrialRecord:
        """Returns the trial of this number."""
        if not self.state.has_trial(number):
            raise InputError(f"{self.store}: there is no trial {number}. `tuner status` lists the trials.")
        return self.state.trial(number)

    def model(self, number: int | None = None) -> TrialRecord:
        """Returns the training whose weights stand for the trial of this number, or for the winner."""
        return self.state.model_of(self.winner() if number is None else self.trial(number))

    def weights(self, trial: TrialRecord, repeat: int | None = None) -> KeptFile:
        """Returns the weights of one of the trial's repeats, by default its best."""
        trial = self.state.model_of(trial)
        if repeat is not None and not 0 <= repeat < len(trial.repeats):
            raise InputError(f"{self.store}: there is no repeat {repeat}. Choose from 0 to {len(trial.repeats) - 1}.")
        result = self.state.result(trial, repeat)
        if result.weights:
            return result.weights
        if trial.was_cleaned:
            raise SearchFailed(
                f"{self.store}: `tuner clean` has freed the saved state of {trial.label}. "
                f"Train it again with `tuner train RUN --trial {trial.number}`."
            )
        if trial.state.has_crashed:
            raise SearchFailed(f"{self.store}: {trial.label} has {trial.state}, and has no weights: {trial.reason}")
        if result.evaluation and result.evaluation.weights is None:
            fix = "Pass one with tuner.report(metrics, checkpoint=path)."
            if not trial.state.is_finished:
                fix = "It has not finished: wait for it, or run the same tune-run command again."
            elif self.state.saves_models:
                fix = f"Train it to its end with `tuner train RUN --trial {trial.number}`."
            elif self.state.drivers[-1].command:
                fix = "Have the script save its model in ${trial_dir}, or under a relative path."
            written = written_folder(trial.number, result.repeat)
            if self.store.sizes(written):
                fix += f" The files that it wrote are in {written} of the run."
            raise SearchFailed(
                f"{self.store}: {trial.label} left no checkpoint, since none of its scores came with one. "
                f"{fix} `tuner best` gives the winner's config."
            )
        raise SearchFailed(
            f"{self.store}: the weights of {trial.label} were not kept. Raise keep.best to keep more trials' weights, "
            f"or train it again with `tuner train RUN --trial {trial.number}`."
        )

    def saved_by_command(self, trial: TrialRecord, repeat: int | None = None) -> dict[str, str]:
        """Returns what a command has left, if that is its model or its script saves none.

        That is all in `${trial_dir}` and at relative paths, apart from trackers' logs. Each name gives the path in the
        run. If the two have a name in common, those of the working folder go under `work/`.
        """
        if repeat is None:
            repeat = self.state.best_repeat(trial)
        if not self.state.drivers[-1].command or trial.was_cleaned or not 0 <= repeat < len(trial.repeats):
            return {}
        scored = trial.repeats[repeat].scored
        if scored is None or scored.weights is not None:
            return {}
        has_run_to_its_end = trial.repeats[repeat].ended is TrialState.COMPLETED
        if not trial.repeats[repeat].has_loose_model and (self.state.saves_models or not has_run_to_its_end):
            return {}
        own = self._files_in(command_folder(trial.number, repeat))
        written = self._files_in(written_folder(trial.number, repeat))
        if {name.partition("/")[0] for name in own} & {name.partition("/")[0] for name in written}:
            written = {f"work/{name}": path for name, path in written.items()}
        return written | own

    def _files_in(self, folder: str) -> dict[str, str]:
        paths = sorted(self.store.sizes(folder), key=len, reverse=True)  # so a copy in W&B's folder gives way
        if isinstance(self.store, LocalStore):  # it may hold pipes, and links to folders
            entries = sorted((self.store.root / folder).rglob("*"), key=lambda entry: -len(str(entry)))
            paths = [
                str(entry.relative_to(self.store.root)) for entry in entries if entry.is_symlink() or entry.is_file()
            ]
        return {name: path for path in paths if (name := saved_name(path.removeprefix(f"{folder}/")))}
