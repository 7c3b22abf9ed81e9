"""What passes between a running attempt and the planner."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

from tuner.core.cards import CardReading
from tuner.core.decisions import Decision, Outcome
from tuner.core.files import SharedFile
from tuner.core.progress import Progress
from tuner.core.usage import Usage
from tuner.record.events import RepeatEvent


@dataclass(frozen=True)
class SetUp:
    """The attempt is ready to train. What that took is the price of a pause."""

    seconds: float


@dataclass(frozen=True)
class Trained:
    """Training has ended like this, whatever befalls the final evaluation or the check that follows."""

    outcome: Outcome


@dataclass(frozen=True)
class CanResume:
    """A function or a command has asked for its checkpoint, so pausing it would not lose its training."""


@dataclass(frozen=True)
class Flat:
    """The score has stopped moving. The file has no `plateau` key, so the planner says whether that ends the trial."""


@dataclass(frozen=True)
class Claim:
    """The attempt's next files need these shared files, so they must stay until its next claim or its end."""

    files: frozenset[SharedFile]


Message = RepeatEvent | SetUp | Trained | CanResume | Flat | Claim  # an event is recorded as it is


@dataclass
class Report:
    """What has happened in an attempt since its last report."""

    messages: list[Message] = field(default_factory=list)
    at: Progress | None = None
    is_asking: bool = False  # the attempt waits for the answer
    outcome: Outcome | None = None  # set once it has ended
    cards: list[CardReading] = field(
        default_factory=list
    )  # of the worker's cards, oldest first, and each at least once
    usage: Usage | None = None  # so far, if the worker holds a card


class Link(Protocol):
    """An attempt's line to the planner. Each executor has its own."""

    at: Progress | None  # where the attempt is, which the executor passes on now and then

    @property
    def decision(self) -> Decision | None:
        """The planner's order to end the attempt, which can arrive at any time."""

    def send(self, message: Message) -> None:
        """Passes the message on. Only for a `Claim` does it wait until the planner has it."""

    def ask(self) -> None:
        """Returns once the planner has every message so far, and has set `decision` if the attempt is to end."""
