"""The events that record how an attempt has ended."""

from __future__ import annotations

from dataclasses import replace

from tuner.core.decisions import Outcome
from tuner.core.states import AttemptKind, Cause, TrialState
from tuner.errors import suggest
from tuner.methods.schedulers.rungs import trails_after_repeat
from tuner.record.events import FinalEvaluated, StateChanged
from tuner.record.state import RunState
from tuner.record.trials import Repeat, TrialRecord

MAX_FINAL_ATTEMPTS = 2


def state_change(state: RunState, trial: TrialRecord, repeat: int, outcome: Outcome, *, prunes: bool) -> StateChanged:
    """Returns the trial's new state. A worker knows only of one repeat, and the trial ends with its last."""
    change = StateChanged(
        trial=trial.number,
        repeat=repeat,
        state=outcome.state,
        reason=outcome.reason,
        cause=outcome.cause,
        traceback=outcome.traceback,
        at=outcome.at,
    )
    if not outcome.state.is_trained:
        return change
    if trial.repeats[repeat].evaluations and trial.repeats[repeat].score is None:
        return replace(change, state=TrialState.DIVERGED, reason=f"{state.objective.metric} was never finite")
    change = replace(change, repeat_ended=outcome.state)
    done = trial.repeat + 1
    if outcome.cause is Cause.STOPPED or all(later.ended for later in trial.repeats[done:]):
        return change
    if prunes and not state.tradeoffs and trails_after_repeat(state, trial):
        return replace(change, state=TrialState.PRUNED, reason=f"behind after {done} of {len(trial.repeats)} repeats")
    return replace(change, state=TrialState.PAUSED, reason="waiting for its next repeat", cause=Cause.NEXT_REPEAT)


def lacks_final(repeat: Repeat) -> bool:
    """Returns whether the repeat has weights that have had no final evaluation."""
    return repeat.weights is not None and repeat.final is None


def failed_final(trial: TrialRecord, repeat: int, outcome: Outcome) -> FinalEvaluated | None:
    """Returns the record of a failed final evaluation, or None if it succeeded or deserves another attempt."""
    if not lacks_final(trial.repeats[repeat]):
        return None
    if outcome.state is TrialState.PAUSED:
        was_cut_short = outcome.cause in (Cause.LIMIT, Cause.INTERRUPTED, Cause.STORAGE)
        attempts = sum(attempt.kind is AttemptKind.FINAL and attempt.repeat == repeat for attempt in trial.attempts)
        if was_cut_short or attempts < MAX_FINAL_ATTEMPTS:
            return None
    return FinalEvaluated(
        trial=trial.number, repeat=repeat, metrics=None, error=outcome.reason, traceback=outcome.traceback
    )


def unknown_metric(state: RunState, trial: TrialRecord) -> str | None:
    """Returns the error if a condition or a further objective names a metric that this and every other trial lack."""
    for name in state.tradeoffs.metrics:
        if name not in trial.metrics and not any(name in other.metrics for other in state.trials.values()):
            names = list(trial.metrics)
            hint = suggest(name, names).removesuffix(".")
            return f"the objective names the metric {name!r}, but {trial.label} gave only {', '.join(names)}. {hint}"
    return None


def why_no_winner(state: RunState, reason_for_ending: str) -> str:
    """Returns the reason for which a search has failed that ran to its end."""
    scored = [trial for trial in state.trials.values() if trial.score is not None]
    if scored:
        conditions = " and ".join(map(str, state.tradeoffs.conditions or state.unmet(scored[0])))
        return unknown_metric(state, scored[0]) or f"{reason_for_ending} before any trial met {conditions}"
    if any(trial.state.has_crashed for trial in state.trials.values()):
        return "no trial gave a score"
    return f"{reason_for_ending} before any trial gave a score"
