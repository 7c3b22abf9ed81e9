"""What the record knows of one GPU."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from tuner.core.cards import Card
from tuner.record.events import CardUsed


@dataclass(frozen=True, slots=True)
class CardSample:
    """A card's use over a stretch of time. Whatever the card cannot say is None."""

    until: float  # on the search's clock
    seconds: float  # for which it was held
    utilisation: float | None  # the mean, from 0 to 1
    peak_bytes: int | None  # of the whole card, other people's processes included
    joules: float | None
    trials: int  # the most at once

    @property
    def watts(self) -> float | None:
        """The mean power."""
        return self.joules / self.seconds if self.joules is not None and self.seconds else None


def merged(samples: Iterable[CardSample]) -> CardSample:
    """Returns one sample that covers all of these, of which there is at least one."""
    samples = list(samples)
    busy = [(sample.utilisation, sample.seconds) for sample in samples if sample.utilisation is not None]
    sampled_seconds = sum(seconds for _, seconds in busy)
    joules = [sample.joules for sample in samples if sample.joules is not None]
    return CardSample(
        until=samples[-1].until,
        seconds=sum(sample.seconds for sample in samples),
        utilisation=sum(share * seconds for share, seconds in busy) / sampled_seconds if sampled_seconds else None,
        peak_bytes=max((sample.peak_bytes for sample in samples if sample.peak_bytes is not None), default=None),
        joules=sum(joules) if joules else None,
        trials=max(sample.trials for sample in samples),
    )


@dataclass(slots=True)
class CardRecord:
    """A card that workers of this run have held, under any of its drivers."""

    card: Card
    total: CardSample = CardSample(0.0, 0.0, None, None, None, 0)
    samples: list[CardSample] = field(default_factory=list)

    def add(self, event: CardUsed, until: float) -> None:
        """Takes the next sample, which ends at this time on the search's clock."""
        sample = CardSample(until, event.seconds, event.utilisation, event.peak_bytes, event.joules, event.trials)
        self.samples.append(sample)
        self.total = merged([self.total, sample])
