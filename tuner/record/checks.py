"""What the record says of the safety net's checks."""

from __future__ import annotations

from tuner.core.states import CheckKind, CheckOutcome
from tuner.record.events import Checked
from tuner.record.state import RunState


def checks_of_code(state: RunState, driver: int) -> list[Checked]:
    """Returns the checks of the version of the task's code that this driver ran."""
    if not state.checks or not state.drivers:
        return []
    source = state.drivers[driver].source
    return [check.event for check in state.checks if state.drivers[check.driver].source == source]


def has_failed_check(state: RunState, driver: int) -> bool:
    """Returns whether the state that this driver's code saves is known to be incomplete."""
    return any(check.outcome is CheckOutcome.FAILED for check in checks_of_code(state, driver))


def warning_for(check: Checked) -> str:
    """Returns the sentences that tell the user of a failed check."""
    consequence = "No more trials of this search are paused."
    if check.kind is CheckKind.WINNER:
        consequence = "No more trials of this search are paused, and load_best may not give the model that scored."
    if check.of is None:  # nothing was resumed: the code was seen to keep state that no checkpoint can hold
        return f"{check.message} {consequence}"
    return f"The {check.kind} check failed. {check.message} {consequence}"


def check_warnings(state: RunState) -> list[str]:
    """Returns a warning for each failed check of the latest code, or of the code that trained the winner."""
    if not any(check.event.outcome is CheckOutcome.FAILED for check in state.checks):
        return []  # without a look at every trial for the winner
    checks = checks_of_code(state, -1)
    winner = state.winner()
    if winner and (weights := state.best_weights(winner)):
        checks += checks_of_code(state, weights.driver)
    latest_of_kind = {check.kind: check for check in checks if check.outcome is CheckOutcome.FAILED}
    return [warning_for(check) for check in latest_of_kind.values()]
