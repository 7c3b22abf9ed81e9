"""Shows a search in the Ray dashboard, which knows of tasks, logs and gauges but not of Tune."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count, islice
from typing import TYPE_CHECKING, Any

import ray
from ray.util.metrics import Gauge

from tuner.cluster.dashboard.leaderboard import Leaderboard
from tuner.core.states import TrialState
from tuner.record.state import RunState
from tuner.record.text import counts_text, duration_text, one_line, params_text, score_text
from tuner.record.trials import TrialRecord
from tuner.views.analysis.values import TrialValues
from tuner.views.terminal.table import leaders_and_running, table_lines

if TYPE_CHECKING:
    from tuner.planning.status import SearchStatus

# The board is a process of its own, which a search that is over within seconds should not have to pay for.
START_AFTER_SECONDS = 3
# A new name takes a new task, and old ones crowd the dashboard's table. So names change less often as time goes on.
MIN_RENAME_SECONDS = 3
MAX_RENAME_SECONDS = 120
RENAME_SHARE = 0.3  # of the time for which a row has been shown
MAX_ENDINGS_AT_ONCE = 50
# Ray keeps metrics for each name of a task for good, in the driver and in Prometheus. So a trial after this many
# gets a name only if it leads, or runs for longer than a moment.
MAX_NAMED_TRIALS = 500
MAX_NAME = 250
LEADERBOARD = "Leaderboard (see Log, then Other logs)"
TOP = 20
TABLE_SECONDS = 10


@dataclass
class _Row:
    """A running task in the dashboard's table."""

    since: float
    ticket: int | None = None
    name: str | None = None
    rename_at: float = 0.0


def task_name(state: RunState, trial: TrialRecord, values: TrialValues) -> str:
    """Returns a name such as `trial 4: accuracy 0.93, lr=0.01 depth=3`."""
    label = trial.label
    if trial.state.is_finished:
        label += f" {trial.state}"
    facts = [params_text(values.shown(trial))]
    if trial.score is not None:
        facts.insert(0, f"{state.objective.metric} {score_text(trial.score)}")
    return one_line(f"{label}: {', '.join(filter(None, facts))}".removesuffix(": "), MAX_NAME)


def named_results(state: RunState, leaders: Iterable[TrialRecord]) -> list[TrialRecord]:
    """Returns the finished trials that get a task: the first of the run, its leaders, and the retrainings."""
    trials = [*islice(state.trials.values(), MAX_NAMED_TRIALS), *leaders, *state.retrainings.values()]
    return list({trial.number: trial for trial in trials if trial.state.is_finished}.values())


class _TaskTable:
    """Keeps a running task for each running trial and one for the leaderboard, and a finished one for each result."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        board: Any = ray.remote(num_cpus=0, max_restarts=-1)(Leaderboard)
        self._board = board.options(max_concurrency=100_000).remote()
        self._tickets = count()
        self._rows: dict[int, _Row] = {}  # by trial
        self._results_shown: set[int] = set()
        self._leaders: list[TrialRecord] = []
        self._table: list[str] = []
        self._table_due_at = 0.0
        self._board.show.options(name=LEADERBOARD).remote(next(self._tickets))

    def update(self, running: set[int]) -> None:
        values = TrialValues(self._state)
        for number in self._rows.keys() - running:
            self._end(self._rows.pop(number))
        for number in running:
            now = time.monotonic()
            delay = 0 if number < MAX_NAMED_TRIALS else MIN_RENAME_SECONDS
            row = self._rows.setdefault(number, _Row(since=now, rename_at=now + delay))
            if now >= row.rename_at:
                self._rename(row, task_name(self._state, self._state.trial(number), values))
        for trial in self._new_results(running)[:MAX_ENDINGS_AT_ONCE]:
            self._board.show.options(name=task_name(self._state, trial, values)).remote()
            self._results_shown.add(trial.number)
        if time.monotonic() >= self._table_due_at:
            self._log_table()

    def _new_results(self, running: set[int]) -> list[TrialRecord]:
        results = named_results(self._state, self._leaders)
        return [trial for trial in results if trial.number not in self._results_shown and trial.number not in running]

    def _log_table(self) -> None:
        state = self._state
        shown = leaders_and_running(state, TOP)
        self._leaders = shown[:TOP]
        table = table_lines(state, shown)
        if table != self._table:
            heading = f"{counts_text(state)} after {duration_text(state.seconds)}"
            self._board.log.remote("\n".join(["", heading, *table]))
            self._table = table
            self._table_due_at = time.monotonic() + TABLE_SECONDS

    def _rename(self, row: _Row, name: str) -> None:
        """Replaces the row's task if there is news, since a task cannot be renamed."""
        if row.name == name:
            return
        self._end(row)
        now = time.monotonic()
        row.ticket = next(self._tickets)
        row.name = name
        row.rename_at = now + min(max(RENAME_SHARE * (now - row.since), MIN_RENAME_SECONDS), MAX_RENAME_SECONDS)
        self._board.show.options(name=name).remote(row.ticket)

    def _end(self, row: _Row) -> None:
        if row.ticket is not None:
            self._board.end.remote(row.ticket)


class _Gauges:
    def __init__(self, search: str) -> None:
        def gauge(metric: str, description: str, *tags: str) -> Gauge:
            return Gauge(f"tuner_{metric}", description, ("search", *tags)).set_default_tags({"search": search})

        self._trials = gauge("trials", "Trials in each state", "state")
        self._best = gauge("best_score", "The best score so far")
        self._speed = gauge("examples_per_second", "Training examples a second, over all trials")
        self._busy = gauge("busy_slots_share", "The share of slots that hold a trial")
        self._examples: float | None = None
        self._measured_at = time.monotonic()

    def update(self, status: SearchStatus, slots: int) -> None:
        state = status.state
        for name in TrialState:
            self._trials.set(state.counts[name], {"state": str(name)})
        if (winner := state.winner()) and winner.score is not None:
            self._best.set(winner.score)
        self._busy.set(len(status.running) / max(1, slots))
        examples = status.examples
        now = time.monotonic()
        if self._examples is not None:
            self._speed.set(max(0, examples - self._examples) / (now - self._measured_at))
        self._examples = examples
        self._measured_at = now


class DashboardView:
    """Keeps the dashboard's gauges and tasks up to date.

    Args:
        name: The search's name, with which the gauges are tagged.
        state: The run.
    """

    def __init__(self, name: str, state: RunState) -> None:
        self._gauges = _Gauges(name)
        self._tasks: _TaskTable | None = None
        self._is_wanted = state.drivers[-1].settings["tracking"]["dashboard"]
        self._seconds_before = state.seconds

    def update(self, status: SearchStatus, slots: int) -> None:
        """Is called about once a second, with the number of workers."""
        self._gauges.update(status, slots)
        seconds = status.state.seconds_at(time.time()) - self._seconds_before
        if self._is_wanted and seconds > START_AFTER_SECONDS:
            self._tasks = self._tasks or _TaskTable(status.state)
            self._tasks.update(set(status.running))
