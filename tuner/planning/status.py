"""What the planner tells of a running search, beyond what its record says."""

from __future__ import annotations

from dataclasses import dataclass

from tuner.core.progress import Progress
from tuner.record.state import RunState


@dataclass(frozen=True)
class SearchStatus:
    """A search at one moment.

    Attributes:
        state: The run's record.
        running: For each trial that a worker holds, how far it has come, if it has said so.
        stopping: Those of them that have been ordered to end.
        examples: The examples that all trials have trained on, up to this moment.
        share_used: How far the search is by its nearest limit, or None if it has only a target.
        seconds_left: What is left of the timeout.
    """

    state: RunState
    running: dict[int, Progress | None]
    stopping: set[int]
    examples: float
    share_used: float | None
    seconds_left: float
