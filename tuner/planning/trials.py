"""Where each trial of a search is: with a worker, in a queue, or over."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from tuner.core.decisions import Outcome
from tuner.core.progress import Progress
from tuner.core.states import Cause, SearchState, TrialState
from tuner.methods.factory import build_method
from tuner.methods.limits import Limits
from tuner.methods.optuna.host import Host
from tuner.methods.reserve import Reserve
from tuner.planning import faults
from tuner.planning.attempt_builder import loop_of
from tuner.planning.attempts import Attempt
from tuner.planning.endings import lacks_final
from tuner.planning.work import WorkSource
from tuner.record.events import Event, SearchEnded, StateChanged, TrialCreated
from tuner.record.retention.policy import Retention
from tuner.record.retention.script_files import ScriptFiles
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord
from tuner.spec.commands.command import Command
from tuner.spec.search_file import SearchFile
from tuner.storage.store import Store

STOPPED = "stopped by `tuner stop`"


@dataclass
class RunningAttempt:
    """An attempt that a worker holds, with what the record does not know of it."""

    attempt: Attempt
    source: WorkSource  # that handed it out, and says when it has to end
    at: Progress | None = None  # which is ahead of its last event
    trained: Outcome | None = None  # how training ended, if the attempt does something after it
    is_flat: bool = False  # it is about to ask whether its plateau ends it
    was_told: bool = False  # it has had its order to end


class Trials:
    """Holds each trial in the queue that its state calls for, and keeps the limits, method and retention up to date.

    The planner and its sources of work share this one object. Each queue is keyed by the trial's number.

    Args:
        spec: The search file.
        state: The run, which may hold trials already.
        write: Records an event, and applies it to `state`.
        clock: Gives the time in a simulation. A real search has none.
        store: The run's storage, to measure files. A simulation has none.

    Attributes:
        running: The attempts that workers hold.
        waiting: Paused trials that resume as soon as they may.
        at_rungs: Trials that the scheduler has paused, and that resume if it says so.
        awaiting_final: Finished trials that still need a final evaluation.
        workers: How many trials can run at once.
        halted: The search's ending, if it stops before its limits.
    """

    def __init__(
        self,
        spec: SearchFile,
        state: RunState,
        write: Callable[[Event], None],
        clock: Callable[[], float] | None,
        store: Store | None,
    ) -> None:
        search = spec.settings.search
        keep = spec.settings.keep
        kept = max(keep.best, search.confirm.top) if search.confirm else keep.best
        script_files = ScriptFiles(state, store, counts_trial_dir=isinstance(spec.task, Command)) if store else None
        self.state = state
        self.write = write
        self.limits = Limits(search, state, clock or time.time, Reserve(spec.settings, state))
        self.retention = Retention(state, write, kept, keep.disk, keep.checkpoints, script_files)
        self.method = build_method(spec, state, self.limits, Host(write, self.halt, self._may_wait))
        self.running: dict[int, RunningAttempt] = {}
        self.waiting: dict[int, TrialRecord] = {}
        self.at_rungs: dict[int, TrialRecord] = {}
        self.awaiting_final: dict[int, TrialRecord] = {}
        self.workers = 1
        self.halted: SearchEnded | None = None
        self._spec = spec
        self.is_simulated = clock is not None

    def halt(self, ending: SearchEnded) -> None:
        """Gives the search this ending, unless it has been halted already."""
        self.halted = self.halted or ending

    def _may_wait(self, waiting: int | None) -> bool:
        """Returns whether no trial of the search is running, but for the one that is waiting itself."""
        return self.is_simulated or all(number == waiting or number not in self.state.trials for number in self.running)

    def observe(self, trial: TrialRecord) -> None:
        """Takes note of a trial that is new or has changed."""
        self.limits.observe(trial, self.workers)
        if not trial.is_retraining:
            self.method.observe(trial)

    def unrecorded(self, unit: str) -> float:
        """Returns the training that running trials have done since their last events."""
        total = 0.0
        for number, running in self.running.items():
            if running.at:
                total += max(0, running.at[unit] - self.state.trial(number).current.at[unit])
        return total

    def add(self, created: TrialCreated) -> TrialRecord:
        """Records a new trial, and queues it for the next free worker."""
        self.write(created)
        trial = self.state.trials[created.trial]
        self.requeue(trial)
        return trial

    def prune(self, trial: TrialRecord, reason: str | None = None) -> None:
        """Ends a trial that the scheduler has paused."""
        reason = reason or self.method.scheduler.reason_to_prune(trial)
        self.write(StateChanged(trial=trial.number, state=TrialState.PRUNED, reason=reason, cause=Cause.RUNG))
        self.requeue(trial)

    def dequeue(self, trial: TrialRecord) -> None:
        """Takes the trial out of its queue."""
        for queue in (self.waiting, self.at_rungs, self.awaiting_final):
            queue.pop(trial.number, None)

    def requeue(self, trial: TrialRecord) -> None:
        """Takes note of a change to a trial that no worker holds, and puts it where it now belongs."""
        self.dequeue(trial)
        self.observe(trial)
        self._restart_or_stop_if_due(trial)
        self.retention.trim(trial)
        if not trial.state.is_finished:
            if trial.cause is Cause.RUNG:
                self.at_rungs[trial.number] = trial
            elif not trial.is_retraining:  # a confirmation keeps track of its own
                self.waiting[trial.number] = trial
        elif self._needs_final(trial):
            self.awaiting_final[trial.number] = trial
        else:
            self.retention.settle(trial, self.workers)

    def restart_those_with_other_series(self) -> None:
        """The run's series has been settled or overtaken. Running trials are looked at when their attempts end."""
        for trial in self.state.all_trials():
            is_stale = faults.restart_for_another_series(trial, self.state.series, has_search_failed=False)
            if is_stale and trial.number not in self.running:
                self.requeue(trial)

    def _restart_or_stop_if_due(self, trial: TrialRecord) -> None:
        def record(event: Event | None) -> None:
            if event:
                self.write(event)
                self.observe(trial)

        has_failed = self.halted is not None and self.halted.state is SearchState.FAILED
        record(faults.new_seed_if_due(trial, self._spec.settings.search.retries))
        record(faults.restart_for_another_series(trial, self.state.series, has_search_failed=has_failed))
        if trial.was_stopped and not trial.state.is_finished:
            record(StateChanged(trial=trial.number, state=TrialState.PRUNED, reason=STOPPED, cause=Cause.STEERED))
        if not trial.state.is_finished and not trial.was_cleaned:  # that one keeps its scores until its turn comes
            for restart in faults.restarts_for_lost_weights(trial):
                record(restart)

    def _needs_final(self, trial: TrialRecord) -> bool:
        if trial.state.has_crashed or not any(map(lacks_final, trial.repeats)):
            return False
        return loop_of(self._spec, trial).final == "all"
