"""Before a run is resumed: squaring its record with the files that are really there, and reopening failed trials."""

from __future__ import annotations

from collections.abc import Callable

from tuner.core.states import Cause, TrialState
from tuner.record.events import Event, FilesReleased, Restarted
from tuner.record.shared_files import missing_part
from tuner.record.state import RunState
from tuner.record.storage import Store
from tuner.record.trials import KeptFile, TrialRecord
from tuner.search.faults import restarts_for_lost_weights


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
    if winner := state.winner():
        for restart in restarts_for_lost_weights(state.model_of(winner)):
            write(restart)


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


def reopen_unscored(state: RunState, write: Callable[[Event], None]) -> None:
    """Starts a run's trials again, after a change of its task or its objective before any score was settled."""
    reopen_failed(state, write)
    for trial in state.all_trials():
        if trial.has_provisional_scores:
            reason = "the task or the objective has changed"
            write(Restarted(trial=trial.number, repeat=trial.repeat, reason=reason, seed=trial.current.seed))


def _checkpoint_to_retry_from(trial: TrialRecord) -> KeptFile | None:
    checkpoint = trial.latest_checkpoint(trial.repeat)
    if trial.state is not TrialState.FAILED or checkpoint is None:
        return None
    was_tried = any(restart.event.checkpoint == checkpoint.path for restart in trial.restarts)
    if was_tried and trial.cause is Cause.EXCEPTION:
        return None  # the checkpoint itself may be at fault, for example if it no longer fits the edited task
    return checkpoint
