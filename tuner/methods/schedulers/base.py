"""What all schedulers have in common, and the one that stops nothing."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tuner.core.decisions import Decision
from tuner.record.trials import TrialRecord
from tuner.spec.space.configs import Candidate


@dataclass(frozen=True)
class SchedulingContext:
    """What a scheduler may count on at this moment."""

    workers: int  # how many trials can run at once
    can_pause: bool  # whether a pause would keep the training so far
    room_for_pauses: float  # how many paused trials fit within `keep.disk`


@dataclass(frozen=True)
class Backlog:
    """The work from which a scheduler chooses."""

    waiting: Sequence[TrialRecord]  # paused by an interruption, a limit or a fault, in the order of their numbers
    at_rungs: Collection[TrialRecord]  # paused at a rung
    can_start_trial: bool  # the limit of trials and the space allow a new one
    has_listed_runs: bool  # the next new trial is one that the user listed


@dataclass(frozen=True)
class Resume:
    """Give the free worker this paused trial."""

    trial: TrialRecord


@dataclass(frozen=True)
class StartTrial:
    """Give the free worker a new trial."""


@dataclass(frozen=True)
class Fork:
    """Start a new trial from another trial's latest checkpoint, with other values.

    The new trial inherits the parent's seed and its curve so far, but has to earn a score of its own. It counts towards
    `search.trials`, and only its own training counts towards the budget.

    Attributes:
        parent: A trial whose `can_fork` is true.
        candidate: The new values, as `Configs.allowed_at` gives them for a point.
        replaces: A paused trial that is pruned to make room for it.
    """

    parent: TrialRecord
    candidate: Candidate
    replaces: TrialRecord | None = None


Action = Resume | StartTrial | Fork


class Scheduler:
    """Decides which trials train. This one trains each to its end, first in, first out, and others extend it.

    Only `observe` and `on_setup` may change a scheduler, since the rest can be asked at any time. A resumed search
    shows it every trial again, so it needs to save nothing.

    Attributes:
        acts_only_at_rungs: Whether workers may go on without an answer between rungs, which saves them a wait.
        needs_pauses: Whether the search has to stop if trials cannot be paused.
    """

    acts_only_at_rungs = False
    needs_pauses = False

    def observe(self, trial: TrialRecord) -> None:
        """Takes note of a trial that is new or has changed."""

    def on_setup(self, seconds: float) -> None:
        """Takes note of how long a worker took to set a trial up."""

    def on_result(self, trial: TrialRecord, context: SchedulingContext) -> Decision | Fork | None:
        """Returns the order to pause, prune or replace a trial that has just been evaluated, or None if it continues.

        A trial that is paused with `Cause.RUNG` waits in `Backlog.at_rungs`. One that cannot be paused is pruned. A
        `Fork` prunes the trial and takes its place, unless `search.trials` has no room for it.
        """
        return None

    def next_action(self, backlog: Backlog, context: SchedulingContext) -> Action | None:
        """Returns what a free worker should do, or None if it should wait."""
        if backlog.waiting:
            return Resume(backlog.waiting[0])
        if backlog.can_start_trial and backlog.has_listed_runs:
            return StartTrial()
        if backlog.at_rungs:
            return Resume(min(backlog.at_rungs, key=lambda trial: trial.number))
        if backlog.can_start_trial:
            return StartTrial()
        return None

    def is_finishing(self, context: SchedulingContext) -> bool:
        """Returns whether a budget or a timeout is so near that no new trial should start."""
        return False

    def surplus(self, at_rungs: Collection[TrialRecord], context: SchedulingContext) -> list[TrialRecord]:
        """Returns the paused trials whose checkpoints there is no room for."""
        return []

    def reason_to_prune(self, trial: TrialRecord) -> str | None:
        """Returns why a trial that has stopped at a rung trains no further, by its place there as it is now."""
        return trial.reason


class FifoScheduler(Scheduler):
    """Stops no trial, so no worker need wait for it."""

    acts_only_at_rungs = True
