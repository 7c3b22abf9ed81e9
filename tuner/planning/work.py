"""What the planner needs of anything that keeps workers busy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from tuner.core.decisions import Decision
from tuner.core.states import AttemptKind
from tuner.planning.attempts import Variant
from tuner.record.trials import TrialRecord


@dataclass(frozen=True)
class Work:
    """What a worker is to do with one repeat of a trial."""

    trial: TrialRecord
    kind: AttemptKind
    repeat: int
    variants: dict[str, list[Variant]] = field(default_factory=dict)  # that a probe tries, by the dimension's id

    @classmethod
    def training(cls, trial: TrialRecord) -> Work:
        """Returns the work of training the trial on from where it is."""
        return cls(trial, AttemptKind.TRAIN, trial.repeat)


# Calling an offer accepts it, which may create its trial. It gives None if the work turns out to be done already.
Offer = Callable[[], Work | None]


class Turn(Enum):
    """When a source is asked for work."""

    ANY_TIME = auto()
    AFTER_THE_SEARCH = auto()  # once none of the search's own trials is running
    LAST = auto()  # once nothing at all is running


class WorkSource:
    """A source of work. The planner asks its sources in order, and the first offer gets the free worker."""

    turn = Turn.ANY_TIME

    def advance(self) -> bool:
        """Records what is due and needs no worker. Returns whether it did, since earlier sources may then have work."""
        return False

    def offer(self) -> Offer | None:
        """Returns work for a free worker, if there is any. The offer need not be accepted."""
        return None

    def decide(self, trial: TrialRecord, *, is_asking: bool) -> Decision | None:
        """Returns the order that ends a training which this source handed out, or None if it continues.

        Args:
            trial: The trial.
            is_asking: Whether its worker has just evaluated, and waits for the answer.
        """
        return None
