"""Joins the numbers that a script gives on several lines, or in several calls, into evaluations."""

from __future__ import annotations

import time
from collections.abc import Collection

from tuner.runners.command.inbox import SAME_STEP_SECONDS
from tuner.runners.command.scores.readings import Others, Reading

MAX_METRICS = 1000  # in one evaluation


class Joiner:
    """Gives the readings of one form the numbers that came apart from them.

    Numbers join the reading of the same step, or else the next. A reading that lacks a required metric waits for it,
    until the next reading.

    Attributes:
        ahead: The numbers that will join the next reading.
    """

    def __init__(self, required: Collection[str], ahead: dict[str, float] | None = None) -> None:
        self._required = set(required)
        self._waiting: Reading | None = None
        self._waiting_since = 0.0
        self._latest_step: float | None = None
        self.ahead = dict(ahead or {})

    def add(self, reading: Reading) -> list[Reading]:
        """Takes a reading, and returns those that are complete."""
        complete = self.finish()
        reading.joined.update(self.ahead)
        self.ahead = {}
        self._waiting = reading
        self._waiting_since = time.monotonic()
        self._latest_step = reading.step
        return complete + self.due()

    def add_others(self, others: Others) -> None:
        """Takes numbers that came without the objective."""
        is_of_latest_step = others.step is not None and others.step == self._latest_step
        if self._waiting and (is_of_latest_step or not self._has_required(self._waiting)):
            self._join(self._waiting.joined, others)
        elif not is_of_latest_step:
            self._join(self.ahead, others)

    def due(self) -> list[Reading]:
        """Returns the waiting reading, if it has nothing more to wait for."""
        reading = self._waiting
        if reading is None or not self._has_required(reading):
            return []
        if reading.step is not None and time.monotonic() - self._waiting_since < SAME_STEP_SECONDS:
            return []
        return self.finish()

    def finish(self) -> list[Reading]:
        """Returns the waiting reading as it is."""
        reading = self._waiting
        self._waiting = None
        return [reading] if reading else []

    def _has_required(self, reading: Reading) -> bool:
        return all(name in reading.metrics or name in reading.joined for name in self._required)

    def _join(self, metrics: dict[str, float], others: Others) -> None:
        for name, value in others.metrics.items():
            if len(metrics) < MAX_METRICS or name in self._required:
                metrics[name] = value
