"""Keeps the ranks of an attempt agreed on the time and on the planner's orders."""

from __future__ import annotations

import time

from tuner.core.decisions import Decision
from tuner.runners.reporter import Reporter
from tuner.training.counters import Requests
from tuner.training.ranks import Ranks


class SharedClock:
    """Rank 0's clock and rank 0's orders, so that all ranks take the same turns.

    Args:
        reporter: Has the planner's decision, on rank 0 alone.
        ranks: The trial's ranks.
    """

    def __init__(self, reporter: Reporter, ranks: Ranks) -> None:
        self.began = time.monotonic()
        self.elapsed = 0.0  # seconds since the attempt began, at the last `synchronize`
        self.decision: Decision | None = None  # the planner's, likewise
        self._reporter = reporter
        self._ranks = ranks

    def synchronize(self, requests: Requests, step_seconds: float = 0.0) -> float:
        """Updates `elapsed` and `decision`, and passes any rank's `trial.stop` on to all. Every rank has to call this.

        Returns:
            The `step_seconds` of rank 0.
        """
        self.decision = self._reporter.decision
        self.elapsed = time.monotonic() - self.began
        if self._ranks.size == 1:
            return step_seconds
        is_first = self._ranks.rank == 0
        has_news = bool(self.decision or requests.stop_reason)
        step_seconds, self.elapsed, news = self._ranks.sums(step_seconds * is_first, self.elapsed * is_first, has_news)
        if news:
            decisions, reasons = zip(*self._ranks.gather((self.decision, requests.stop_reason)), strict=True)
            self.decision = decisions[0]
            requests.stop_reason = next(filter(None, reasons), None)
        return step_seconds
