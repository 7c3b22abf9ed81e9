"""When the safety net's checks run, and what a search may rely on afterwards."""

from __future__ import annotations

from tuner.core.states import AttemptKind, CheckKind, CheckOutcome
from tuner.planning.attempts import Attempt
from tuner.record.checks import checks_of_code, has_failed_check
from tuner.record.events import Checked
from tuner.record.state import RunState
from tuner.record.trials import KeptFile, TrialRecord

MIN_CHECK_SECONDS = 300


class SafetyNet:
    """Schedules one check of a resume for each version of the code, and one check of each winner.

    Args:
        state: The run.
        is_on: Whether checks run, and whether their failures count.
        is_task: Whether the code is a `Task`. Code with its own loop is only compared with its checkpoint at a resume.
    """

    def __init__(self, state: RunState, *, is_on: bool, is_task: bool = True) -> None:
        self.is_on = is_on
        self.checking: int | None = None  # the trial whose resume is being checked
        self._state = state
        self._runs_checks = is_on and is_task

    @property
    def allows_pauses(self) -> bool:
        return not (self.is_on and has_failed_check(self._state, -1))

    def trusts(self, checkpoint: KeptFile) -> bool:
        """Returns whether a trial may resume from the checkpoint, or has to train again from its start."""
        return not (self.is_on and has_failed_check(self._state, checkpoint.driver))

    def can_compare(self, checkpoint: KeptFile) -> bool:
        """Returns whether a trial restored from the checkpoint should match it, which edited code need not."""
        drivers = self._state.drivers
        return self.is_on and drivers[checkpoint.driver].source == drivers[-1].source

    def claim_resume_check(self, trial: TrialRecord) -> bool:
        """Returns whether this trial's pause is the one to check, and if so notes that the check is under way."""
        if not self._runs_checks or self.checking is not None or not self._owes_resume_check():
            return False
        self.checking = trial.number
        return True

    def on_attempt_ended(self, trial: TrialRecord) -> None:
        """Notes that the trial is checking nothing any more."""
        if self.checking == trial.number:
            self.checking = None

    def owes_winner_check(self, winner: TrialRecord) -> bool:
        """Returns whether the winner's weights were saved for a check that has not run yet."""
        weights = self._state.best_weights(winner)
        if not self._runs_checks or weights is None:
            return False
        if not self._state.drivers[weights.driver].settings["search"].get("verify"):
            return False
        checks = (check.event for check in self._state.checks)
        return not any(check.kind is CheckKind.WINNER and check.of == weights.path for check in checks)

    def skipped_check(self, trial: TrialRecord, attempt: Attempt, reason: str | None) -> Checked | None:
        """Returns the event for a check that has ended without a result, or None if it gave one."""
        if attempt.kind is AttemptKind.CHECK and attempt.weights and self.owes_winner_check(trial):
            kind = CheckKind.WINNER
            path = attempt.weights.path
        elif attempt.kind is AttemptKind.TRAIN and self._owes_resume_check():
            kind = CheckKind.RESUME
            path = None
        else:
            return None
        return Checked(
            trial=trial.number, repeat=attempt.repeat, kind=kind, outcome=CheckOutcome.SKIPPED, of=path, message=reason
        )

    @staticmethod
    def seconds_for_check(trial: TrialRecord) -> float:
        """Returns a time limit that one setup and a few evaluations of this trial stay well within."""
        return MIN_CHECK_SECONDS + 10 * trial.seconds_held

    def _owes_resume_check(self) -> bool:
        return not any(check.kind is CheckKind.RESUME for check in checks_of_code(self._state, -1))
