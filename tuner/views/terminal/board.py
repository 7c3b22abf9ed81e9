"""The live leaderboard of a running search, as lines of text, and its place in a notebook."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING

from tuner.record.text import counted, counts_text, duration_text, one_line, score_text
from tuner.secrets.redaction import redact
from tuner.views.model.cards import card_rows, gpu_hours_text, present_samples, present_text
from tuner.views.model.time_left import forecast, time_left_text
from tuner.views.model.trials import TrialRow, TrialTable
from tuner.views.terminal.table import table_lines

if TYPE_CHECKING:
    from tuner.planning.status import SearchStatus

TOP = 8
MAX_CARDS = 4  # of more, the least busy are shown
BAR_WIDTH = 28


class Board:
    """Shows how far a search has come, and its best and its running trials.

    Args:
        status: Gives the search as it is. It is about to start or to resume.
    """

    def __init__(self, status: Callable[[], SearchStatus]) -> None:
        self._status = status
        self._state = status().state

    def lines(self, width: int | None) -> list[str]:
        """Returns the board as it is now, with as many of each trial's values as fit into `width`."""
        state = self._state
        if not state.trials:
            return [self._timing(), "Starting workers..."]
        table = TrialTable(state)
        best = "none"
        if winner := table.winner():
            best = f"{one_line(winner.label)}, {one_line(table.metric)} {score_text(winner.score)}"
        lines = [self._timing(), counts_text(state.counts), f"Best so far: {best}"]
        if any(not retraining.state.is_finished for retraining in state.retrainings.values()):
            done = sum(retraining.state.is_finished for retraining in state.retrainings.values())
            lines.append(f"Confirming the best few on fresh seeds: {counted(done, 'retraining')} done")
        rows = table.leaders_and_running(TOP)
        self._update_progress(rows)
        return [*lines, *self._card_lines(), "", *table_lines(table, rows, width)]

    def _card_lines(self) -> list[str]:
        samples = present_samples(self._state)
        if not samples:
            return []
        heading = f"{gpu_hours_text(self._state.gpu_hours)} so far"
        rows = [row for row in card_rows(self._state) if row.key in samples]
        if len(rows) > MAX_CARDS:
            heading += f". The least busy of {len(rows)} cards:"
            rows = sorted(rows, key=lambda row: samples[row.key].utilisation or 0)[:MAX_CARDS]
        return [heading, *(f"  {present_text(row, samples[row.key])}" for row in rows)]

    def _timing(self) -> str:
        seconds = self._state.seconds_at(time.time())
        text = f"{duration_text(seconds)} so far"
        ahead = forecast(self._state, seconds)
        share = self._status().share_used
        if ahead.progress is not None and ahead.seconds_left is not None:
            share = ahead.progress
            text += f", {time_left_text(ahead.seconds_left)}"
        if share is None:
            return text
        bar = "#" * round(share * BAR_WIDTH)
        return f"[{bar:.<{BAR_WIDTH}}] {share:.0%}  {text}"

    def _update_progress(self, rows: list[TrialRow]) -> None:
        """Says how far running trials have come, which the record knows only as of their last evaluation."""
        running = self._status().running
        for row in rows:
            if (at := running.get(row.number)) and row.progress is not None:
                trial = self._state.trial(row.number)
                row.progress = (trial.repeat + at.fraction) / len(trial.repeats)
                row.trained = f"{row.progress:.0%}"


def is_in_notebook() -> bool:
    """Returns whether this process is a Jupyter kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class NotebookBoard:
    """One output of the running cell, which is redrawn in place. It is plain text, so it needs no widgets."""

    def __init__(self) -> None:
        self._handle = import_module("IPython.display").display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, lines: list[str]) -> None:
        """Replaces what the output shows."""
        self._handle.update({"text/plain": redact("\n".join(lines))}, raw=True)
