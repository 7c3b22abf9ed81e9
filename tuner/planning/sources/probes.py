"""Has a worker find out which keys population-based training may mutate, before any trial is forked."""

from __future__ import annotations

from tuner.core.decisions import Outcome
from tuner.core.states import AttemptKind, Cause, TrialState
from tuner.methods.schedulers.mutation import Mutator
from tuner.planning.attempts import Variant
from tuner.planning.faults import MAX_LOST_WORKERS
from tuner.planning.trials import Trials
from tuner.planning.work import Offer, Work, WorkSource
from tuner.record.events import FilesReleased
from tuner.record.trials import TrialRecord
from tuner.spec.search_file import SearchFile
from tuner.spec.settings.blocks import Loop


class Probes(WorkSource):
    """Hands out the first paused trial that has a key which no probe has seen yet.

    Args:
        spec: The search file.
        trials: The run's trials.
        mutator: Knows the keys of each trial.
    """

    def __init__(self, spec: SearchFile, trials: Trials, mutator: Mutator) -> None:
        self._spec = spec
        self._trials = trials
        self._state = trials.state
        self._mutator = mutator
        self._lost_workers = 0

    def offer(self) -> Offer | None:
        trials = self._trials
        if trials.limits.reason_to_stop_now() or any(running.source is self for running in trials.running.values()):
            return None
        for trial in trials.at_rungs.values():
            if trial.can_fork and self._mutator.unprobed(trial):
                return lambda: Work(trial, AttemptKind.PROBE, 0, self._variants(trial))
        return None

    def _variants(self, trial: TrialRecord) -> dict[str, list[Variant]]:
        variants = {}
        for dimension in self._mutator.unprobed(trial):
            found = self._mutator.far_variants(trial, dimension)
            variants[dimension.id] = [Variant(far.params, far.config, Loop.model_validate(far.loop)) for far in found]
        return variants

    def after_attempt(self, trial: TrialRecord, kind: AttemptKind, outcome: Outcome) -> str | None:
        """Takes note of how any attempt has ended, and returns why the search cannot go on, if it cannot."""
        if kind is AttemptKind.PROBE:
            return self._after_probe(trial, outcome)
        has_never_paused = len(trial.attempts) == 1 and not self._state.why_fixed and self._mutator.unprobed(trial)
        if has_never_paused and trial.state is TrialState.COMPLETED and trial.cause is not Cause.STOPPED:
            fix = "Make search.exploit_every shorter than its training"
            if not self._spec.capabilities.can_pause:
                fix += ", pass a checkpoint to tuner.report in each pass, and load it from tuner.get_checkpoint()"
            return f"{trial.label} reached its end with no checkpoint that `method: pbt` could fork. {fix}"
        return None

    def _after_probe(self, trial: TrialRecord, outcome: Outcome) -> str | None:
        if outcome.damaged_path:
            self._trials.write(FilesReleased(trial=trial.number, paths=[outcome.damaged_path]))
        self._lost_workers += outcome.cause in (Cause.LOST_WORKER, Cause.TRANSIENT)
        if outcome.state is TrialState.FAILED or self._lost_workers > MAX_LOST_WORKERS:
            return f"`method: pbt` cannot start a trial from the checkpoint of {trial.label}: {outcome.reason}"
        why_fixed = self._state.why_fixed
        dimensions = self._spec.configs.space.dimensions.values()
        tuned = [dimension for dimension in dimensions if dimension.target and dimension.distribution.size > 1]
        has_forks = any(other.current.ancestors for other in self._state.trials.values())
        if has_forks or not all(why_fixed.get(dimension.id) for dimension in tuned):
            return None
        reasons = "; ".join(f"{dimension.label}: {why_fixed[dimension.id]}" for dimension in tuned)
        fix = "Tune one such as a learning rate"
        if "would overwrite" in reasons:
            fix = "Set such a value from the config after the load, as with an estimator's set_params"
        return f"`method: pbt` has no key to mutate ({reasons}). {fix}, or use `method: auto`"
