"""One value of the objective, with all that was seen of where it came from."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

from tuner.core.steps import epoch_name, step_name

PRINTED = "printed"  # the source of all that a command writes to its output
PATTERN = ("pattern",)  # the words of every line that `objective.pattern` matches
REDRAWN = "redrawn"  # a word of the series that has a value for each step of a line that is drawn again and again
MAX_SHOWN_LINE = 400  # characters of the output, in a message
SHOWN_VALUES = 3  # of a series or a row, likewise

# The kinds of label that can split a form.
INDEX = "index"  # a fold, a rank or the like
HEADING = "heading"  # the phase that a line above has announced, or one of the two below
BAR_LENGTH = "bar"  # bars without a title differ only in how many steps they have
NUMBERING = "numbering"  # whether the line has a counter, which a check before training or a summary lacks
TURN = "turn"  # how many lines of the form came before it in its epoch

BEFORE = "before"  # training
LATER = "later"  # than the first line under an evaluation's heading


class Phase(StrEnum):
    """The data that a value was measured on, best first."""

    VALIDATION = "validation"
    TEST = "test"
    UNLABELLED = "unlabelled"
    TRAINING = "training"


class Kind(StrEnum):
    """What a value covers."""

    PLAIN = "plain"
    MEAN = "mean"  # of other values, such as those of the folds
    BAR = "bar"  # a running value, as it stood at the end of its pass
    BATCH = "batch"
    BEST = "best"  # so far, or another value from outside the curve
    SETTING = "setting"  # a target, or a score from before training
    PART = "part"  # one fold, one rank's shard, or one of several passes that no label tells apart


@dataclass(frozen=True)
class Reading:
    """A value of the objective.

    Attributes:
        source: Where it was read.
        words: Its context. Readings with the same source and words form one series, unless `splits` divides that.
        metrics: The objective, and the numbers that came with it.
        sample: The line or the row, as a person would recognise it.
        step: The source's own step.
        tolerance: How far the value may have been rounded.
        ambiguous: The value's text, if a comma leaves it open to two readings.
        counters: The whole numbers before it on its line. One that goes round and round shows that lines are parts.
        counts_to_an_end: Whether the script says how far it has to go, as in `epoch 3/400`.
        line_above: A number for the text of the line above, by which alone two unlabelled data sets may differ.
        joined: The numbers that came apart from it, and belong to the same evaluation.
        splits: By their kind, labels such as `fold 2`. They divide the series only if they turn out to vary.
        needs_setting: Whether it is plainly another metric than the one named, as `train loss` is for `loss`.
        heard_at: When it was read or, where that is known, given, by the wall clock.
    """

    source: str
    words: tuple[str, ...]
    metrics: dict[str, float]
    sample: str
    phase: Phase = Phase.UNLABELLED
    kind: Kind = Kind.PLAIN
    step: float | None = None
    tolerance: float = 0.0
    ambiguous: str = ""
    counters: tuple[int, ...] = ()
    splits: Mapping[str, str] = field(default_factory=dict)
    needs_setting: bool = False
    counts_to_an_end: bool = False
    line_above: int | None = None
    joined: dict[str, float] = field(default_factory=dict)
    heard_at: float = field(default_factory=time.time, compare=False)

    @property
    def name(self) -> str:
        """The name of its form."""
        return " ".join([self.source, *self.words])

    @cached_property
    def epoch(self) -> float | None:
        """Its epoch, or else its episode, beside which `steps` is most often a length and not a position."""
        name = epoch_name(self.metrics) or next((name for name in self.metrics if name.lower() == "episode"), None)
        return self.metrics[name] if name else None

    @cached_property
    def position(self) -> tuple[float, ...]:
        """Its epoch and its step, as far as it has them."""
        step = self.step
        name = step_name(self.metrics)
        if step is None and name and name != epoch_name(self.metrics):
            step = self.metrics[name]
        return tuple(number for number in (self.epoch, step) if number is not None)


@dataclass(frozen=True, slots=True)
class Others:
    """Numbers that a source gave without the objective. They join its value of the same step, or else its next."""

    source: str
    metrics: dict[str, float]
    step: float | None = None
