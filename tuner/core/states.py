"""The states of trials and searches, and the causes that lead to them."""

from __future__ import annotations

from enum import StrEnum


class TrialState(StrEnum):
    """Where a trial stands. Only a running or a paused trial can train further."""

    RUNNING = "running"
    PAUSED = "paused"
    COMPLETED = "completed"  # it reached its length, or its task stopped it
    PLATEAUED = "plateaued"
    PRUNED = "pruned"
    DIVERGED = "diverged"
    FAILED = "failed"

    @property
    def is_finished(self) -> bool:
        return self not in _UNFINISHED

    @property
    def has_crashed(self) -> bool:
        return self in _CRASHED

    @property
    def is_trained(self) -> bool:
        """Whether training went as far as it usefully could."""
        return self in _TRAINED


# Every ranking asks these of every trial, and looking a member up on its class is slow.
_UNFINISHED = (TrialState.RUNNING, TrialState.PAUSED)
_CRASHED = (TrialState.DIVERGED, TrialState.FAILED)
_TRAINED = (TrialState.COMPLETED, TrialState.PLATEAUED)


class SearchState(StrEnum):
    """Where a search stands."""

    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    INTERRUPTED = "interrupted"


class Cause(StrEnum):
    """Why a trial paused or ended. The planner acts on the cause, and people read the reason beside it."""

    # The search's own decisions.
    RUNG = "rung"
    LIMIT = "limit"
    NEXT_REPEAT = "repeat"
    RESTART = "restart"
    INTERRUPTED = "interrupted"
    STEERED = "tuner stop"
    MADE_WAY = "made way"  # for the other trials on its card
    # The trial's own doing.
    STOPPED = "stopped by the task"
    EXCEPTION = "exception"
    BAD_REPORT = "bad report"
    BAD_SETUP = "bad setup"  # which later trials would share, so the search stops
    OUT_OF_MEMORY = "out of memory"
    TIME_LIMIT = "time limit"
    # Faults around the trial, after which it resumes.
    TRANSIENT = "transient error"
    LOST_WORKER = "lost worker"
    LOST_NODE = "lost node"
    FAULTY_WORKER = "faulty worker"
    DAMAGED_FILE = "damaged file"
    INCOMPLETE_CHECKPOINT = "incomplete checkpoint"
    STORAGE = "storage"
    # A cause that a later release recorded.
    UNKNOWN = "unknown"


class Phase(StrEnum):
    """Where a task's learning-rate schedule stands."""

    WARMUP = "warm-up"
    CHANGING = "changing"  # the rate has yet to make its last change
    SETTLED = "settled"


class AttemptKind(StrEnum):
    """What a worker does with a trial."""

    TRAIN = "train"
    FINAL = "final"  # the final evaluation alone
    CHECK = "check"  # the safety net's check of the winner
    PROBE = "probe"  # finds out which keys a fork may change


class CheckKind(StrEnum):
    """The safety net's two checks."""

    RESUME = "resume"
    WINNER = "winner"


class CheckOutcome(StrEnum):
    """How a check ended."""

    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"
