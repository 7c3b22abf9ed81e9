"""What retraining the best few configs on fresh seeds has shown."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tuner.core.objective import Objective
from tuner.core.tradeoffs import Tradeoffs
from tuner.record.trials import TrialRecord, mean_metrics

CONFIDENCE = 0.95
MAX_RESERVED_SHARE = 0.5  # of a budget or a timeout, that is kept back for the retrainings


def _varies(scores: Sequence[float]) -> bool:
    """Returns whether the seed has changed a score. Code that fixes its own gives one measurement, many times over."""
    return any(not math.isclose(score, scores[0]) for score in scores)


class Estimate(NamedTuple):
    """A mean with its confidence interval, which takes at least two independent values."""

    mean: float
    interval: tuple[float, float] | None

    @classmethod
    def of(cls, values: Sequence[float], *, are_independent: bool) -> Estimate | None:
        """Returns the mean of the values with Student's t interval, or None if there are none."""
        if not values:
            return None
        mean = statistics.fmean(values)
        if len(values) == 1 or not are_independent:
            return cls(mean, None)
        from scipy.special import stdtrit  # slow to import, and only confirmed runs need it

        quantile = float(stdtrit(len(values) - 1, (1 + CONFIDENCE) / 2))
        margin = quantile * statistics.stdev(values) / math.sqrt(len(values))
        return cls(mean, (mean - margin, mean + margin))

    @property
    def is_surely_positive(self) -> bool:
        return self.interval is not None and self.interval[0] > 0


@dataclass(frozen=True)
class Finalist:
    """A trial whose config is retrained, with its retraining on each seed, or None where that has not begun."""

    trial: TrialRecord
    retrainings: list[TrialRecord | None]

    @property
    def is_complete(self) -> bool:
        return all(training is not None and training.state.is_finished for training in self.retrainings)

    @property
    def scores(self) -> list[float | None]:
        """The score on each seed. It is None for a retraining that has crashed, or has not finished."""
        return [training.score if training and training.state.is_finished else None for training in self.retrainings]

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self._known_scores) if self._known_scores else None

    @property
    def varies_with_seed(self) -> bool:
        return _varies(self._known_scores)

    @property
    def estimate(self) -> Estimate | None:
        """The mean with its interval."""
        return Estimate.of(self._known_scores, are_independent=self.varies_with_seed)

    @property
    def metrics(self) -> dict[str, float | None]:
        """The mean of each metric over the seeds that gave a score."""
        return mean_metrics(
            [training.metrics for training in self.retrainings if training and training.score is not None]
        )

    @property
    def _known_scores(self) -> list[float]:
        return [score for score in self.scores if score is not None]


@dataclass(frozen=True)
class Confirmation:
    """One round of `search.confirm`.

    Attributes:
        finalists: The best few trials in the search's order, and then the baseline if it is not among them.
        baseline: The finalist that is the baseline, if the run has one.
        seeds: The seeds that all finalists share.
        objective: What ranks them.
        tradeoffs: Holds the conditions that a winner has to meet.

    Example:
        >>> confirmation = state.confirmation
        >>> confirmation.winner.estimate
        Estimate(mean=0.971, interval=(0.962, 0.98))
    """

    finalists: list[Finalist]
    baseline: Finalist | None
    seeds: list[int]
    objective: Objective
    tradeoffs: Tradeoffs

    @property
    def is_complete(self) -> bool:
        return all(finalist.is_complete for finalist in self.finalists)

    def finalist(self, trial: TrialRecord) -> Finalist | None:
        """Returns this trial's part in the round, if it has one."""
        return next((finalist for finalist in self.finalists if finalist.trial is trial), None)

    def ranked(self) -> list[Finalist]:
        """Returns the finalists that may win, with the best mean first. A crash on any seed outweighs the mean."""
        eligible = filter(self._may_win, self.finalists)
        return sorted(
            eligible, key=lambda finalist: (finalist.scores.count(None), self.objective.sort_key(finalist.mean))
        )

    @property
    def winner(self) -> Finalist | None:
        return next(iter(self.ranked()), None)

    def gain(self, finalist: Finalist, over: Finalist) -> Estimate | None:
        """Returns how much better one finalist is than another, from their difference on each seed."""
        differences = []
        for own, other in zip(finalist.scores, over.scores, strict=True):
            if own is not None and other is not None:
                differences.append(self.objective.signed(own - other))
        return Estimate.of(differences, are_independent=finalist.varies_with_seed or over.varies_with_seed)

    def gain_over_baseline(self, finalist: Finalist) -> Estimate | None:
        """Returns None if there is no baseline, or if the finalist is the baseline itself."""
        if self.baseline is None or self.baseline is finalist:
            return None
        return self.gain(finalist, over=self.baseline)

    def tied(self) -> list[Finalist]:
        """Returns the rivals that these seeds cannot tell from the winner."""
        ranked = self.ranked()
        tied = []
        for rival in ranked[1:]:
            gain = self.gain(ranked[0], over=rival)
            has_crashed_more = rival.scores.count(None) > ranked[0].scores.count(None)
            if not has_crashed_more and not (gain and gain.is_surely_positive):
                tied.append(rival)
        return tied

    def _may_win(self, finalist: Finalist) -> bool:
        if finalist.mean is None:
            return False
        if not self.tradeoffs.conditions:
            return True
        if finalist.trial.state.is_trained and self.tradeoffs.unmet(finalist.trial.metrics):
            return False
        return not self.tradeoffs.unmet(finalist.metrics)
