"""Before a run is resumed: squaring its record with the files that are really there, and reopening failed trials."""

from __future__ import annotations

from collections.abc import Callable

from tuner.core.states import Cause, TrialState
from tuner.record.events import Event, FilesReleased, Restarted
from tuner.record.retention.shared_files import missing_part
from tuner.record.state import RunState
from tuner.record.trials import KeptFile, TrialRecord
from tuner.storage.store import Store


def forget_missing_files(
    state: RunState, store: Store, write: Callable[[Event], None], warn: Callable[[str], None]
) -> None:
    """Releases files that are gone. Their trials resume from an earlier checkpoint, or train again from the start."""
    for trial in state.all_trials():
        missing = []
        for file in trial.files():
            if part := missing_part(store, file.saved):
                warn(f"{store.address(part)} is missing or damaged, so {trial.label} has to do without it.")
                missing.append(file.path)
        if missing:
            write(FilesReleased(trial=trial.number, paths=missing))


def reopen_failed(state: RunState, write: Callable[[Event], None]) -> None:
    """Lets crashed trials train again: from their checkpoint where they kept one, or else from their start."""
    for trial in state.all_trials():
        if not trial.state.has_crashed:
            continue
        reason = f"retried after it {trial.state}: {trial.reason}"
        if checkpoint := _checkpoint_to_retry_from(trial):
            write(Restarted(trial=trial.number, repeat=trial.repeat, reason=reason, checkpoint=checkpoint.path))
        else:
            write(Restarted(trial=trial.number, repeat=trial.repeat, reason=reason, seed=trial.current.seed))


def reopen_after_a_fix(state: RunState, write: Callable[[Event], None], *, is_corrected: bool) -> None:
    """Starts the trials again that stopped the search, and those that a corrected task or objective concerns."""
    for trial in state.all_trials():
        has_void_scores = trial.has_provisional_scores or (trial.current.source is not None and state.series is None)
        if trial.cause is Cause.BAD_SETUP or (is_corrected and (trial.state.has_crashed or has_void_scores)):
            reason = "the task or the objective has changed" if is_corrected else "it had stopped the search"
            write(Restarted(trial=trial.number, repeat=trial.repeat, reason=reason, seed=trial.current.seed))


def _checkpoint_to_retry_from(trial: TrialRecord) -> KeptFile | None:
    checkpoint = trial.latest_checkpoint(trial.repeat)
    if trial.state is not TrialState.FAILED or checkpoint is None:
        return None
    was_tried = any(restart.event.checkpoint == checkpoint.path for restart in trial.restarts)
    if was_tried and trial.cause is Cause.EXCEPTION:
        return None  # the checkpoint itself may be at fault, for example if it no longer fits the edited task
    return checkpoint
