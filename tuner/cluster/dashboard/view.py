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
from tuner.views.model.cards import present_samples
from tuner.views.model.trials import TrialRow, TrialTable
from tuner.views.terminal.table import table_lines

if TYPE_CHECKING:
    from tuner.planning.status import SearchStatus

# Nothing is shown that is over within a moment: not the board, which takes a process, nor a name.
MOMENT_SECONDS = 3
# A new name takes a new task, and old ones crowd the dashboard's table. So names change less often as time goes on.
MAX_RENAME_SECONDS = 120
RENAME_SHARE = 0.3  # of the time for which a trial has been shown
MAX_ENDINGS_AT_ONCE = 50
# Ray keeps metrics for each name of a task for good, in the driver and in Prometheus. So a trial after this many
# gets a name only if it leads, or runs for longer than a moment.
MAX_NAMED_TRIALS = 500
MAX_NAME = 250
LEADERBOARD = "Leaderboard (see Log, then Other logs)"
TOP = 20
TABLE_SECONDS = 10


@dataclass
class _Task:
    """A running task in the dashboard's table."""

    since: float
    ticket: int | None = None
    name: str | None = None
    rename_at: float = 0.0


def _task_name(row: TrialRow, metric: str) -> str:
    """Returns a name such as `trial 4: accuracy 0.93, lr=0.01 depth=3`."""
    label = row.label
    if row.state.is_finished:
        label += f" {row.state}"
    facts = [params_text(row.values)]
    if row.score is not None:
        facts.insert(0, f"{metric} {score_text(row.score)}")
    return one_line(f"{label}: {', '.join(filter(None, facts))}".removesuffix(": "), MAX_NAME)


def named_results(state: RunState, leaders: Iterable[int]) -> list[TrialRecord]:
    """Returns the finished trials that get a task: the first of the run, its leaders, and the retrainings."""
    trials = [*islice(state.trials.values(), MAX_NAMED_TRIALS), *map(state.trial, leaders), *state.retrainings.values()]
    return list({trial.number: trial for trial in trials if trial.state.is_finished}.values())


class _TaskTable:
    """Keeps a running task for each running trial and one for the leaderboard, and a finished one for each result."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        board: Any = ray.remote(num_cpus=0, max_restarts=-1)(Leaderboard)
        self._board = board.options(max_concurrency=100_000).remote()
        self._tickets = count()
        self._tasks: dict[int, _Task] = {}  # by trial
        self._results_shown: set[int] = set()
        self._leaders: list[int] = []
        self._table: list[str] = []
        self._table_due_at = 0.0
        self._board.show.options(name=LEADERBOARD).remote(next(self._tickets))

    def update(self, running: set[int]) -> None:
        table = TrialTable(self._state)
        for number in self._tasks.keys() - running:
            self._end(self._tasks.pop(number))
        for number in running:
            now = time.monotonic()
            delay = 0 if number < MAX_NAMED_TRIALS else MOMENT_SECONDS
            task = self._tasks.setdefault(number, _Task(since=now, rename_at=now + delay))
            if now >= task.rename_at:
                self._rename(task, _task_name(table.row(self._state.trial(number)), table.metric))
        for trial in self._new_results(running)[:MAX_ENDINGS_AT_ONCE]:
            self._board.show.options(name=_task_name(table.row(trial), table.metric)).remote()
            self._results_shown.add(trial.number)
        if time.monotonic() >= self._table_due_at:
            self._log_table(table)

    def _new_results(self, running: set[int]) -> list[TrialRecord]:
        results = named_results(self._state, self._leaders)
        return [trial for trial in results if trial.number not in self._results_shown and trial.number not in running]

    def _log_table(self, table: TrialTable) -> None:
        rows = table.leaders_and_running(TOP)
        self._leaders = [row.number for row in rows[:TOP]]
        lines = table_lines(table, rows)
        if lines != self._table:
            heading = f"{counts_text(self._state.counts)} after {duration_text(self._state.seconds)}"
            self._board.log.remote("\n".join(["", heading, *lines]))
            self._table = lines
            self._table_due_at = time.monotonic() + TABLE_SECONDS

    def _rename(self, task: _Task, name: str) -> None:
        """Replaces the task if there is news, since a task cannot be renamed."""
        if task.name == name:
            return
        self._end(task)
        now = time.monotonic()
        task.ticket = next(self._tickets)
        task.name = name
        task.rename_at = now + min(max(RENAME_SHARE * (now - task.since), MOMENT_SECONDS), MAX_RENAME_SECONDS)
        self._board.show.options(name=name).remote(task.ticket)

    def _end(self, task: _Task) -> None:
        if task.ticket is not None:
            self._board.end.remote(task.ticket)


class _Gauges:
    def __init__(self, search: str) -> None:
        def gauge(metric: str, description: str, *tags: str) -> Gauge:
            return Gauge(f"tuner_{metric}", description, ("search", *tags)).set_default_tags({"search": search})

        self._trials = gauge("trials", "Trials in each state", "state")
        self._best = gauge("best_score", "The best score so far")
        self._speed = gauge("examples_per_second", "Training examples a second, over all trials")
        self._busy = gauge("busy_slots_share", "The share of slots that hold a trial")
        self._gpu_hours = gauge("gpu_hours", "The hours in which cards were held")
        self._trial_peak = gauge("trial_peak_bytes", "The most GPU memory that any running trial has taken")
        card = ("node", "index")
        self._utilisation = gauge("card_utilisation", "The share of the time in which a kernel ran", *card)
        self._memory = gauge("card_memory_bytes", "The memory in use on a card", *card)
        self._joules = gauge("card_joules", "The energy that a card has used while it was held", *card)
        self._card_trials = gauge("card_trials", "The trials on a card", *card)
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
        if state.cards:
            self._update_cards(status)

    def _update_cards(self, status: SearchStatus) -> None:
        state = status.state
        self._gpu_hours.set(state.gpu_hours)
        usages = (state.trial(number).attempts[-1].usage for number in status.running)
        self._trial_peak.set(max((usage.peak_bytes or 0 for usage in usages if usage), default=0))
        present = present_samples(state)
        for key, record in state.cards.items():
            sample = present.get(key)
            figures = {
                self._utilisation: sample.utilisation if sample else 0,
                self._memory: sample.peak_bytes if sample else 0,
                self._card_trials: sample.trials if sample else 0,
                self._joules: record.total.joules,
            }
            for gauge, value in figures.items():
                if value is not None:
                    gauge.set(value, {"node": record.card.node, "index": str(record.card.index)})


class DashboardView:
    """Keeps the dashboard's gauges and tasks up to date.

    Args:
        name: The search's name, with which the gauges are tagged.
        state: The run.
        has_dashboard: Whether anybody could see the tasks, which take a process of their own.
    """

    def __init__(self, name: str, state: RunState, *, has_dashboard: bool = True) -> None:
        self._gauges = _Gauges(name)
        self._tasks: _TaskTable | None = None
        self._is_wanted = has_dashboard and state.drivers[-1].settings["tracking"]["dashboard"]
        self._seconds_before = state.seconds

    def update(self, status: SearchStatus, slots: int) -> None:
        """Is called about once a second, with the number of workers."""
        self._gauges.update(status, slots)
        seconds = status.state.seconds_at(time.time()) - self._seconds_before
        if self._is_wanted and seconds > MOMENT_SECONDS:
            self._tasks = self._tasks or _TaskTable(status.state)
            self._tasks.update(set(status.running))
