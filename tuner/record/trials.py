"""What the record knows of one trial."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tuner.core.files import SavedFile
from tuner.core.objective import RunningScore
from tuner.core.progress import START, Progress
from tuner.core.states import AttemptKind, Cause, TrialState
from tuner.record.events import (
    AttemptMeasured,
    Evaluated,
    EvaluatedBefore,
    FinalEvaluated,
    Numbers,
    ParamSuggested,
    Restarted,
    SeriesChosen,
    TrialCreated,
)


def mean_metrics(measurements: Sequence[Numbers]) -> Numbers:
    """Returns the mean of each metric over the measurements that have it, or None if one was not finite."""
    means: Numbers = {}
    for name in dict.fromkeys(name for metrics in measurements for name in metrics):
        values = [metrics[name] for metrics in measurements if name in metrics]
        finite = [value for value in values if value is not None]
        means[name] = statistics.fmean(finite) if len(finite) == len(values) else None
    return means


@dataclass(frozen=True, slots=True)
class KeptFile:
    """A saved file that the run counts on, with what the ledger says of it."""

    saved: SavedFile
    driver: int  # the index of the driver whose code wrote it, and has to load it
    repeat: int
    at: Progress = START

    @property
    def path(self) -> str:
        return self.saved.path

    @property
    def size(self) -> int:
        return self.saved.size


@dataclass(slots=True)
class AttemptRecord:
    """One stretch during which a worker held the trial."""

    kind: AttemptKind
    repeat: int
    slot: int
    driver: int
    time: float  # when it started, by the wall clock
    since: float  # these two are on the search's clock, which stops between drivers
    until: float
    leaves_loose_model: bool
    usage: AttemptMeasured | None = None  # if it ran on a GPU

    @property
    def seconds(self) -> float:
        return self.until - self.since


@dataclass(frozen=True, slots=True)
class RestartRecord:
    """A restart, with the scores that the repeat had before it."""

    event: Restarted
    scores: list[float | None]


class Ancestor(NamedTuple):
    """A trial that trained a fork's model before it, and how far."""

    trial: int
    until: Progress


@dataclass(slots=True)
class Repeat:
    """One training of a trial's config. A search without `repeats` has one for each trial."""

    seed: int
    evaluations: list[Evaluated] = field(default_factory=list)
    running: RunningScore = field(default_factory=RunningScore, compare=False)
    scores_so_far: list[float | None] = field(default_factory=list)  # the score as of each evaluation
    inherited: int = 0  # how many of them are its parent's, and give it no score
    ancestors: tuple[Ancestor, ...] = ()  # of a fork, with the earliest first
    untrained: int = 0  # how many evaluations came first at step 0
    scored: Evaluated | None = None  # the evaluation that gives the result
    weights: KeptFile | None = None
    snapshots: list[KeptFile] = field(default_factory=list)
    before: EvaluatedBefore | None = None
    final: FinalEvaluated | None = None
    at: Progress = START
    ended: TrialState | None = None
    latest: Numbers = field(default_factory=dict)  # the last value that any evaluation gave of each metric
    source: SeriesChosen | None = None  # of a command's scores
    has_loose_model: bool = False  # its model is whatever files its command left, and their score is unknown

    @property
    def metrics(self) -> Numbers:
        """The metrics of the evaluation that gives the score. One that it lacks is taken from another evaluation."""
        metrics: Numbers = {}
        for measured in (self.before, self.final):
            if measured and measured.metrics:
                metrics |= measured.metrics
        metrics |= self.latest
        if self.scored and self.scored.metrics:
            metrics |= self.scored.metrics
        return metrics

    @property
    def score(self) -> float | None:
        """The score of its result, which is the curve's unless only other evaluations have files."""
        if self.scored is None or self.running.is_mean:
            return self.running.score
        return self.scored.score

    @property
    def scores(self) -> list[float | None]:
        return [evaluation.score for evaluation in self.evaluations]

    @property
    def has_lost_weights(self) -> bool:
        """Whether weights were saved with the score, and the run no longer has them."""
        return self.scored is not None and self.scored.weights is not None and self.weights is None


@dataclass(slots=True)
class TrialRecord:
    """A config, and all that has happened to it."""

    number: int
    origin: TrialCreated
    repeats: list[Repeat]
    state: TrialState = TrialState.PAUSED
    reason: str | None = None
    cause: Cause | None = None
    traceback: str | None = None
    checkpoints: list[KeptFile] = field(default_factory=list)
    attempts: list[AttemptRecord] = field(default_factory=list)
    restarts: list[RestartRecord] = field(default_factory=list)
    parameters: int | None = None  # that are trainable
    device: str | None = None  # on which it started
    first_rate: float | None = None  # its learning rate before training
    faults: Counter[Cause] = field(default_factory=Counter)  # how its attempts have ended since it last made progress
    was_stopped: bool = False  # by `tuner stop`
    was_cleaned: bool = False  # `tuner clean` has freed its saved state, and it has not trained since
    deleted: list[str] = field(default_factory=list)  # the script's own files, by `keep.disk` or `tuner clean`
    passed_over: str | None = None  # why it cannot win
    # What only Optuna's objectives, samplers and pruners give.
    suggested: dict[str, ParamSuggested] = field(default_factory=dict)
    user_attrs: dict[str, Any] = field(default_factory=dict)
    system_attrs: dict[str, Any] = field(default_factory=dict)
    constraints: dict[str, float] = field(default_factory=dict)  # among those attributes, as metrics
    was_told: bool = False  # the sampler has heard how it ended

    @property
    def name(self) -> str | None:
        return self.origin.name

    @property
    def params(self) -> dict[str, Any]:
        """The tuned values. An Optuna objective adds to them as it runs, and in the end has only those it asked for."""
        if self.suggested:
            given = {} if self.state.is_finished else self.origin.params
            return given | {name: event.value for name, event in self.suggested.items()}
        return self.origin.params

    @property
    def is_retraining(self) -> bool:
        """Whether it trains another trial's config again, for `search.confirm`."""
        return self.origin.confirms is not None

    @property
    def can_fork(self) -> bool:
        """Whether another trial can start from its latest checkpoint."""
        return len(self.repeats) == 1 and bool(self.checkpoints)

    @property
    def has_provisional_scores(self) -> bool:
        """Whether its scores come from a series that a better one may still replace."""
        source = self.current.source
        return source is not None and not source.is_settled

    @property
    def may_be_baseline(self) -> bool:
        """Whether the search file gave its config, rather than a sampler."""
        return self.origin.source in ("runs", "base")

    @property
    def label(self) -> str:
        if self.is_retraining:
            return f"trial {self.number} (trial {self.origin.confirms} on a fresh seed)"
        if self.name:
            return f"trial {self.number} ({self.name})"
        return f"trial {self.number}"

    @property
    def repeat(self) -> int:
        """The index of the repeat in training, or of the last."""
        for index, repeat in enumerate(self.repeats):
            if not repeat.ended:
                return index
        return len(self.repeats) - 1

    @property
    def current(self) -> Repeat:
        return self.repeats[self.repeat]

    @property
    def repeat_scores(self) -> list[float]:
        """The scores that count. A repeat that has only begun would drag the mean down, unless none has ended."""
        counted = [repeat for repeat in self.repeats if repeat.ended] or self.repeats[:1]
        return [repeat.score for repeat in counted if repeat.score is not None]

    @property
    def score(self) -> float | None:
        """The mean over the repeats. A trial that has crashed has none."""
        return None if self.state.has_crashed else self.score_so_far

    @property
    def score_so_far(self) -> float | None:
        """The score, even if the trial has since crashed."""
        if len(self.repeats) == 1:
            return self.repeats[0].score
        scores = self.repeat_scores
        return statistics.fmean(scores) if scores else None

    @property
    def metrics(self) -> Numbers:
        """The metrics that go with its score, each as the mean over the repeats that count."""
        if len(self.repeats) == 1:
            return self.repeats[0].metrics | self.constraints
        counted = [repeat for repeat in self.repeats if repeat.ended] or self.repeats[:1]
        return mean_metrics([repeat.metrics for repeat in counted]) | self.constraints

    @property
    def has_lost_weights(self) -> bool:
        return any(repeat.has_lost_weights for repeat in self.repeats)

    @property
    def spread(self) -> float | None:
        """The standard deviation over the repeats."""
        if len(self.repeats) == 1:
            return None
        scores = self.repeat_scores
        return statistics.stdev(scores) if len(scores) > 1 else None

    @property
    def scores(self) -> list[float | None]:
        """The score of each evaluation, repeat after repeat."""
        return [score for repeat in self.repeats for score in repeat.scores]

    @property
    def report_count(self) -> int:
        """The number of its evaluations. A function's returned score is one, but an objective's only if it is alone."""
        if not self.suggested:
            return len(self.scores)
        counts = ((len(repeat.evaluations), repeat.evaluations[-1]) for repeat in self.repeats if repeat.evaluations)
        return sum(max(1, count - last.is_returned) for count, last in counts)

    @property
    def has_every_repeat(self) -> bool:
        return len(self.repeats) == 1 or all(repeat.ended for repeat in self.repeats)

    @property
    def is_open_ended(self) -> bool:
        """Whether it has no `loop.length`, and trains until its code returns."""
        return self.origin.loop["length"] is None

    @property
    def progress(self) -> float:
        """The share of all its training that is done."""
        return sum([repeat.at.fraction for repeat in self.repeats]) / len(self.repeats)

    @property
    def seconds_held(self) -> float:
        """The time for which it has held a worker, so with its setups, evaluations and saves."""
        return sum(attempt.seconds for attempt in self.attempts)

    def spent(self, unit: str) -> float:
        """Returns the training that it has had, summed over its repeats."""
        return sum([repeat.at[unit] for repeat in self.repeats])

    def latest_checkpoint(self, repeat: int) -> KeptFile | None:
        """Returns the checkpoint from which the repeat would resume."""
        for checkpoint in reversed(self.checkpoints):
            if checkpoint.repeat == repeat:
                return checkpoint
        return None

    def has_checkpoint(self, path: str) -> bool:
        """Returns whether this file is one of its checkpoints. A report's checkpoint may also serve as weights."""
        return any(checkpoint.path == path for checkpoint in self.checkpoints)

    def times_wiped(self, repeat: int) -> int:
        """Returns how often the repeat has started again from nothing."""
        restarts = (restart.event for restart in self.restarts)
        return sum(event.repeat == repeat and event.seed is not None for event in restarts)

    def files(self) -> Iterator[KeptFile]:
        """Yields the checkpoints, snapshots and weights that the run keeps of it."""
        yield from self.checkpoints
        for repeat in self.repeats:
            yield from repeat.snapshots
            if repeat.weights and not self.has_checkpoint(repeat.weights.path):
                yield repeat.weights
