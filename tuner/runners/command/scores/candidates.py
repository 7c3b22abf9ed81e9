"""Sorts readings into series, and observes of each whether it is a curve, a single value or a mix of parts."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import NamedTuple

from tuner.core.series import Series
from tuner.core.steps import epoch_name, step_name
from tuner.runners.command.scores.labels import is_first_rank
from tuner.runners.command.scores.readings import HEADING, INDEX, LATER, PRINTED, Kind, Others, Phase, Reading

MAX_CANDIDATES = 200  # and as many parts of them; a script whose every line is different has no series
MAX_METRICS = 1000  # in one evaluation
MAX_SAMPLE_LENGTH = 300
SAME_STEP_SECONDS = 0.2  # a script may log the metrics of one step in several calls, one right after the other


class Point(NamedTuple):
    """One evaluation of a series."""

    metrics: dict[str, float]
    step: float | None


def _epoch_of(reading: Reading) -> float | None:
    """Returns the epoch, or else the episode, beside which `steps` is most often a length and not a position."""
    name = epoch_name(reading.metrics) or next((name for name in reading.metrics if name.lower() == "episode"), None)
    return reading.metrics[name] if name else None


def _position_of(reading: Reading) -> tuple[float, ...]:
    """Returns the epoch and the step, as far as the reading has them."""
    step = reading.step
    name = step_name(reading.metrics)
    if step is None and name and name != epoch_name(reading.metrics):
        step = reading.metrics[name]
    return tuple(number for number in (_epoch_of(reading), step) if number is not None)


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


@dataclass(eq=False)
class Candidate:
    """A series that could be the score.

    Attributes:
        first: Its first reading, with the labels of the whole series.
        whole: The series that this one was split from, by the kinds of label in `split_by`.
        values: Each reading's value of the objective, with its tolerance.
        points: The readings that have all the required metrics, or can wait for them no longer.
        span: Where its first and its last reading came among those of all series.
    """

    name: str
    first: Reading
    whole: Candidate | None = None
    split_by: frozenset[str] = frozenset()
    values: list[tuple[float, float]] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    positions: list[tuple[float, ...]] = field(default_factory=list)
    span: tuple[int, int] = (0, 0)
    is_by_epoch: bool = True  # each reading has a later epoch than the one before
    waiting: Point | None = None  # for a required metric, or for the rest of its step's
    waiting_since: float = 0.0
    others: dict[str, float] = field(default_factory=dict)  # that join the next reading
    _labels: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    _counters: dict[int, _Counter] = field(default_factory=lambda: defaultdict(_Counter))
    _value_at: dict[tuple[float, ...], float] = field(default_factory=dict)
    _latest_splits: Mapping[str, str] | None = None
    _is_by_step: bool = True
    _repeats: int = 0
    _has_restarted: bool = False

    @property
    def source(self) -> str:
        return self.first.source

    @property
    def phase(self) -> Phase:
        return self.first.phase

    @property
    def kind(self) -> Kind:
        """What its labels say, unless its steps or counters show that it runs through several passes."""
        if HEADING in self.split_by and self.whole and LATER in self.whole._labels[HEADING]:
            return Kind.PART  # the lines under a heading may be its batches, or the next epoch's training
        if self.is_by_epoch or self.first.words == ("pattern",):
            return self.first.kind
        has_steps_in_common = 2 * self._repeats >= len(self.values) > 1  # parallel episodes share a step now and then
        if self._has_restarted or has_steps_in_common or any(each.goes_round for each in self._counters.values()):
            return Kind.PART
        return self.first.kind

    @property
    def is_curve(self) -> bool:
        return len(self.values) > 1

    @property
    def latest_step(self) -> float | None:
        """The source's own step of the last reading."""
        return (self.waiting or self.points[-1]).step

    @property
    def has_steps(self) -> bool:
        return bool(self.positions[0])

    @property
    def varied(self) -> set[str]:
        """The kinds of label that show this to be several series."""
        if self.is_by_epoch:
            return set()
        varied = {kind for kind, labels in self._labels.items() if len(labels) > 1}
        has_evaluation = self._labels[HEADING] & {Phase.VALIDATION, Phase.TEST}  # `Training...` heads all the output
        if not has_evaluation or self._is_by_step:
            varied.discard(HEADING)
        return varied

    @property
    def is_one_series(self) -> bool:
        """Whether it is split by just those labels that vary."""
        return not self.varied and (self.whole is None or self.split_by <= self.whole.varied)

    def as_series(self, rivals: Collection[Candidate] = ()) -> Series:
        """Returns what the run records of it."""
        names = tuple(rival.name for rival in rivals if rival is not self)
        role = f"{self.phase} {self.kind}"
        return Series(self.source, self.name, role, self.first.sample[:MAX_SAMPLE_LENGTH], names)

    def observe(self, reading: Reading, value: float, order: int) -> bool:
        """Takes note of a reading, and returns False if it only repeats an earlier one."""
        position = _position_of(reading)
        if self.values:
            last = self.positions[-1]
            if reading.source == PRINTED and reading.splits == self._latest_splits and self._is_recap(position, value):
                return False
            self._repeats += bool(position) and position == last
            self._has_restarted |= bool(position) and position < last and position <= self.positions[0]
            self._is_by_step &= position > last
            self.is_by_epoch &= position[:1] > last[:1]
        self.is_by_epoch &= _epoch_of(reading) is not None
        self.span = (self.span[0] if self.values else order, order)
        self.values.append((value, reading.tolerance))
        self.positions.append(position)
        self._value_at[position] = value
        self._latest_splits = reading.splits
        for kind, label in reading.splits.items():
            if len(self._labels[kind]) <= len(Phase):
                self._labels[kind].add(label)
        for place, number in enumerate(reading.counters):
            self._counters[place].add(number)
        return True

    def _is_recap(self, position: tuple[float, ...], value: float) -> bool:
        """Returns whether a value is given again: by a second log handler, or for the best model at the end."""
        if self.is_by_epoch and position == self.positions[-1]:
            return any(value == earlier for earlier, _ in self.values)
        return bool(position) and self._value_at.get(position) == value


def _split_off(reading: Reading, kinds: Collection[str]) -> Reading:
    """Returns a reading as a member of the series in which these kinds of label have its values."""
    for kind in kinds:
        label = reading.splits[kind]
        if kind == HEADING:
            phase = Phase.UNLABELLED if label == LATER else Phase(label)
            reading = replace(reading, words=(*reading.words, "under", label), phase=phase)
            continue
        reading = replace(reading, words=(*reading.words, label or "first"))
        if kind == INDEX and not is_first_rank(label):
            reading = replace(reading, kind=Kind.PART)
    return reading


class Candidates:
    """All the series that a command has given under the objective's name.

    Args:
        metric: The objective's name.
        required: The other metrics that an evaluation needs. A score that lacks one waits for it, until the next.

    Attributes:
        readings: How many there have been.
        is_incomplete: Whether there were more series than are kept.
    """

    def __init__(self, metric: str, required: Collection[str] = ()) -> None:
        self._metric = metric
        self._required = set(required)
        self._by_name: dict[str, Candidate] = {}
        self._others: dict[str, dict[str, float]] = defaultdict(dict)  # by source, for series that are still to come
        self.readings = 0
        self.is_incomplete = False
        self._only: Candidate | None = None

    def __iter__(self) -> Iterator[Candidate]:
        """Yields the series as they have turned out so far."""
        return (candidate for candidate in self._by_name.values() if candidate.is_one_series)

    def named(self, name: str) -> Candidate | None:
        """Returns the series of this name, if it has appeared."""
        return self._by_name.get(name)

    def keep_only(self, candidate: Candidate) -> None:
        """Stops collecting the others, once the choice is final."""
        self._only = candidate

    def add(self, item: Reading | Others) -> None:
        """Adds a reading to each series that it may belong to, or other numbers to all the series of their source."""
        if isinstance(item, Others):
            self._add_others(item)
            return
        self.readings += 1
        whole = self._add_to(self._variant_of(item), item, None, ())
        kinds = sorted(item.splits)
        for size in range(1, len(kinds) + 1):
            for chosen in combinations(kinds, size):
                self._add_to(None, _split_off(item, chosen), whole, chosen)

    def release_due(self) -> None:
        """Completes the evaluations that have waited long enough for the rest of their step's metrics."""
        for candidate in self._by_name.values():
            self._release(candidate)

    def finish(self) -> None:
        """Lets the scores that still wait for a required metric do without it."""
        for candidate in self._by_name.values():
            self._release(candidate, force=True)

    def _variant_of(self, reading: Reading) -> Candidate | None:
        """Returns the series that a line continues, though it has a word more or less, such as `warm-up`."""
        epoch = _epoch_of(reading)
        if reading.source != PRINTED or epoch is None or _name_of(reading) in self._by_name:
            return None
        words = set(reading.words)
        for candidate in self._by_name.values():
            first = candidate.first
            is_alike = words < set(first.words) or words > set(first.words)
            has_same_role = (first.source, first.phase, first.kind) == (reading.source, reading.phase, reading.kind)
            is_next = candidate.is_by_epoch and epoch > candidate.positions[-1][0]
            if candidate.whole is None and is_alike and has_same_role and is_next:
                return candidate
        return None

    def _add_to(
        self, candidate: Candidate | None, reading: Reading, whole: Candidate | None, split_by: Collection[str]
    ) -> Candidate | None:
        name = _name_of(reading)
        candidate = candidate or self._by_name.get(name)
        if candidate is None:
            if self._only or (split_by and whole is None):
                return None
            if sum(bool(other.split_by) == bool(split_by) for other in self._by_name.values()) >= MAX_CANDIDATES:
                self.is_incomplete |= not split_by
                return None
            others = dict(self._others[reading.source])
            candidate = self._by_name[name] = Candidate(name, reading, whole, frozenset(split_by), others=others)
        if self._only in (None, candidate) and candidate.observe(reading, reading.metrics[self._metric], self.readings):
            self._release(candidate, force=True)
            candidate.waiting = Point(candidate.others | reading.metrics, reading.step)
            candidate.waiting_since = time.monotonic()
            candidate.others = {}
            self._release(candidate)
        return candidate

    def _add_others(self, others: Others) -> None:
        self._join(self._others[others.source], others.metrics)
        for candidate in [self._only] if self._only else self._by_name.values():
            if candidate.source != others.source:
                continue
            point = candidate.waiting
            is_of_last_step = others.step is not None and others.step == candidate.latest_step
            if point and (is_of_last_step or not self._required <= point.metrics.keys()):
                self._join(point.metrics, others.metrics | point.metrics)
                self._release(candidate)
            elif not is_of_last_step:
                self._join(candidate.others, others.metrics)

    def _join(self, metrics: dict[str, float], more: dict[str, float]) -> None:
        if len(metrics) > MAX_METRICS:
            more = {name: value for name, value in more.items() if name in self._required}
        metrics |= more

    def _release(self, candidate: Candidate, *, force: bool = False) -> None:
        point = candidate.waiting
        if point is None:
            return
        may_get_more = point.step is not None and time.monotonic() - candidate.waiting_since < SAME_STEP_SECONDS
        if force or (self._required <= point.metrics.keys() and not may_get_more):
            candidate.points.append(point)
            candidate.waiting = None


def _name_of(reading: Reading) -> str:
    return " ".join([reading.source, *reading.words])
