"""What samplers learn from: each trial's config and learning curve."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tuner.methods.projection import place
from tuner.record.state import RunState
from tuner.record.trials import Repeat, TrialRecord
from tuner.spec.space.configs import Candidate, Configs
from tuner.spec.space.dimensions import Point

# Trials are compared, and their curves read, between these two shares of the length.
MIN_RUNG_PROGRESS = 1 / 81  # unless `halving.first` says otherwise
MAX_RUNG_PROGRESS = 0.7  # after this, stopping a trial saves too little
CURVE_SPACING = 3  # each point of a curve is at least this many times as far into training as the one before
MAX_CURVE_POINTS = 1 + int(math.log(MAX_RUNG_PROGRESS / MIN_RUNG_PROGRESS, CURVE_SPACING))
RANDOM_SOURCE = "random"  # of a trial that was drawn from the whole space
WARM_START_SOURCE = "learn_from"  # of one that earlier searches suggested


@dataclass(frozen=True, slots=True)
class CurvePoint:
    """A trial's score part of the way through its training."""

    progress: float  # as a share of the full length
    value: float
    reported_at: float  # the time of its event


@dataclass(frozen=True, slots=True)
class Observation:
    """One trial as a sampler sees it. Every value is signed so that higher is better."""

    number: int
    params: dict[str, Any]
    point: Point  # where the config lies in the space as it is now
    source: str  # what chose its config
    value: float | None  # None before the first evaluation, and after a crash
    curve: tuple[CurvePoint, ...]  # of the first repeat, thinned out
    reported_at: float  # the time of the first repeat's latest evaluation; 0 if it has none
    longest_attempt: float  # in seconds by the clock
    is_trained: bool  # its first repeat has reached its length or a plateau
    has_every_repeat: bool
    is_finished: bool
    has_crashed: bool


@dataclass(slots=True)
class _CurveReader:
    """Thins a repeat's evaluations out to a few points, and looks at each evaluation only once."""

    repeat: Repeat
    points: list[CurvePoint] = field(default_factory=list)
    evaluations_read: int = 0
    next_progress: float = MIN_RUNG_PROGRESS

    def read(self, state: RunState) -> tuple[CurvePoint, ...]:
        repeat = self.repeat
        unread = range(max(self.evaluations_read, repeat.untrained), len(repeat.evaluations))
        self.evaluations_read = len(repeat.evaluations)
        for index in unread:
            evaluation = repeat.evaluations[index]
            score = repeat.scores_so_far[index]
            progress = evaluation.at.fraction
            if score is not None and self.next_progress * 0.999 <= progress < MAX_RUNG_PROGRESS:
                self.points.append(CurvePoint(progress, state.objective.sign * score, evaluation.time))
                self.next_progress = progress * CURVE_SPACING
        return tuple(self.points)


class History:
    """The trials whose configs lie in the space, in the order of their numbers.

    A config is known by its values, so a trial keeps its meaning if the bounds of the space change. Trials are read
    only when a sampler asks for them, so a search whose sampler never asks pays nothing.

    Args:
        configs: The base config and the search space, as they are now.
        state: The run's record.
    """

    def __init__(self, configs: Configs, state: RunState) -> None:
        self.space = configs.space
        self._configs = configs
        self._state = state
        self._observations: dict[int, Observation] = {}
        self._points: dict[int, Point | None] = {}
        self._readers: dict[int, _CurveReader] = {}
        self._unread: set[int] = set()
        self._updated = array("q")  # a trial's number for each time that it was read

    def observe(self, trial: TrialRecord) -> None:
        """Notes that the trial is new or has changed."""
        self._unread.add(trial.number)

    @property
    def trial_count(self) -> int:
        """The number of trials, including those outside the space."""
        return len(self._state.trials)

    def __iter__(self) -> Iterator[Observation]:
        self._catch_up()
        return iter(self._observations.values())

    def updates_since(self, count: int) -> list[Observation]:
        """Returns the trials that are new or have changed, leaving out the first `count` that this has returned."""
        self._catch_up()
        return [self._observations[number] for number in self._updated[count:]]

    def point_of(self, trial: TrialRecord) -> Point | None:
        """Returns where the trial lies in the space as it is now, or None if it lies outside."""
        if trial.number not in self._points:
            self._points[trial.number] = self._locate(trial)
        return self._points[trial.number]

    def _catch_up(self) -> None:
        for number in sorted(self._unread):
            trial = self._state.trials[number]
            point = self.point_of(trial)
            if point is not None:
                self._observations[number] = self._read(trial, point)
                self._updated.append(number)
        self._unread.clear()

    def _locate(self, trial: TrialRecord) -> Point | None:
        # Many positions give the same integer. The one that was drawn is kept for as long as it gives the same values.
        drawn = trial.origin.point
        if drawn is not None and self._gives(drawn, trial.params):
            return dict(drawn)
        value_of = Candidate(trial.params, self._state.config(trial), trial.origin.loop).value_at
        if drawn is None:
            return self.space.locate(value_of)
        return place(self.space, value_of, trial.params.__contains__, trial.number)  # the space has changed since

    def _gives(self, point: Point, params: dict[str, Any]) -> bool:
        if not point.keys() <= self.space.dimensions.keys():
            return False
        if self.space.draw(lambda dimension: point.get(dimension.id, 0.5)).keys() != point.keys():
            return False
        return self._configs.at(point).params == params

    def _read(self, trial: TrialRecord, point: Point) -> Observation:
        repeat = trial.repeats[0]
        reader = self._readers.get(trial.number)
        if reader is None or reader.repeat is not repeat:  # a restart replaces the repeat
            reader = self._readers[trial.number] = _CurveReader(repeat)
        value = trial.score
        if value is not None:
            value *= self._state.objective.sign
        return Observation(
            number=trial.number,
            params=trial.params,
            point=point,
            source=trial.origin.source,
            value=value,
            curve=reader.read(self._state),
            reported_at=repeat.evaluations[-1].time if repeat.evaluations else 0,
            longest_attempt=max((attempt.seconds for attempt in trial.attempts), default=0),
            is_trained=repeat.ended is not None,
            has_every_repeat=trial.has_every_repeat,
            is_finished=trial.state.is_finished,
            has_crashed=trial.state.has_crashed,
        )
