"""Notices early when a search cannot succeed, so that it does not spend its limits on one mistake."""

from __future__ import annotations

from tuner.core.states import Cause, TrialState
from tuner.planning import endings, faults
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord
from tuner.spec.settings.blocks import Search


class FailFast:
    """Judges the trials of one driver as they end.

    Args:
        search: The search's settings.
        state: The run.
    """

    def __init__(self, search: Search, state: RunState) -> None:
        self._search = search
        self._state = state
        self._first_started: dict[int, TrialRecord] = {}

    def on_start(self, trial: TrialRecord) -> None:
        """Notes that an attempt at the trial starts."""
        if len(self._first_started) < faults.FAIL_FAST_TRIALS:
            self._first_started[trial.number] = trial

    def reason_to_give_up(self, trial: TrialRecord, *, owes_final: bool) -> str | None:
        """Returns why the search should fail, now that an attempt at this trial has ended, or None if it should not."""
        if trial.is_retraining:
            return None
        if trial.state.is_trained and not owes_final and (error := endings.unknown_metric(self._state, trial)):
            return error
        if trial.state is TrialState.DIVERGED and self._search.on_diverged == "stop":
            return f"{trial.label} diverged, and search.on_diverged is stop"
        if trial.cause is Cause.BAD_REPORT and not self._has_any_score():
            return f"{trial.label} gave no score"
        if faults.all_fail_alike(list(self._first_started.values())) and not self._has_any_score():
            return f"the first {faults.FAIL_FAST_TRIALS} trials all failed in the same way"
        return None

    def _has_any_score(self) -> bool:
        trials = self._state.trials.values()
        return any(trial.score is not None and not trial.has_provisional_scores for trial in trials)
