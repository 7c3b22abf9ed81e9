"""`search.pruner`: one of Optuna's pruners, as a scheduler."""

from __future__ import annotations

from optuna.pruners import BasePruner

from tuner.core.decisions import Decision
from tuner.core.states import TrialState
from tuner.methods.optuna.frozen import directions_of, frozen_trial
from tuner.methods.optuna.host import Host, failure
from tuner.methods.optuna.space import OptunaSpace
from tuner.methods.optuna.study import Storage, Study
from tuner.methods.schedulers.base import Scheduler, SchedulingContext
from tuner.record.events import StudyAttributesSet, TrialAttributesSet
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord


class OptunaPruner(Scheduler):
    """Asks a pruner about each evaluation, or about each `should_prune` of an Optuna objective.

    It has a study of its own, with the run's numbers and its first objective. So it never waits for a slow sampler,
    and works beside any method.

    Args:
        pruner: The pruner.
        name: The run's name, from which Hyperband assigns brackets.
        state: The run's record.
        space: Gives each trial's parameters.
        host: The planner.
    """

    def __init__(self, pruner: BasePruner, name: str, state: RunState, space: OptunaSpace, host: Host) -> None:
        self.acts_only_at_rungs = state.has_optuna_objective  # which asks by itself
        self.pruner = pruner
        self._state = state
        self._space = space
        self._host = host
        self._storage = Storage(name, directions_of(state)[:1])
        self._storage.restore(state.study.user_attrs, state.study.system_attrs)
        self._study = Study(self._storage, pruner=pruner)
        self._changed: set[int] = set()

    def observe(self, trial: TrialRecord) -> None:
        self._changed.add(trial.number)

    def on_result(self, trial: TrialRecord, context: SchedulingContext) -> Decision | None:
        if self._state.has_optuna_objective or not self.should_prune(trial):
            return None
        return Decision(TrialState.PRUNED, f"stopped by {type(self.pruner).__name__} at step {len(trial.scores) - 1}")

    def should_prune(self, trial: TrialRecord) -> bool:
        """Returns the pruner's verdict on the trial as it stands."""
        self.observe(trial)
        self._catch_up()
        try:
            verdict = bool(self.pruner.prune(self._study, self._storage.get_trial(trial.number)))
        except Exception as error:
            self._host.halt(failure(self.pruner, error))
            return False
        for number, attributes in self._storage.take_changes({None, trial.number}).items():
            if number is None:
                self._host.write(StudyAttributesSet(**attributes))  # type: ignore[arg-type]
            else:
                self._host.write(TrialAttributesSet(trial=number, repeat=0, **attributes))  # type: ignore[arg-type]
        return verdict

    def _catch_up(self) -> None:
        for number in sorted(self._changed):
            trial = self._state.trials[number]
            recorded = frozen_trial(self._state, trial, self._space.params_of(trial), is_for_pruner=True)
            if number >= self._storage.size:
                self._storage.append(recorded, number)
                continue
            self._storage.update(number, recorded)
            if recorded.state.is_finished():
                self._storage.set_trial_state_values(number, recorded.state, recorded.values)
        self._changed.clear()
