"""The live leaderboard of a running search, as lines of text."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from tuner.record.text import counted, counts_text, duration_text, one_line, score_text
from tuner.views.terminal.table import leaders_and_running, table_lines

if TYPE_CHECKING:
    from tuner.planning.status import SearchStatus

TOP = 8
BAR_WIDTH = 28
MIN_SHARE_TO_ESTIMATE = 0.03  # of the search, that has to pass before the time left is estimated
NEARLY_DONE = 0.97


class Board:
    """Shows how far a search has come, and its best and its running trials.

    Args:
        status: Gives the search as it is. It is about to start or to resume.
    """

    def __init__(self, status: Callable[[], SearchStatus]) -> None:
        at_start = status()
        self._status = status
        self._state = at_start.state
        self._share_at_start = at_start.share_used or 0.0
        self._seconds_at_start = at_start.state.seconds

    def lines(self, width: int | None) -> list[str]:
        """Returns the board as it is now, with as many of each trial's values as fit into `width`."""
        state = self._state
        if not state.trials:
            return [self._timing(), "Starting workers..."]
        best = "none"
        if winner := state.winner():
            best = f"{one_line(winner.label)}, {one_line(state.objective.metric)} {score_text(winner.score)}"
        lines = [self._timing(), counts_text(state), f"Best so far: {best}"]
        if any(not retraining.state.is_finished for retraining in state.retrainings.values()):
            done = sum(retraining.state.is_finished for retraining in state.retrainings.values())
            lines.append(f"Confirming the best few on fresh seeds: {counted(done, 'retraining')} done")
        return [*lines, "", *table_lines(state, leaders_and_running(state, TOP), self._trained(), width)]

    def _timing(self) -> str:
        seconds = self._state.seconds_at(time.time())
        text = f"{duration_text(seconds)} so far"
        share = self._status().share_used
        if share is None:
            return text
        if share - self._share_at_start > MIN_SHARE_TO_ESTIMATE and self._state.winner():
            text += f", {self._time_left(share, seconds)}"
        bar = "#" * round(share * BAR_WIDTH)
        return f"[{bar:.<{BAR_WIDTH}}] {share:.0%}  {text}"

    def _time_left(self, share: float, seconds: float) -> str:
        if share >= NEARLY_DONE:
            return "finishing the leaders"
        pace = (seconds - self._seconds_at_start) / (share - self._share_at_start)
        left = min(pace * (1 - share), self._status().seconds_left)
        return f"about {duration_text(max(0, left))} left"

    def _trained(self) -> dict[int, str]:
        """Returns how far running trials have come, which the record knows only as of their last evaluation."""
        trained = {}
        for number, at in self._status().running.items():
            trial = self._state.trial(number)
            if at and not trial.is_open_ended:
                trained[number] = f"{(trial.repeat + at.fraction) / len(trial.repeats):.0%}"
        return trained
