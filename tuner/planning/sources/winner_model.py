"""Sees to it that a search does not complete without its winner's model."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tuner.core.decisions import Decision
from tuner.core.states import Cause, TrialState
from tuner.planning.trials import Trials
from tuner.planning.work import Offer, Turn, Work, WorkSource
from tuner.record.events import FilesReleased, PassedOver, Restarted
from tuner.record.retention.shared_files import missing_part
from tuner.record.trials import KeptFile, TrialRecord
from tuner.spec.commands.command import Command
from tuner.spec.search_file import SearchFile
from tuner.spec.settings.amounts import ROUNDING
from tuner.storage.store import Store, checksum

LOST = "it leads, and its model is gone or damaged"
UNSAVED = "it leads, and ended before it had saved a model"


def _may_save(task: object) -> bool:
    """Returns whether a command looks as if it saved something. This is asked only if no trial could show that."""
    if not isinstance(task, Command):
        return False
    text = str(task)
    with suppress(OSError):
        text += task.entry.read_text(errors="replace") if task.entry else ""
    return re.search("trial_dir|save|dump|model", text) is not None


def _latest_restart(trial: TrialRecord) -> str | None:
    return next((restart.event.reason for restart in reversed(trial.restarts) if not restart.event.is_rescored), None)


class WinnerModel(WorkSource):
    """Trains a leader without a whole model again, or lets the best trial that has one win in its place.

    The new training replaces the old one, score and all. So another trial may lead after it, and is looked at in turn.

    Args:
        spec: The search file.
        trials: The run's trials.
        store: The run's storage. A simulation has none.
    """

    turn = Turn.LAST

    def __init__(self, spec: SearchFile, trials: Trials, store: Store | None) -> None:
        state = trials.state
        self._spec = spec
        self._trials = trials
        self._state = state
        self._write = trials.write
        self._limits = trials.limits
        self._store = store
        self._verified: set[str] = set()
        # A driver trains each trial again only once, so a file that never arrives cannot keep the search going.
        self._retrained = {trial.number: trial for trial in state.all_trials() if self.is_retraining(trial)}
        self._has_just_started = True

    @staticmethod
    def is_retraining(trial: TrialRecord) -> bool:
        """Returns whether the trial is training again for its model, so that no rung or target may stop it."""
        return not trial.state.is_finished and _latest_restart(trial) in (LOST, UNSAVED)

    @staticmethod
    def runs_to_its_end(trial: TrialRecord) -> bool:
        """Returns whether no plateau may stop the trial either, since that could come before its save once more."""
        return _latest_restart(trial) == UNSAVED

    def advance(self) -> bool:
        changed = self._secure()
        for trial in changed:
            self._trials.requeue(trial)
        return bool(changed)

    def offer(self) -> Offer | None:
        trial = self._next_to_resume()
        return partial(Work.training, trial) if trial else None

    def _next_to_resume(self) -> TrialRecord | None:
        """Returns a trial that waits to train again. A confirmation's retrainings have their own queue."""
        for trial in self._retrained.values():
            is_waiting = trial.state is TrialState.PAUSED and self.is_retraining(trial) and not trial.is_retraining
            if is_waiting and not self._limit_reached():
                return trial
        return None

    def decide(self, trial: TrialRecord, *, is_asking: bool) -> Decision | None:
        if limit := self._limit_reached():
            return Decision.pause(f"the search {limit}", Cause.LIMIT)
        may_be_endless = trial.is_open_ended and not self._state.counts[TrialState.COMPLETED]
        if may_be_endless and len(trial.current.evaluations) > max(200, 10 * len(trial.restarts[-1].scores)):
            return Decision(TrialState.PLATEAUED, "it went on far beyond its first training, without an end")
        return None

    def regain_lost(self) -> bool:
        """Restarts a leader that was left without its model before this driver began, and returns whether it did.

        This does not wait for the end of the search, by when new trials would have used up the budget.
        """
        state = self._state
        if not self._has_just_started or any(map(self.is_retraining, self._retrained.values())):
            return False
        self._has_just_started = False
        winner = state.winner()
        if winner is None:
            return False
        passed_over = state.ranked(trial for trial in state.trials.values() if trial.passed_over)
        to_beat = state.standing(state.leader() or winner)
        lacking = [trial for trial in passed_over if state.standing(replace(trial, passed_over=None)) < to_beat]
        if self._training_of(winner).has_lost_weights:
            lacking.append(winner)
        for training in map(self._training_of, lacking):
            if training.state.is_finished and not self._obstacle(training):
                self._has_just_started = True  # the next leader may lack its model too
                self._trials.requeue(self._restart(training))
                return True
        return False

    def _secure(self) -> list[TrialRecord]:
        """Checks the winner's files once nothing else is left to do, and returns the trials that this has changed."""
        state = self._state
        changed: list[TrialRecord] = []
        while (winner := state.winner()) and not winner.passed_over:
            if self._release_damaged(stored := state.model_of(winner)):
                return [*changed, stored]
            training = self._training_of(winner)
            if not self._lacks_model(winner) and not training.has_lost_weights:
                break
            obstacle = self._obstacle(training)
            if not obstacle:
                return [*changed, self._restart(training)]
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
        return f"the winner, {winner.label}, has no model, and {self._obstacle(self._training_of(winner))}"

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

    def _training_of(self, trial: TrialRecord) -> TrialRecord:
        """Returns the training that should give the trial's model. For a finalist, that may be one on a fresh seed."""
        state = self._state
        if (result := state.result(trial)).weights:
            return result.training
        retrainings = (other for other in state.retrainings.values() if other.origin.confirms == trial.number)
        return min((other for other in retrainings if other.state.is_trained), key=state.standing, default=trial)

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

    def _limit_reached(self) -> str | None:
        search = self._limits.search
        if self._state.is_stopping:
            return "was stopped by `tuner stop`"
        if self._limits.seconds_left <= 0:
            return f"reached the timeout of {search.timeout}"
        if self._limits.budget_left < -ROUNDING:  # and not at zero, since scripts save after their last score
            return f"reached the budget of {search.budget}"
        return None

    def _obstacle(self, training: TrialRecord) -> str | None:
        """Returns why the training cannot be done again, or None if it can."""
        limits = self._limits
        if self._state.is_stopping or training.was_stopped:
            return "was stopped by `tuner stop`"
        repeats = training.repeats
        share = sum(repeat.weights is None or not repeat.ended for repeat in repeats) / len(repeats)
        if (budget := limits.search.budget) and (
            limits.budget_left <= 0 or share * limits.whole_cost(training, budget.unit) > limits.budget_left + ROUNDING
        ):
            return "search.budget has too little left to train it again"
        if share * training.seconds_held / (training.progress or 1) >= limits.seconds_left:
            return "search.timeout has too little left to train it again"
        was_in_vain = self.runs_to_its_end(training) and training.state.is_trained and not training.has_lost_weights
        if was_in_vain or training.number in self._retrained:
            return "training it again gave none"
        # Each try wipes a score, so a fault that would hit them all must not go down the whole leaderboard.
        if failed := [trial for trial in self._retrained.values() if trial.state is TrialState.FAILED]:
            return f"{failed[0].label} failed when it was trained again"
        return None

    def _restart(self, training: TrialRecord) -> TrialRecord:
        reason = LOST if training.has_lost_weights else UNSAVED
        for index, repeat in enumerate(training.repeats):
            if repeat.evaluations and repeat.weights is None:
                self._write(Restarted(trial=training.number, repeat=index, reason=reason, seed=repeat.seed))
        self._retrained[training.number] = training
        return training


class LostModels(WorkSource):
    """Lets the leaders that train again go ahead of new trials, which would use up the budget."""

    def __init__(self, winner_model: WinnerModel) -> None:
        self._winner_model = winner_model

    def advance(self) -> bool:
        return self._winner_model.regain_lost()

    def offer(self) -> Offer | None:
        return self._winner_model.offer()

    def decide(self, trial: TrialRecord, *, is_asking: bool) -> Decision | None:
        return self._winner_model.decide(trial, is_asking=is_asking)
