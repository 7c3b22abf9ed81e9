"""The reference trial, which trains to its end undisturbed, and what it and later finished trials have shown."""

from __future__ import annotations

from tuner.core.states import TrialState
from tuner.methods.curves import Shape
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord


class Reference:
    """Knows which trials no rule may stop, and what the finished curves say of the schedule.

    Attributes:
        shapes: Of the trials whose first repeat has ended, by number.
        best: The best of those trials.
        warmup_end: The share of the length for which the learning rate rose in every one of them.
        has_seen_a_warmup: Whether it rose in any.
        last_change: The latest share of the length at which a rate changed or a curve jumped.
        version: Rises whenever any of these may have changed.
    """

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._first = 0  # no trial before this one can be the reference
        self._baseline: TrialRecord | None = None
        self._protected: set[int] | None = None  # kept until a trial changes, since schedulers ask often
        self.version = 0
        self.forget()

    def forget(self) -> None:
        """Drops what the curves have shown, because their positions have changed."""
        self.shapes: dict[int, Shape] = {}
        self.best: TrialRecord | None = None
        self.warmup_end = 0.0
        self.has_seen_a_warmup = False
        self.last_change = 0.0
        self.version += 1

    def observe(self, trial: TrialRecord) -> None:
        """Takes note of a trial that is new or has changed."""
        state = self._state
        self._protected = None
        if trial.may_be_baseline and (self._baseline is None or trial.name == "baseline"):
            self._baseline = state.baseline()
        self._first = min(self._first, trial.number)  # it may have been started again
        if not trial.repeats[0].ended:
            if self.shapes.pop(trial.number, None):  # it has been started again
                self.best = min((state.trials[number] for number in self.shapes), key=state.standing, default=None)
                self.version += 1
            return
        if trial.number not in self.shapes and (shape := Shape.of(trial.repeats[0], state.objective.sign)):
            self.warmup_end = min(self.warmup_end, shape.warmup_end) if self.shapes else shape.warmup_end
            self.has_seen_a_warmup |= shape.warmup_end > 0
            self.last_change = max(self.last_change, shape.last_jump, shape.last_rate_change)
            self.shapes[trial.number] = shape
            self.version += 1
        if trial.number in self.shapes:
            self.best = min(self.best or trial, trial, key=state.standing)

    def protected(self) -> set[int]:
        """Returns the numbers of the reference and the baseline."""
        if self._protected is None:
            self._protected = {trial.number for trial in (self._baseline, self._trial()) if trial}
        return self._protected

    def protects(self, trial: TrialRecord) -> bool:
        """Returns whether the trial is the reference or the baseline."""
        return trial.number in self.protected()

    def knows_schedule(self, trial: TrialRecord) -> bool:
        """Returns whether the trial's task says what its schedule does, or a finished curve shows it."""
        evaluations = trial.current.evaluations
        return bool(self.shapes) or (bool(evaluations) and evaluations[-1].phase is not None)

    def _trial(self) -> TrialRecord | None:
        """Returns the first trial. If that cannot reach its end, the next takes its place."""
        state = self._state
        while self._first < state.next_number:
            trial = state.trials.get(self._first)
            if trial and not trial.state.has_crashed and trial.state is not TrialState.PRUNED:
                return trial
            self._first += 1
        return None
