"""The driver's loop, which every executor turns: hand out an attempt, take its reports, and answer them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from tuner.core.decisions import Decision
from tuner.core.progress import Progress
from tuner.engine.cards.meter import CardMeter
from tuner.planning.attempts import Attempt
from tuner.planning.messages import Answer, Message, Question, Report
from tuner.planning.planner import Planner


class Executor(Protocol):
    """Runs attempts somewhere: on Ray, in this process, or in simulated time."""

    def execute(self, loop: DriverLoop) -> None:
        """Takes attempts from the loop and reports on them, until `loop.planner` has no more work."""


@dataclass
class DriverLoop:
    """What an executor is given.

    Attributes:
        planner: Gives attempts, and answers their reports.
        tick: Lets the driver sync the ledger and redraw the screen. An executor calls it at least every second or so.
        cards: Records the use of GPUs. An executor shows it every report, even those of idle workers.
    """

    planner: Planner
    tick: Callable[[], None] = lambda: None
    cards: CardMeter = field(default_factory=CardMeter)


class DirectLink:
    """The link of an attempt that runs in the driver's own thread, and so gets each answer at once."""

    def __init__(self, loop: DriverLoop, attempt: Attempt) -> None:
        self.at: Progress | None = None
        self._loop = loop
        self._attempt = attempt
        self._decision: Decision | None = None
        self._answer: Answer | None = None

    @property
    def decision(self) -> Decision | None:
        return self._decision

    def send(self, message: Message) -> None:
        self.deliver(Report([message]))

    def ask(self) -> None:
        self.deliver(Report(is_asking=True))

    def query(self, question: Question) -> Answer | None:
        self._answer = None
        self.deliver(Report(question=question))
        return self._answer

    def deliver(self, report: Report) -> None:
        """Hands the report to the loop, and keeps the order or the answer that comes back."""
        reply = self._loop.planner.on_report(self._attempt, report)
        if isinstance(reply, Decision):
            self._decision = reply
        elif reply:
            self._answer = reply
        self._loop.tick()
