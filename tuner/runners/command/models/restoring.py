"""Finds the score of a model that a script saves only at its end, when it may have gone back to earlier weights."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from tuner.runners.command.inbox import Message
from tuner.runners.command.models.placement import Timeline

_STATEMENT = re.compile(r"\b(restor|(re)?load|revert)[a-z]*\b.*\bbest\b", re.IGNORECASE)
_WEIGHTS = re.compile(r"model|weights|checkpoint|state|epoch", re.IGNORECASE)
_FINAL = re.compile(r"\b(final|restored|(re)?loaded)\b", re.IGNORECASE)
_DECIMAL = re.compile(r"-?\d*\.(\d+)")


class SavedWeights(NamedTuple):
    """What the hooks know of the weights in one call of `torch.save`.

    Attributes:
        saved_at: When it was made.
        seen_at: When the model first had those weights, as far as that was seen.
        is_evaluated: Whether it was then about to be evaluated, so that their score is the next one.
    """

    saved_at: float
    seen_at: float
    is_evaluated: bool

    @classmethod
    def of(cls, message: Message) -> SavedWeights:
        assert message.metrics and message.given_at
        return cls(message.given_at, message.metrics["seen_at"], bool(message.metrics["is_evaluated"]))


def score_of_final_model(
    timeline: Timeline, saved: Sequence[SavedWeights], last_lines: Sequence[str], metric: str
) -> int:
    """Returns the index of its score. What was seen of the weights goes before what the script says."""
    scores = timeline.scores
    last = len(scores) - 1
    best = max(timeline.improvements, default=last)
    at_end = [weights for weights in saved if timeline.gap(weights.saved_at) > last]
    if at_end and (index := _score_of(max(at_end, key=lambda weights: weights.seen_at), timeline, best)) is not None:
        return index
    return best if _says_it_restored_best(last_lines, metric, best=scores[best].value, last=scores[-1].value) else last


def _score_of(weights: SavedWeights, timeline: Timeline, best: int) -> int | None:
    """Returns the index of the score that some weights earned, or None if their place among the scores is unknown."""
    scores = timeline.scores
    later = timeline.gap(weights.seen_at)
    if later == len(scores) or scores[later].released_at is None:  # a score that was heard late may have come before
        return None
    if later < len(scores) - 1 and best in (later - 1, later):
        return best
    if weights.is_evaluated or not later:
        return later
    since = weights.seen_at - (scores[later - 1].released_at or scores[later - 1].heard_at)
    return later - 1 if since < scores[later].heard_at - weights.seen_at else later


def _says_it_restored_best(lines: Sequence[str], metric: str, *, best: float, last: float) -> bool:
    """Returns whether the script says so, as Keras does, or gives its best score as that of its final model."""
    scores = 0
    for line in reversed(lines):
        if _STATEMENT.search(line) and _WEIGHTS.search(line):
            return True
        label, found, rest = line.partition(metric)
        number = _DECIMAL.search(rest)
        if number and _FINAL.search(label) and "best" not in line.lower():
            digits = len(number[1])
            if round(best, digits) == float(number[0]) != round(last, digits):
                return True
        scores += bool(found)
        if scores > 2:  # Keras says it just before its last score, and a test may follow
            break
    return False
