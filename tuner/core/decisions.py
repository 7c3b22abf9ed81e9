"""How an attempt is told to end, and how it did end."""

from __future__ import annotations

from dataclasses import dataclass

from tuner.core.progress import Progress
from tuner.core.states import Cause, TrialState


@dataclass(frozen=True)
class Decision:
    """An order to pause a trial or to stop it. Where a decision is optional, None means that the trial continues."""

    state: TrialState
    reason: str
    cause: Cause | None = None
    checks_resume: bool = False  # whether the worker then restores the checkpoint into a fresh task, to compare

    @classmethod
    def pause(cls, reason: str, cause: Cause) -> Decision:
        """Returns the order to save a checkpoint and free the worker."""
        return cls(TrialState.PAUSED, reason, cause)

    @property
    def is_pause(self) -> bool:
        return self.state is TrialState.PAUSED

    def outcome(self, at: Progress | None = None) -> Outcome:
        """Returns how an attempt ends that obeys this decision."""
        return Outcome(self.state, self.reason, self.cause, at=at)


@dataclass(frozen=True)
class Outcome:
    """How an attempt ended."""

    state: TrialState
    reason: str | None = None
    cause: Cause | None = None
    traceback: str | None = None
    at: Progress | None = None
    damaged_path: str | None = None  # the file that could not be read, for `Cause.DAMAGED_FILE`
    was_raised: bool = False  # an exception ended it, so the trial's other ranks may still be waiting
    may_be_workers_fault: bool = False  # what earlier trials did to the process could explain it
    lacked_memory: bool = False  # its output or torch shows a refused allocation, which its code may have caught


COMPLETED = Outcome(TrialState.COMPLETED)
