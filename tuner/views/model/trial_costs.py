"""What trials have cost and how far they have got, as a guide to those that are still to train."""

from __future__ import annotations

import random
import statistics
from bisect import bisect_right
from collections.abc import Callable, Sequence

from tuner.core.states import AttemptKind, TrialState
from tuner.record.trials import TrialRecord

MIN_TRAINING_SHARE = 0.1  # of a trial's time, which bounds the harm of an overhead that is guessed too high


def own_progress(trial: TrialRecord) -> float:
    """Returns the share of a whole training that a trial has done itself, and not taken over from its parent."""
    current = trial.current
    return trial.progress - (current.evaluations[current.inherited - 1].at.fraction if current.inherited else 0)


def _overhead_of(trial: TrialRecord) -> float | None:
    """Returns the time of the trial's latest attempt that the pace of its evaluations does not account for."""
    if not trial.attempts or (attempt := trial.attempts[-1]).kind is not AttemptKind.TRAIN:
        return None
    evaluations = trial.repeats[attempt.repeat].evaluations
    earlier = bisect_right(evaluations, attempt.time, key=lambda evaluation: evaluation.time)
    if len(evaluations) - earlier < 2:
        return None
    first, last = evaluations[earlier], evaluations[-1]
    if last.at.fraction <= first.at.fraction:
        return None
    start = evaluations[earlier - 1].at.fraction if earlier else 0.0
    pace = (last.time - first.time) / (last.at.fraction - first.at.fraction)
    return max(0.0, attempt.seconds - pace * (last.at.fraction - start))


class Costs:
    """The time for which trials hold a worker. One of them must have made progress.

    Attributes:
        overhead: What an attempt takes beside its training, to set up and to save. A trial that stopped at the first
            rung would seem far slower than it is, if that were counted as training.
        usual_whole: What a whole training takes on average, with all overheads.
    """

    def __init__(self, trials: Sequence[TrialRecord], seconds: float) -> None:
        self._seconds = seconds
        overheads = [overhead for overhead in map(_overhead_of, trials) if overhead is not None]
        self.overhead = statistics.median_low(overheads or [0.0])
        progress = {trial.number: own_progress(trial) for trial in trials}
        self.usual_whole = sum(trial.seconds_held for trial in trials) / sum(progress.values())
        self.paces = {
            trial.number: self._training_seconds(trial) / progress[trial.number]
            for trial in trials
            if progress[trial.number] > 0
        }

    def _training_seconds(self, trial: TrialRecord) -> float:
        held = trial.seconds_held
        return max(held - self.overhead * len(trial.attempts), MIN_TRAINING_SHARE * held)

    def whole(self, trial: TrialRecord) -> float:
        """Returns the time that a trial takes from its start to its length, without a pause."""
        if trial.number not in self.paces:
            return self.usual_whole
        return self.paces[trial.number] + self.overhead * len(trial.repeats)

    def unrecorded(self, trial: TrialRecord) -> float:
        """Returns how long a running trial has trained since its last event."""
        return self._seconds - trial.attempts[-1].until if trial.state is TrialState.RUNNING else 0.0


class Survival:
    """How far trials get before they stop, as a Kaplan-Meier curve over their progress.

    A mean over the trials that have stopped would be too low, since the long ones are those still running.

    Args:
        trials: The trials so far.
        has_stopped: Says whether a trial counts as stopped. Any other would get at least as far as it is.
    """

    def __init__(self, trials: Sequence[TrialRecord], has_stopped: Callable[[TrialRecord], bool]) -> None:
        going_on_beyond = {0.0: 1.0}  # the share of trials, by each progress at which some have stopped
        share = 1.0
        observed = sorted((trial.progress, not has_stopped(trial)) for trial in trials)
        for index, (progress, goes_on) in enumerate(observed):
            if not goes_on and progress < 1:
                share *= 1 - 1 / (len(observed) - index)
                going_on_beyond[progress] = share
        self._starts = list(going_on_beyond)
        self._steps = list(zip(self._starts, [*self._starts[1:], 1.0], going_on_beyond.values(), strict=True))
        self.mean = sum(share * (end - start) for start, end, share in self._steps)

    def rest(self, progress: float) -> float:
        """Returns the share of a whole training that a trial can expect to add, once it has come this far."""
        steps = self._steps[bisect_right(self._starts, progress) - 1 :]
        area = sum(share * (end - max(start, progress)) for start, end, share in steps)
        return area / steps[0][2] if area else 1 - progress

    def residual(self) -> float:
        """Returns the share of a whole training that is left of a worker's trial at a random moment, on average."""
        return sum(share * (end**2 - start**2) / 2 for start, end, share in self._steps) / (self.mean or 1)

    def draw_end(self, progress: float, rng: random.Random) -> float:
        """Returns a progress at which a trial that has come this far might stop."""
        reaching = self._steps[bisect_right(self._starts, progress) - 1][2] if progress else 1.0
        index = bisect_right(self._steps, -rng.random() * reaching, key=lambda step: -step[2])
        return self._starts[index] if index < len(self._starts) else 1.0
