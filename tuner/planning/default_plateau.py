"""When a flat score ends a trial, in a search whose file has no `plateau` key."""

from __future__ import annotations

from tuner.core.states import Phase
from tuner.methods.curves import Shape
from tuner.methods.reference import Reference
from tuner.record.lengths import MAX_ESTIMATED_FRACTION
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord
from tuner.spec.search_file import SearchFile


def ends_flat_trial(spec: SearchFile, state: RunState, reference: Reference, trial: TrialRecord) -> bool:
    """Returns whether a trial that the EWMA rule calls flat has nothing more to come, and need not reach its end."""
    if trial.is_retraining or reference.protects(trial) or not reference.knows_schedule(trial):
        return False
    if not spec.capabilities.leaves_model and _may_win(state, reference, trial):
        return False  # such code may save its model, or return its score, only at its end
    assert spec.settings.plateau
    evaluations = trial.current.evaluations
    first_flat = evaluations[-spec.settings.plateau.patience :][0]
    if first_flat.phase is not None:
        return first_flat.phase is Phase.SETTLED
    if reference.best is None:
        return False
    if trial.is_open_ended:
        length = state.length.usual
        has_outlasted = length and length.has_an_end and first_flat.at.fraction >= MAX_ESTIMATED_FRACTION
        if has_outlasted or not state.length.can_place(len(evaluations) - 1, evaluations[-1].at):
            return False
    best = reference.shapes[reference.best.number]
    if first_flat.at.fraction <= max(reference.last_change, best.last_gain):
        return False
    # Its own schedule may be later than theirs, as when a milestone or the number of epochs is tuned.
    own = Shape.of(trial.current, state.objective.sign)
    return own is not None and own.jumps >= best.jumps and own.rate_drops >= best.rate_drops


def _may_win(state: RunState, reference: Reference, trial: TrialRecord) -> bool:
    """Returns whether no finished trial is known to be ahead of this one."""
    best = reference.best
    if best is None or not best.state.is_trained or state.returns_other_scores or state.tradeoffs.also:
        return True
    if state.unmet(best) or best.score is None or trial.score is None:
        return True
    curves = [repeat.running.score for repeat in trial.repeats]  # their files may not be in the run yet
    return any(state.objective.is_better(score, than=best.score) for score in curves if score is not None)
