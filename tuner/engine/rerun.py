"""`tuner train RUN`: trains a recorded trial again, with any changes, into a run of its own."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from tuner.core.decisions import Outcome
from tuner.core.states import AttemptKind, SearchState, TrialState
from tuner.errors import Fault, InputError
from tuner.planning.attempts import Attempt, RecordedScore
from tuner.record.events import (
    AttemptStarted,
    CheckpointSaved,
    Evaluated,
    Event,
    FilesReleased,
    PassedOver,
    RepeatEvent,
    SearchEnded,
    StateChanged,
)
from tuner.record.recorder import Recorder
from tuner.record.run import Run, is_run
from tuner.record.trials import KeptFile, TrialRecord
from tuner.record.values import changes_between, copied, dotted, replaced
from tuner.runners.resume.state import SUFFIX
from tuner.secrets.placeholders import active
from tuner.spec.command_line.assignments import check_loop, parse_assignments, parse_values
from tuner.spec.command_line.overrides import COMMAND_LINE
from tuner.spec.files.references import BadReference
from tuner.spec.settings.blocks import Settings
from tuner.spec.settings.validation import validated
from tuner.spec.space.configs import Configs
from tuner.spec.space.dimensions import Space
from tuner.spec.space.injection import BASE, LOOP, Assignment, TargetIndex, inject
from tuner.storage.store import LocalStore, Store


@dataclass(frozen=True)
class Rerun:
    """A recorded trial with overrides worked in."""

    attempt: Attempt
    settings: Settings


def _changed_settings(settings: Settings, values: dict[str, Any]) -> Settings:
    written = settings.model_dump(mode="json")
    for key, value in values.items():
        if "." in key and not isinstance(written["plateau"], dict):
            written["plateau"] = {}
        written = replaced(written, key.split("."), value)
    changed, faults = validated(Settings, written)
    if changed is None:
        raise InputError(*(Fault(COMMAND_LINE, dotted(path), message) for path, message in faults))
    return changed


def with_overrides(run: Run, trial: TrialRecord, attempt: Attempt, settings: Settings, texts: list[str]) -> Rerun:
    """Applies overrides to the config, the loop and the plateau rule of a trial. References follow the new values."""
    values = {key: active().override(key, value) for key, value in parse_values(texts).items()}
    plateau = {key: values.pop(key) for key in list(values) if key.partition(".")[0] == "plateau"}
    overrides = parse_assignments(values, run.state)

    driver = run.state.last_trainer(trial)
    index = TargetIndex(driver.written_base)
    referring = {key: value for key, value in driver.loop.items() if "${" in str(value)}
    tree = {BASE: driver.written_base, LOOP: trial.origin.loop | referring}
    tuned = [Assignment(index.find(key), value) for key, value in trial.params.items()]
    tree, _ = inject(tree, tuned)
    try:
        candidate = Configs(tree[BASE], tree[LOOP], Space([]), []).assign(overrides)
    except BadReference as error:
        raise InputError(Fault(COMMAND_LINE, dotted(error.path), str(error))) from None

    loop = check_loop(candidate.written_loop)
    attempt = replace(attempt, config=copied(candidate.config), loop=loop)
    if loop.seed is not None and "loop.seed" in candidate.params:
        attempt = replace(attempt, seed=loop.seed)
    changed_paths = {path for override in overrides for path in override.target.paths}
    kept = {key: value for key, value in trial.params.items() if not changed_paths.issuperset(index.find(key).paths)}
    attempt = replace(attempt, params=kept | candidate.params)
    if plateau:
        attempt = replace(attempt, has_default_plateau=False)
    return Rerun(attempt, _changed_settings(settings, plateau))


class Stages:
    """Trains a schedule from its start, each stage as a fork of the one before, as the search did.

    Args:
        store: Where the attempts save their files.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._scores: list[RecordedScore] = []
        self._checkpoint: CheckpointSaved | None = None
        self._weights: list[str] = []

    def hear(self, event: Event) -> None:
        """Takes note of what the present stage reports."""
        if isinstance(event, CheckpointSaved):
            self._checkpoint = event
        elif isinstance(event, Evaluated):
            self._scores.append(RecordedScore.of(event))
            self._weights = [event.weights.path] if event.weights else self._weights

    def train(self, attempts: Sequence[Attempt], run: Callable[[Attempt], Outcome]) -> None:
        """Has each attempt run in turn, until one ends otherwise than with its pause."""
        outcome = run(attempts[0])
        for parent, attempt in pairwise(attempts):
            saved = self._checkpoint
            if outcome.state is not TrialState.PAUSED or saved is None:
                return
            spent = [saved.file.path, saved.file.path + SUFFIX, *self._weights]
            self._weights = []
            attempt = replace(attempt, recorded=tuple(self._scores), inherited=len(self._scores))
            outcome = run(replace(attempt, checkpoint=saved.file, checkpoint_at=saved.at, forked_from=parent.variant))
            for path in spent:
                self._store.delete(path)


def default_folder(run: Run) -> Path:
    """Returns an unused folder beside the run or, where none can be made there, under `runs`."""
    parent = Path("runs")
    if isinstance(run.store, LocalStore) and os.access(run.store.root.parent, os.W_OK):
        parent = run.store.root.parent
    folder = parent / f"{run.name}-retrained"
    number = 1
    while folder.exists():
        number += 1
        folder = parent / f"{run.name}-retrained-{number}"
    return folder


class RerunRecorder:
    """Records one training as a run, so that `tuner best` and `load_best` work on it.

    The run has a single trial, or one for each stage of a schedule.

    Args:
        folder: Where the new run goes.
        source: The run that the trial is from.
        trial: That trial.
        changed: What is trained.
    """

    def __init__(self, folder: Path, source: Run, trial: TrialRecord, rerun: Rerun) -> None:
        store = LocalStore(str(folder))
        if is_run(store):
            raise InputError(f"--output: {folder} holds a run already. Choose another folder.")
        self._recorder = Recorder(store, store.root.name, say=lambda _: None)
        if isinstance(source.store, LocalStore):
            store.restrict_to([source.store.root])
        self._source = source
        self._number: int | None = None  # of the trial in training
        self._checkpoint: CheckpointSaved | None = None
        for path in source.store.sizes("code"):
            store.write(path, source.store.read(path))

        attempt = rerun.attempt
        driver = source.state.last_trainer(trial)
        settings = driver.settings | rerun.settings.model_dump(mode="json", include={"plateau"})
        settings["objective"] = settings["objective"] | {"also": [], "subject_to": []}
        driver = replace(driver, base=attempt.config, written_base=attempt.config, space={}, written_space={})
        self._recorder.write(replace(driver, settings=settings, folder_from_run=None))

    def start(self, attempt: Attempt) -> None:
        """Records that the training begins, or its next stage."""
        parent = self._number
        self._number = attempt.number
        if parent is not None and self._checkpoint:
            self._recorder.write(self._checkpoint)  # for the fork to inherit
        changes = [[list(path), value] for path, value in changes_between(self._recorder.state.base, attempt.config)]
        loop = attempt.loop.model_dump(mode="json")
        created = replace(
            self._source.state.trial(attempt.number).origin, params=attempt.params, changes=changes, loop=loop
        )
        self._recorder.write(
            replace(created, source="added", point=None, confirms=None, parent=parent, seeds=[attempt.seed])
        )
        if parent is not None:
            reason = "it was an earlier stage of the schedule"
            self._recorder.write(StateChanged(trial=parent, state=TrialState.PRUNED, reason=reason))
            self._recorder.write(PassedOver(trial=parent, reason=reason))
            self._release(parent, self._recorder.state.trial(parent).files())
        self._recorder.write(AttemptStarted(trial=attempt.number, repeat=0, kind=AttemptKind.TRAIN, slot=0))

    def record(self, event: Event) -> None:
        """Records what the training reports, except its checkpoints, which are not kept."""
        if isinstance(event, CheckpointSaved):
            self._checkpoint = event
        elif isinstance(event, RepeatEvent):
            self._recorder.write(replace(event, repeat=0))

    def finish(self, outcome: Outcome) -> None:
        """Records how the training ended."""
        assert self._number is not None
        self._release(self._number, self._recorder.state.trial(self._number).checkpoints)
        ended = outcome.state if outcome.state.is_trained else None
        self._recorder.write(
            StateChanged(
                trial=self._number,
                repeat=0,
                state=outcome.state,
                reason=outcome.reason,
                at=outcome.at,
                repeat_ended=ended,
            )
        )
        state = SearchState.FAILED if outcome.state.has_crashed else SearchState.COMPLETED
        self._recorder.write(SearchEnded(state=state, reason="trained once by `tuner train`"))
        self._recorder.delete_orphans()

    def _release(self, number: int, files: Iterable[KeptFile]) -> None:
        if paths := [file.path for file in files]:
            self._recorder.write(FilesReleased(trial=number, paths=paths))

    def close(self) -> None:
        self._recorder.close()
