"""How far a training has come."""

from __future__ import annotations

from dataclasses import dataclass, field

UNITS = ("steps", "examples", "epochs", "seconds")


@dataclass(frozen=True, slots=True)
class Progress:
    """A position in one training, in each unit in which an amount can be written.

    For a function or a command, `epochs` counts its reports, and `steps` is the step that came with the latest. That
    may start at 0, be a fraction, repeat or fall.
    """

    steps: float = 0
    examples: int = 0
    epochs: float = 0
    seconds: float = 0  # of training alone
    fraction: float = 0  # of the full length
    is_open_ended: bool = False  # there is no `loop.length`, so the fraction is an estimate, or 0 without one
    own_epochs: float = 0  # the epoch that a function or a command gave beside its score
    lost_seconds: float = field(default=0, compare=False)  # those of `seconds` that other trials on its card cost it

    def __getitem__(self, unit: str) -> float:
        """Returns the counter of one of `UNITS`. Time that was lost to sharing a card does not count."""
        if unit == "seconds":
            return self.seconds - self.lost_seconds
        counter: float = getattr(self, unit)
        return counter

    @property
    def counters(self) -> tuple[float, ...]:
        """The counter of each of `UNITS`."""
        return self.steps, self.examples, self.epochs, self.seconds - self.lost_seconds

    @property
    def is_complete(self) -> bool:
        return self.fraction >= 1

    def comes_after(self, other: Progress) -> bool:
        """Compares two places in one training by their counters, since the estimate of a fraction may have changed."""
        return (self.epochs, self.steps) > (other.epochs, other.steps)

    def is_ahead_of(self, other: Progress) -> bool:
        return self.steps > other.steps or self.epochs > other.epochs or self.fraction > other.fraction


START = Progress()
