"""The objective, which is the only code that knows whether higher or lower is better."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from tuner.core.progress import START, Progress


@dataclass(frozen=True, slots=True)
class Objective:
    """The metric that ranks trials.

    Args:
        metric: The name of a number that each evaluation gives.
        mode: `max` or `min`.
        use: `best`, `last` or `{"mean_of_last": N}`, which says how a trial's evaluations give it its score.

    Example:
        >>> Objective("loss", "min").is_better(0.2, than=0.3)
        True
    """

    metric: str
    mode: str
    use: str | dict[str, int] = "best"

    @property
    def sign(self) -> int:
        """The factor that makes higher better."""
        return 1 if self.mode == "max" else -1

    @property
    def window(self) -> int:
        """The number of evaluations that a score is the mean of."""
        return self.use["mean_of_last"] if isinstance(self.use, dict) else 1

    def signed(self, score: float) -> float:
        """Returns the score on a scale on which higher is better."""
        return self.sign * score

    def is_better(self, score: float, than: float) -> bool:
        return self.signed(score) > self.signed(than)

    def reaches(self, score: float, target: float) -> bool:
        return self.signed(score) >= self.signed(target)

    def sort_key(self, score: float | None) -> tuple[bool, float]:
        """Returns a key that sorts the best score first, and no score last."""
        return score is None, -self.signed(score or 0)


class RunningScore:
    """A training's score so far. Ranking, halving, the surrogate and the saving of weights all go by this one rule.

    Example:
        >>> running = RunningScore()
        >>> [running.add(Objective("loss", "min"), value) for value in (0.5, 0.3, 0.4)], running.score
        ([True, True, False], 0.3)
    """

    __slots__ = ("_is_from_step_zero", "_latest", "has_returned", "is_partial", "score")

    def __init__(self) -> None:
        self.score: float | None = None
        self.is_partial = False  # it is a mean over fewer evaluations than `mean_of_last` asks for
        self.has_returned = False
        self._latest: deque[float] | None = None
        self._is_from_step_zero = False

    @property
    def is_mean(self) -> bool:
        """Whether the score is a mean over evaluations, and so belongs to no single one."""
        return self._latest is not None and not self.has_returned

    def inherit(self, objective: Objective, values: Iterable[float | None]) -> None:
        """Takes the evaluations before a fork. They give it no score, but fill the window of a mean."""
        if objective.window > 1 and (finite := [value for value in values if value is not None]):
            self._latest = deque(finite, maxlen=objective.window)

    def add(
        self, objective: Objective, value: float | None, at: Progress = START, *, is_returned: bool = False
    ) -> bool:
        """Takes the next evaluation, and returns whether the score and the weights now go with that one.

        Args:
            objective: Says how evaluations give a score.
            value: The objective's value, or None if that was not finite.
            at: Where training is.
            is_returned: Whether a function returned it. It then stands, whatever was reported before.
        """
        if value is None:
            return False
        # Epochs, or a counter that goes from 0 to 1, may number trained epochs. Any other step 0 is untrained.
        if self._is_from_step_zero and at.steps > 1 and at.steps != at.own_epochs:
            self.score = None
            self._latest = None
        self._is_from_step_zero = at.epochs == 1 and at.steps == 0
        if is_returned:
            self.has_returned = True
            self.is_partial = False
        elif objective.window > 1:
            self._latest = self._latest or deque(maxlen=objective.window)
            self._latest.append(value)
            self.is_partial = len(self._latest) < objective.window
            value = math.fsum(score / len(self._latest) for score in self._latest)
        elif objective.use == "best" and self.score is not None and not objective.is_better(value, than=self.score):
            return False
        self.score = value
        return True
