"""The EWMA plateau rule."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from tuner.core.progress import Progress
from tuner.spec.settings.blocks import Plateau

if TYPE_CHECKING:
    from tuner.spec.search_file import SearchFile

# The default tolerances, as shares of the scores' own scale.
EWMA_SHARE = 0.004
STEP_SHARE = 0.008
# These two are shares of the length.
GRACE_FRACTION = 0.25  # no trial plateaus before this
NEVER_MOVED_FRACTION = 0.5  # nor before this, if its score has never changed
ZERO_SHARE = 1e-6  # of the range of the scores
ASSUMED_REPORTS = 40  # the length that a file's own `plateau` assumes until a training has ended


def has_default_plateau(spec: SearchFile) -> bool:
    """Returns whether the rule is on without the file's asking for it. It then waits for the schedule's last change."""
    return spec.settings.plateau is not None and spec.document.data.get("plateau") is None


class PlateauDetector:
    """Ends a trial whose score stays near both its exponentially weighted moving average and its previous value.

    Args:
        rule: The `plateau` block of the search file.

    Example:
        >>> detector = PlateauDetector(Plateau(ewma_delta=0.01, step_delta=0.01, patience=2))
        >>> [detector.ends_trial(0.9, Progress()) for _ in range(3)]
        [False, False, True]
    """

    def __init__(self, rule: Plateau) -> None:
        self.rule = rule
        self.evaluations = 0
        self.flat_in_a_row = 0
        self.ewma = 0.0
        self.previous = 0.0
        self.lowest = math.inf
        self.highest = -math.inf

    def ends_trial(self, score: float, at: Progress, *, is_held: bool = False) -> bool:
        """Takes the next evaluation, and returns whether the trial has plateaued. One that `is_held` is not flat."""
        self.evaluations += 1
        self.lowest = min(self.lowest, score)
        self.highest = max(self.highest, score)
        if self.evaluations == 1:
            self.ewma = score
            self.previous = score
            return False
        if is_held or self._has_grace(at) or not self._is_flat(score, at):
            self.flat_in_a_row = 0
        else:
            self.flat_in_a_row += 1
        self.ewma = self.rule.beta * self.ewma + (1 - self.rule.beta) * score
        self.previous = score
        return self.flat_in_a_row >= self.rule.patience

    @property
    def _is_relative(self) -> bool:
        return self.rule.ewma_delta is None or self.rule.step_delta is None

    def state_dict(self) -> dict[str, float]:
        """Returns what the detector has seen, for a trial that has no ledger to rebuild that from."""
        return {name: value for name, value in vars(self).items() if name != "rule"}

    def load_state_dict(self, state: dict[str, float]) -> None:
        vars(self).update(state)

    def _has_grace(self, at: Progress) -> bool:
        if self.rule.after:
            return not self.rule.after.has_passed(at)
        return self._is_relative and at.fraction < GRACE_FRACTION

    def _is_flat(self, score: float, at: Progress) -> bool:
        if self._is_relative and self.highest == self.lowest:
            # A score that has never moved may be stuck, or may still be warming up.
            return self.rule.after is not None or at.fraction > NEVER_MOVED_FRACTION
        scale = self._scale(score)
        is_near_average = abs(score - self.ewma) < (self.rule.ewma_delta or EWMA_SHARE * scale)
        is_near_previous = abs(score - self.previous) < (self.rule.step_delta or STEP_SHARE * scale)
        return is_near_average and is_near_previous

    def _scale(self, score: float) -> float:
        spread = self.highest - self.lowest
        if score == self.previous and abs(score) <= ZERO_SHARE * spread:
            return spread  # a score that has settled at zero has no size of its own
        # The range alone would call a loss flat that fell from 1000 to 1 and is still halving.
        return min(spread, max(abs(score), abs(self.ewma)))
