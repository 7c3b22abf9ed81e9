"""What an attempt has taken: GPU memory, and time for each kind of work."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from enum import StrEnum


class Activity(StrEnum):
    """What an attempt can spend its time on."""

    SETUP = "setup"
    DATA = "data"  # waiting for a training batch
    UPDATES = "updates"
    EVALUATION = "evaluation"
    SAVING = "saving"
    OTHER = "other"  # in a function or a command, this includes its updates and evaluations


@dataclass(frozen=True)
class Usage:
    """What an attempt has taken so far."""

    peak_bytes: int | None = None  # of its own memory, on its fullest card; None where that cannot be known
    seconds: dict[str, float] = field(default_factory=dict)  # by activity


class UsageMeter:
    """Measures one attempt, which is always in exactly one activity. Any thread may read it."""

    def __init__(self) -> None:
        self._peak_bytes: int | None = None
        self._seconds = dict.fromkeys(Activity, 0.0)
        self._moved = dict.fromkeys(Activity, 0.0)  # apart, so that no two threads write one number
        self._activity = Activity.OTHER
        self._since = time.perf_counter()

    def note_memory(self, size: int | None) -> None:
        """Notes that the attempt holds, or has held, this many bytes on a card."""
        if size and size > (self._peak_bytes or 0):
            self._peak_bytes = size

    def switch_to(self, activity: Activity) -> Activity:
        """Counts the time from now on for this activity, and returns the one that it replaces."""
        now = time.perf_counter()
        before, since = self._activity, self._since
        self._activity, self._since = activity, now
        self._seconds[before] += now - since
        return before

    def during(self, activity: Activity) -> _Interlude:
        """Returns a context whose time counts for this activity, and not for the one around it."""
        return _Interlude(self, activity)

    def attribute(self, seconds: float, activity: Activity) -> None:
        """Notes that some of the time that has counted as `OTHER` went to this activity."""
        self._moved[activity] += seconds

    @property
    def activity(self) -> Activity:
        """What the attempt is known to be doing now."""
        return self._activity

    def read(self) -> Usage:
        """Returns the usage up to now."""
        seconds = dict(self._seconds)
        seconds[self._activity] += time.perf_counter() - self._since
        for activity, claimed in self._moved.items():
            moved = min(claimed, seconds[Activity.OTHER])
            seconds[Activity.OTHER] -= moved
            seconds[activity] += moved
        return Usage(self._peak_bytes, {str(name): round(spent, 3) for name, spent in seconds.items() if spent})


class _Interlude:
    """A class, since a generator's context would cost each training step several times as much."""

    def __init__(self, meter: UsageMeter, activity: Activity) -> None:
        self._meter = meter
        self._activity = activity

    def __enter__(self) -> None:
        self._before = self._meter.switch_to(self._activity)

    def __exit__(self, *_: object) -> None:
        self._meter.switch_to(self._before)
