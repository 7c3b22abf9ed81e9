"""Asynchronous successive halving (ASHA) in its stopping form.

See Li et al. 2020, "A System for Massively Parallel Hyperparameter Tuning".
"""

from __future__ import annotations

from tuner.core.decisions import Decision
from tuner.core.states import Cause, TrialState
from tuner.methods.schedulers.base import Scheduler, SchedulingContext
from tuner.methods.schedulers.rungs import Place, Rungs
from tuner.record.text import counted
from tuner.record.trials import TrialRecord


def describe_place(place: Place) -> str:
    """Returns why a trial stops at a rung. A trial that leads there stops for another reason than its place."""
    if place.better:
        return f"placed {place.better + 1} of {place.entries} at rung {place.rung}"
    if place.tied:
        return f"tied with {counted(place.tied, 'other')} at rung {place.rung}, where not all can train on"
    return f"other trials went first at rung {place.rung}"


def stop_at_rung(place: Place, state: TrialState) -> Decision:
    """Returns the order to leave a trial in `state`, paused or pruned, with its place as the reason."""
    return Decision(state, describe_place(place), Cause.RUNG)


class StoppingAsha(Scheduler):
    """Prunes a trial that is outside the best 1/factor of those that have reached its rung."""

    acts_only_at_rungs = True

    def __init__(self, rungs: Rungs) -> None:
        self._rungs = rungs

    def observe(self, trial: TrialRecord) -> None:
        self._rungs.update(trial)

    def on_result(self, trial: TrialRecord, context: SchedulingContext) -> Decision | None:
        if self._rungs.should_prune(trial):
            return stop_at_rung(self._rungs.place(trial), TrialState.PRUNED)
        return None
