"""An attempt: one stretch of work on one trial, as a worker is given it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tuner.core.files import SavedFile
from tuner.core.progress import START, Progress
from tuner.core.series import Series
from tuner.core.states import AttemptKind
from tuner.record.events import DriverStarted, Evaluated, SeriesChosen
from tuner.record.lengths import Length
from tuner.spec.settings.blocks import Loop


class RecordedScore(NamedTuple):
    """An evaluation that is already on record."""

    score: float | None
    at: Progress
    is_returned: bool = False

    @classmethod
    def of(cls, evaluation: Evaluated) -> RecordedScore:
        return cls(evaluation.score, evaluation.at, evaluation.is_returned)


class Variant(NamedTuple):
    """Other values than an attempt's own."""

    params: dict[str, Any]
    config: dict[str, Any]
    loop: Loop


@dataclass(frozen=True)
class Attempt:
    """All that a worker needs to know to train a trial until it ends or is paused."""

    number: int  # of the trial
    config: dict[str, Any]
    loop: Loop
    seed: int
    id: str = "0"  # unique in the run, and part of the name of every file that the attempt writes
    params: dict[str, Any] = field(default_factory=dict)  # the injected values, by key
    kind: AttemptKind = AttemptKind.TRAIN
    repeat: int = 0
    restarts: int = 0  # how often the repeat has been wiped and started again

    # What earlier attempts left.
    recorded: tuple[RecordedScore, ...] = ()  # these scores stand if their evaluations are replayed
    inherited: int = 0  # how many of them are from the trial that it was forked from, and give it no score
    has_before: bool = False  # whether the evaluation before training is on record
    score: float | None = None  # of the evaluation that the weights are from
    scored_at: Progress | None = None
    weights: SavedFile | None = None  # that gave the score
    snapshots: tuple[SavedFile, ...] = ()
    checkpoint: SavedFile | None = None
    checkpoint_at: Progress = START
    forked_from: Variant | None = None  # the checkpoint is of these values, which the attempt's own have to replace
    noisy_paths: frozenset[str] = frozenset()  # in the code's variables, at which two equal setups differ
    source: SeriesChosen | None = None  # of a command's recorded scores

    # How to go about it.
    series: Series | None = None  # that gives the run its scores, once that is settled
    seconds_left: float | None = None  # of `search.trial_timeout`
    length: Length | None = None  # of a function's or a command's training, as those that have ended show it
    first_share: float | None = None  # of the length, from which rungs count if trials report at their own points
    expected_reports: int | None = None  # in a whole training, for the plateau rule of a file that sets one
    has_default_plateau: bool = False  # the file has no `plateau` key, so a flat score ends nothing by itself
    runs_to_its_end: bool = False  # no plateau stops it, since it trains again to reach its save
    asks_at_every_result: bool = False  # since the scheduler may act at any, and not only at rungs
    pauses_at: Progress | None = None  # where a replayed schedule goes on with other values
    variants: dict[str, list[Variant]] = field(default_factory=dict)  # that a probe tries, by the dimension's id
    delay: float = 0.0  # seconds to wait first, so that a transient fault can pass
    follows_crash: bool = False
    checks_restore: bool = False  # whether to compare the restored task with the checkpoint's fingerprint
    driver: DriverStarted | None = None  # whose code loads the weights, where that happens outside the worker
    check_seconds: float = 0.0  # the time limit of the winner check

    @property
    def is_forked(self) -> bool:
        return self.forked_from is not None

    @property
    def variant(self) -> Variant:
        """The attempt's own values."""
        return Variant(self.params, self.config, self.loop)

    def with_values(self, variant: Variant) -> Attempt:
        """Returns the same attempt with other values."""
        return replace(self, params=variant.params, config=variant.config, loop=variant.loop)
