"""Trains a leader again that has no whole model."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tuner.core.decisions import Decision
from tuner.core.states import Cause, TrialState
from tuner.planning.trials import Trials
from tuner.planning.work import Offer, Work, WorkSource
from tuner.record.events import Restarted
from tuner.record.trials import TrialRecord
from tuner.spec.settings.amounts import ROUNDING

LOST = "it leads, and its model is gone or damaged"
UNSAVED = "it leads, and ended before it had saved a model"


def _latest_restart(trial: TrialRecord) -> str | None:
    return next((restart.event.reason for restart in reversed(trial.restarts) if not restart.event.is_rescored), None)


class LostModels(WorkSource):
    """Hands out the leaders that train again, ahead of new trials, which would use up the budget.

    The new training replaces the old one, score and all.
    """

    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._state = trials.state
        self._write = trials.write
        self._limits = trials.limits
        # A driver trains each trial again only once, so a file that never arrives cannot keep the search going.
        self._restarted = {trial.number: trial for trial in self._state.all_trials() if self._is_regaining(trial)}
        self._has_just_started = True

    @staticmethod
    def _is_regaining(trial: TrialRecord) -> bool:
        """Returns whether the trial is training again for its model, so that no rung or target may stop it."""
        return not trial.state.is_finished and _latest_restart(trial) in (LOST, UNSAVED)

    @staticmethod
    def runs_to_its_end(trial: TrialRecord) -> bool:
        """Returns whether no plateau may stop the trial either, since that could come before its save once more."""
        return _latest_restart(trial) == UNSAVED

    def advance(self) -> bool:
        """Restarts a leader that was left without its model before this driver began, and returns whether it did.

        This does not wait for the end of the search, by when new trials would have used up the budget.
        """
        state = self._state
        if not self._has_just_started or any(map(self._is_regaining, self._restarted.values())):
            return False
        self._has_just_started = False
        winner = state.winner()
        if winner is None:
            return False
        passed_over = state.ranked(trial for trial in state.trials.values() if trial.passed_over)
        to_beat = state.standing(state.leader() or winner)
        lacking = [trial for trial in passed_over if state.standing(replace(trial, passed_over=None)) < to_beat]
        if self.training_of(winner).has_lost_weights:
            lacking.append(winner)
        for training in map(self.training_of, lacking):
            if training.state.is_finished and not self.obstacle(training):
                self._has_just_started = True  # the next leader may lack its model too
                self._trials.requeue(self.restart(training))
                return True
        return False

    def offer(self) -> Offer | None:
        trial = self._next_to_resume()
        return partial(Work.training, trial) if trial else None

    def _next_to_resume(self) -> TrialRecord | None:
        """Returns a trial that waits to train again. A confirmation's retrainings have their own queue."""
        for trial in self._restarted.values():
            is_waiting = trial.state is TrialState.PAUSED and self._is_regaining(trial) and not trial.is_retraining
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

    def training_of(self, trial: TrialRecord) -> TrialRecord:
        """Returns the training that should give the trial's model. For a finalist, that may be one on a fresh seed."""
        state = self._state
        if (result := state.result(trial)).weights:
            return result.training
        retrainings = (other for other in state.retrainings.values() if other.origin.confirms == trial.number)
        return min((other for other in retrainings if other.state.is_trained), key=state.standing, default=trial)

    def _limit_reached(self) -> str | None:
        search = self._limits.search
        if self._state.is_stopping:
            return "was stopped by `tuner stop`"
        if self._limits.seconds_left <= 0:
            return f"reached the timeout of {search.timeout}"
        if self._limits.budget_left < -ROUNDING:  # and not at zero, since scripts save after their last score
            return f"reached the budget of {search.budget}"
        return None

    def obstacle(self, training: TrialRecord) -> str | None:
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
        if was_in_vain or training.number in self._restarted:
            return "training it again gave none"
        # Each try wipes a score, so a fault that would hit them all must not go down the whole leaderboard.
        if failed := [trial for trial in self._restarted.values() if trial.state is TrialState.FAILED]:
            return f"{failed[0].label} failed when it was trained again"
        return None

    def restart(self, training: TrialRecord) -> TrialRecord:
        """Wipes the training's repeats that have no model, and returns it."""
        reason = LOST if training.has_lost_weights else UNSAVED
        for index, repeat in enumerate(training.repeats):
            if repeat.evaluations and repeat.weights is None:
                self._write(Restarted(trial=training.number, repeat=index, reason=reason, seed=repeat.seed))
        self._restarted[training.number] = training
        return training
