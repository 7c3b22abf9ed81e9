"""Sees to it that a search does not complete without its winner's model."""

from __future__ import annotations

import re
from contextlib import suppress

from tuner.core.states import TrialState
from tuner.planning.sources.lost_models import LostModels
from tuner.planning.trials import Trials
from tuner.planning.work import Turn, WorkSource
from tuner.record.events import FilesReleased, PassedOver
from tuner.record.retention.shared_files import missing_part
from tuner.record.trials import KeptFile, TrialRecord
from tuner.spec.commands.command import Command
from tuner.spec.search_file import SearchFile
from tuner.storage.store import Store, checksum


def _may_save(task: object) -> bool:
    """Returns whether a command looks as if it saved something. This is asked only if no trial could show that."""
    if not isinstance(task, Command):
        return False
    text = str(task)
    with suppress(OSError):
        text += task.entry.read_text(errors="replace") if task.entry else ""
    return re.search("trial_dir|save|dump|model", text) is not None


class WinnerModel(WorkSource):
    """Has a leader without a whole model trained again, or lets the best trial that has one win in its place.

    Another trial may lead after that, and is looked at in turn.

    Args:
        spec: The search file.
        trials: The run's trials.
        lost_models: Trains a leader again.
        store: The run's storage. A simulation has none.
    """

    turn = Turn.LAST

    def __init__(self, spec: SearchFile, trials: Trials, lost_models: LostModels, store: Store | None) -> None:
        self._spec = spec
        self._trials = trials
        self._state = trials.state
        self._write = trials.write
        self._lost_models = lost_models
        self._store = store
        self._verified: set[str] = set()

    def advance(self) -> bool:
        changed = self._secure()
        for trial in changed:
            self._trials.requeue(trial)
        return bool(changed)

    def _secure(self) -> list[TrialRecord]:
        """Checks the winner's files once nothing else is left to do, and returns the trials that this has changed."""
        state = self._state
        changed: list[TrialRecord] = []
        while (winner := state.winner()) and not winner.passed_over:
            if self._release_damaged(stored := state.model_of(winner)):
                return [*changed, stored]
            training = self._lost_models.training_of(winner)
            if not self._lacks_model(winner) and not training.has_lost_weights:
                break
            obstacle = self._lost_models.obstacle(training)
            if not obstacle:
                return [*changed, self._lost_models.restart(training)]
            if not self._lacks_model(winner) or not any(map(self._can_stand_in, state.trials.values())):
                break
            self._write(PassedOver(trial=winner.number, reason=f"it has no model, and {obstacle}"))
            changed.append(winner)
        return changed

    def failure(self) -> str | None:
        """Returns why the search has failed, if its code saves models and its winner is left without one."""
        state = self._state
        winner = state.winner()
        if not winner or not state.saves_models or state.is_stopping or not self._lacks_model(winner):
            return None
        obstacle = self._lost_models.obstacle(self._lost_models.training_of(winner))
        return f"the winner, {winner.label}, has no model, and {obstacle}"

    def _lacks_model(self, trial: TrialRecord) -> bool:
        """Returns whether the trial has no model, though its code saves one or may do so at its end."""
        state = self._state
        result = state.result(trial)
        if result.weights or result.training.has_lost_weights:
            return result.weights is None
        if result.training.repeats[result.repeat].has_loose_model:
            return False
        if state.saves_models:
            return True
        is_end_unseen = trial.state is TrialState.PLATEAUED and not state.counts[TrialState.COMPLETED]
        return is_end_unseen and _may_save(self._spec.task)

    def _can_stand_in(self, trial: TrialRecord) -> bool:
        return trial.score is not None and not self._state.unmet(trial) and not self._lacks_model(trial)

    def _release_damaged(self, training: TrialRecord) -> bool:
        """Lets go of weights that are not what the ledger says, and returns whether there were any."""
        weights = [repeat.weights for repeat in training.repeats if repeat.weights]
        damaged = [file.path for file in weights if not self._is_whole(file)]
        if damaged:
            self._write(FilesReleased(trial=training.number, paths=damaged))
        return bool(damaged)

    def _is_whole(self, file: KeptFile) -> bool:
        if self._store is None or file.path in self._verified:
            return True
        if missing_part(self._store, file.saved):
            return False
        with self._store.reading(file.path) as local:
            if checksum(local) != file.saved.crc:
                return False
        self._verified.add(file.path)
        return True
