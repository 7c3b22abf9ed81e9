"""The link between an attempt's thread and the thread that answers the driver's calls."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass, field

from tuner.core.decisions import Decision, Outcome
from tuner.core.progress import Progress
from tuner.core.usage import UsageMeter
from tuner.planning.messages import Answer, CanResume, Claim, Message, Question, Report, SetUp, Trained
from tuner.record.events import Evaluated, FinalEvaluated, Logged, ModelBuilt
from tuner.record.recorder import DELETE_AT_ONCE


@dataclass
class WorkerReport(Report):
    """A report, with what concerns the worker itself."""

    startup_error: str | None = None  # why this worker cannot train at all
    nodes: list[str] = field(default_factory=list)  # Ray's ids: of every rank's node, or of the one with that error
    needs_restart: bool = False  # its process has to be replaced once the attempt has ended
    is_resident: bool = False  # its own process is seen to hold some of its card, as a CUDA context does
    stride: tuple[float, float] | None = None  # the examples or reports since the last stride, and their seconds
    host_memory: tuple[int, int] | None = None  # now and then: the bytes that the worker takes, and those that are free


def _can_wait(message: Message) -> bool:
    """Each report costs the driver a few milliseconds, which on a laptop it takes from the workers."""
    if isinstance(message, Evaluated):  # large weights replace others that the driver deletes at once
        return message.weights is None or message.weights.size < DELETE_AT_ONCE
    return isinstance(message, Logged | ModelBuilt | SetUp | Trained | CanResume | FinalEvaluated)


class Mailbox:
    """Collects one attempt's messages until the driver fetches them.

    Args:
        speaks: Whether this is rank 0, which alone speaks for a trial. The other ranks report only their outcome.
    """

    def __init__(self, *, speaks: bool) -> None:
        self.decision: Decision | None = None
        self.answer: Answer | None = None
        self.has_ended = False
        self.usage = UsageMeter()
        self._speaks = speaks
        self._changed = threading.Condition()
        self._report = WorkerReport()
        self._is_urgent = False
        self._awaits_answer = False
        self._position: tuple[Progress, float] | None = None  # with the time at which training got there
        self._reported_position: tuple[Progress, float] | None = None

    @property
    def at(self) -> Progress | None:
        return self._position[0] if self._position else None

    @at.setter
    def at(self, at: Progress | None) -> None:
        self._position = None if at is None else (at, time.monotonic())
        self._reported_position = self._reported_position or self._position

    def send(self, message: Message) -> None:
        if not self._speaks:
            return
        with self._changed:
            self._report.messages.append(message)
            if isinstance(message, Claim):
                self._wait_for_answer()
            elif not _can_wait(message):
                self._wake_collector()

    def ask(self) -> None:
        if not self._speaks:
            return
        with self._changed:
            self._report.is_asking = True
            self._wait_for_answer()

    def query(self, question: Question) -> Answer | None:
        with self._changed:
            self.answer = None
            self._report.question = question
            self._wait_for_answer()
            return self.answer

    def end(self, outcome: Outcome) -> None:
        """Reports how the attempt has ended."""
        with self._changed:
            self._report.outcome = outcome
            self.has_ended = True
            self._wake_collector()

    def collect(self, seconds: float) -> WorkerReport:
        """Returns what has gathered, as soon as any of it is urgent, or else after these seconds."""
        with self._changed:
            # The driver sends a decision before it collects again, so this call answers a question that was delivered.
            if self._awaits_answer and not self._is_urgent:
                self._awaits_answer = False
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_urgent, seconds)
            report = self._report
            self._report = WorkerReport()
            self._is_urgent = False
        report.at = self.at
        report.stride = self._take_stride()
        return report

    def _take_stride(self) -> tuple[float, float] | None:
        """Returns the training since the last call. The first begins after the first step, and so lacks the setup."""
        earlier, latest = self._reported_position, self._position
        if earlier is None or latest is None or latest is earlier:
            return None
        self._reported_position = latest
        unit = "examples" if latest[0].examples else "epochs"
        return latest[0][unit] - earlier[0][unit], latest[1] - earlier[1]

    def _wait_for_answer(self) -> None:
        self._awaits_answer = True
        self._wake_collector()
        self._changed.wait_for(lambda: not self._awaits_answer)

    def _wake_collector(self) -> None:
        self._is_urgent = True
        self._changed.notify_all()
