"""What passes between a running attempt and the planner."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol

from tuner.core.cards import CardReading
from tuner.core.decisions import Decision, Outcome
from tuner.core.files import SharedFile
from tuner.core.progress import Progress
from tuner.core.usage import Usage
from tuner.record.events import RepeatEvent, StudyAttributesSet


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


@dataclass(frozen=True)
class Suggest:
    """An Optuna objective needs a value. The answer holds it by its name, or is empty if no sampler chooses it."""

    name: str
    dimension: dict[str, Any]


@dataclass(frozen=True)
class ShouldPrune:
    """An Optuna objective asks for the pruner's verdict."""


@dataclass(frozen=True)
class ReadStudy:
    """An Optuna objective looks at its study. The answer is the trials, and the study's user attributes."""


@dataclass(frozen=True)
class Answer:
    """The planner's answer to a `Question`, or what is wrong with that."""

    value: Any = None
    error: str | None = None


Question = Suggest | ShouldPrune | ReadStudy
Reply = Decision | Answer  # what goes back to an attempt
Message = RepeatEvent | StudyAttributesSet | SetUp | Trained | CanResume | Flat | Claim  # an event is recorded as it is


@dataclass
class Report:
    """What has happened in an attempt since its last report."""

    messages: list[Message] = field(default_factory=list)
    at: Progress | None = None
    is_asking: bool = False  # the attempt waits for the answer
    question: Question | None = None  # it waits for the answer to this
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

    def query(self, question: Question) -> Answer | None:
        """Returns the planner's answer. It gives None if that needs more time, or has set `decision` instead."""
