"""One value of the objective, with all that was seen of where it came from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

PRINTED = "printed"  # the source of all that a command writes to its output


class Phase(StrEnum):
    """The data that a value was measured on."""

    VALIDATION = "validation"
    TEST = "test"
    TRAINING = "training"
    UNLABELLED = "unlabelled"


class Kind(StrEnum):
    """What a value covers."""

    PLAIN = "plain"
    MEAN = "mean"  # of other values, such as those of the folds
    BAR = "bar"  # a running value, as it stood at the end of its pass
    BATCH = "batch"
    BEST = "best"  # so far
    SETTING = "setting"  # a target, or a score from before training
    PART = "part"  # one fold, one rank's shard, or one of several passes that no label tells apart


@dataclass(frozen=True, slots=True)
class Reading:
    """A value of the objective.

    Attributes:
        source: Where it was read.
        words: Its context. Readings with the same source and words form one series, unless `splits` divides that.
        metrics: The objective, and the numbers that came with it.
        sample: The line or the row, as a person would recognise it.
        step: The source's own step.
        tolerance: How far the value may have been rounded.
        counters: The whole numbers before it on its line. One that goes round and round shows that lines are parts.
        splits: By their kind, labels such as `fold 2`. They divide the series only if they turn out to vary.
        needs_setting: Whether it is plainly another metric than the one named, as `train loss` is for `loss`.
    """

    source: str
    words: tuple[str, ...]
    metrics: dict[str, float]
    sample: str
    phase: Phase = Phase.UNLABELLED
    kind: Kind = Kind.PLAIN
    step: float | None = None
    tolerance: float = 0.0
    counters: tuple[int, ...] = ()
    splits: Mapping[str, str] = field(default_factory=dict)
    needs_setting: bool = False


@dataclass(frozen=True, slots=True)
class Others:
    """Numbers that a source gave without the objective. They join its value of the same step, or else its next."""

    source: str
    metrics: dict[str, float]
    step: float | None = None


# The kinds of split.
INDEX = "index"  # a fold, a rank or the like
HEADING = "heading"  # the phase that a line above has announced
BAR_LENGTH = "bar"  # bars without a title differ only in how many steps they have
LATER = "later"  # the heading of a line that is not the first of its form under an evaluation's heading
