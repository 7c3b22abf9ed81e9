"""One series of readings, and what its steps and counters show: a curve, a single value or a mix of parts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from tuner.core.series import Series
from tuner.runners.command.scores.labels import phase_of
from tuner.runners.command.scores.readings import (
    HEADING,
    LATER,
    MAX_SHOWN_LINE,
    NUMBERING,
    PATTERN,
    TURN,
    Kind,
    Phase,
    Reading,
)


class Value(NamedTuple):
    """A value of the objective, how far it may have been rounded, and its place among those of all series."""

    number: float
    tolerance: float
    order: int


class _Counter:
    """Notices whether one whole number on a line goes through the same values again and again, as a batch's does."""

    def __init__(self) -> None:
        self._first_pass: list[int] = []
        self._repeated = 0
        self._is_irregular = False

    @property
    def goes_round(self) -> bool:
        return self._repeated > 0 and len(self._first_pass) > 1 and not self._is_irregular

    def add(self, number: int) -> None:
        first_pass = self._first_pass
        if not self._repeated and (not first_pass or number > first_pass[-1]):
            first_pass.append(number)
            return
        self._is_irregular |= number != first_pass[self._repeated % len(first_pass)]
        self._repeated += 1


class Candidate:
    """A series that could be the score.

    Args:
        name: What `objective.series` calls it.
        first: Its first reading, with the phase and the kind of the whole series.
        whole: The series that this one was split from, if any.

    Attributes:
        is_by_epoch: Whether each reading has a later epoch than the one before.
        is_doubtful: Whether the series that it was split from shows it to be a part.
        labels: By their kind, some of the labels that its readings have.
    """

    def __init__(self, name: str, first: Reading, whole: Candidate | None = None) -> None:
        self.name = name
        self.first = first
        self.whole = whole
        self.readings: list[Reading] = []
        self.values: list[Value] = []
        self.is_by_epoch = True
        self.is_doubtful = False
        self.labels: dict[str, set[str]] = defaultdict(set)
        self._counters: dict[int, _Counter] = defaultdict(_Counter)
        self._value_at: dict[tuple[float, ...], float] = {}
        self._is_by_step = True
        self._has_restarted = False
        self._repeats = 0

    @property
    def source(self) -> str:
        return self.first.source

    @property
    def phase(self) -> Phase:
        return self.first.phase

    @property
    def kind(self) -> Kind:
        """What its labels say, unless its steps or counters show that it runs through several passes."""
        if self.is_doubtful:
            return Kind.PART
        if self.is_by_epoch or self.first.words == PATTERN or self._is_validation_within_epochs:
            return self.first.kind
        if (
            self._has_restarted
            or self.has_steps_in_common
            or any(counter.goes_round for counter in self._counters.values())
        ):
            return Kind.PART
        return self.first.kind

    @property
    def is_curve(self) -> bool:
        return len(self.values) > 1

    @property
    def has_steps(self) -> bool:
        return bool(self.first.position)

    @property
    def has_steps_in_common(self) -> bool:
        """Whether most readings share their step with another. Parallel episodes do so only now and then."""
        is_left_at_zero = self.readings[-1].step == 0 and len(self._value_at) == 1  # by a logger's default
        return 2 * self._repeats >= len(self.values) > 1 and not is_left_at_zero

    @property
    def varied(self) -> list[str]:
        """The kinds of label that show this to be several series."""
        if self.is_by_epoch or self.first.words == PATTERN:
            return []
        varied = {kind for kind, labels in self.labels.items() if len(labels) > 1}
        is_all_training = self.labels[HEADING] <= {Phase.TRAINING, Phase.UNLABELLED}  # `Training...` heads all output
        if is_all_training or (self._is_by_step and NUMBERING not in varied):
            varied.discard(HEADING)
        return sorted(varied - {TURN} or varied)  # the turn tells lines apart only where no label does

    @property
    def has_uncertain_headings(self) -> bool:
        """Whether the lines under a heading may be its batches, or the next epoch's training."""
        return LATER in self.labels[HEADING]

    def as_series(self, rivals: Collection[str] = ()) -> Series:
        """Returns what the run records of it."""
        others = tuple(name for name in rivals if name != self.name)
        return Series(self.source, self.name, f"{self.phase} {self.kind}", self.first.sample[:MAX_SHOWN_LINE], others)

    def add(self, reading: Reading, value: Value) -> None:
        """Takes the next reading."""
        position = reading.position
        if self.readings:
            last = self.readings[-1].position
            self._repeats += bool(position) and position == last
            self._has_restarted |= bool(position) and position < last and position <= self.first.position
            self._is_by_step &= position > last
            self.is_by_epoch &= position[:1] > last[:1]
        self.is_by_epoch &= reading.epoch is not None
        self.is_doubtful |= reading.kind is Kind.PART
        self.readings.append(reading)
        self.values.append(value)
        self._value_at[position] = value.number
        for kind, label in reading.splits.items():
            if len(self.labels[kind]) <= len(Phase):
                self.labels[kind].add(label)
        for place, number in enumerate(reading.counters):
            self._counters[place].add(number)
        if reading.line_above is not None:
            self._counters[-1].add(reading.line_above)

    def is_recap(self, reading: Reading, number: float) -> bool:
        """Returns whether a value is given again: by a second log handler, or for the best model at the end."""
        if self.is_by_epoch and reading.position == self.readings[-1].position:
            return any(number == earlier.number for earlier in self.values)
        return bool(reading.position) and self._value_at.get(reading.position) == number

    @property
    def _is_validation_within_epochs(self) -> bool:
        """A line with a training metric too is no batch of the validation, though its counter starts again."""
        has_training_metric = any(phase_of([name]) is Phase.TRAINING for name in self.first.metrics)
        return self._is_by_step and self.phase is Phase.VALIDATION and has_training_metric
