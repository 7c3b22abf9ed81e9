"""ASHA in its promotion form (Li et al. 2020), which `auto` uses: trials pause at rungs, and the best resume."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Collection
from typing import Any

from tuner.core.decisions import Decision
from tuner.core.states import Cause, TrialState
from tuner.methods.limits import Limits
from tuner.methods.schedulers.asha import describe_place, stop_at_rung
from tuner.methods.schedulers.base import Action, Backlog, Resume, Scheduler, SchedulingContext, StartTrial
from tuner.methods.schedulers.rungs import Rungs
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord

MIN_PAUSED_TRIALS = 32  # that are kept, if the disk allows
NEGLIGIBLE_SETUP_SECONDS = 0.25


class PromotionAsha(Scheduler):
    """Pauses a trial that is outside the best 1/factor at its rung, and resumes it if later arrivals put it back in.

    Near the end of a budget or a timeout, the best trials that can still finish get all that is left.

    Args:
        rungs: The scores at each rung.
        state: The run's record.
        limits: What is left of the search's limits.
    """

    acts_only_at_rungs = True

    def __init__(self, rungs: Rungs, state: RunState, limits: Limits) -> None:
        self._rungs = rungs
        self._state = state
        self._limits = limits
        self._unfinished: dict[int, TrialRecord] = {}
        self._standings: dict[int, tuple[Any, ...]] = {}  # of the unfinished trials and the best finished one
        self._setup_seconds: deque[float] = deque(maxlen=9)

    def observe(self, trial: TrialRecord) -> None:
        self._rungs.update(trial)
        self._standings[trial.number] = self._state.standing(trial)
        if not trial.state.is_finished:
            self._unfinished[trial.number] = trial
            return
        self._unfinished.pop(trial.number, None)
        finished = sorted(self._standings.keys() - self._unfinished.keys(), key=self._standings.__getitem__)
        for beaten in finished[1:]:
            del self._standings[beaten]

    def on_setup(self, seconds: float) -> None:
        self._setup_seconds.append(seconds)

    def on_result(self, trial: TrialRecord, context: SchedulingContext) -> Decision | None:
        is_behind = self._rungs.is_on_a_rung(trial) and not self._is_promotable(trial)
        if self.is_finishing(context):
            if trial.number in self._finalists(context.workers):
                return None
            if self._rungs.reference.protects(trial) and not context.can_pause:
                return None
            if is_behind:
                return stop_at_rung(self._rungs.place(trial), TrialState.PAUSED)
            return Decision.pause("the leaders get what is left", Cause.LIMIT)
        if not is_behind:
            return None
        if self._is_worth_pausing(trial, context):
            return stop_at_rung(self._rungs.place(trial), TrialState.PAUSED)
        if trial is self._leader() or not self._rungs.should_prune(trial):
            return None
        return stop_at_rung(self._rungs.place(trial), TrialState.PRUNED)

    def next_action(self, backlog: Backlog, context: SchedulingContext) -> Action | None:
        if self.is_finishing(context):
            return self._resume_a_finalist(backlog, context.workers)
        if backlog.waiting:
            return Resume(backlog.waiting[0])
        if backlog.can_start_trial and backlog.has_listed_runs:
            return StartTrial()
        is_closing = not backlog.can_start_trial
        if is_closing and (leader := self._leader()) and any(trial is leader for trial in backlog.at_rungs):
            return Resume(leader)
        if promotable := [trial for trial in backlog.at_rungs if self._is_promotable(trial, is_closing=is_closing)]:
            return Resume(self._best_first(promotable)[0])
        if backlog.can_start_trial:
            return StartTrial()
        return None

    def is_finishing(self, context: SchedulingContext) -> bool:
        return self._limits.is_endgame(self._leader(), context.workers)

    def surplus(self, at_rungs: Collection[TrialRecord], context: SchedulingContext) -> list[TrialRecord]:
        room = int(max(0, self._room_for_pauses(context)))
        if len(at_rungs) <= room:
            return []
        if len(at_rungs) <= context.room_for_pauses:  # the disk can hold those that have not lost yet
            if not self._rungs.reference.shapes:
                return []
            at_rungs = [trial for trial in at_rungs if self._rungs.judges(trial, is_final=False)]
        else:
            room = int(max(0, context.room_for_pauses))
        leader = self._leader()
        return [trial for trial in self._leader_first(at_rungs)[room:] if trial is not leader]

    def reason_to_prune(self, trial: TrialRecord) -> str | None:
        return describe_place(self._rungs.place(trial))

    def _resume_a_finalist(self, backlog: Backlog, workers: int) -> Resume | None:
        if not backlog.waiting and not backlog.at_rungs:
            return None
        finalists = self._finalists(workers)
        for trial in [*backlog.waiting, *self._leader_first(backlog.at_rungs)]:
            if trial.number in finalists:
                return Resume(trial)
        return None

    def _is_promotable(self, trial: TrialRecord, *, is_closing: bool = False) -> bool:
        """`is_closing` means that no more trials will start, so there is no better rival to wait for."""
        # One that is passed over now will be pruned, unless it is still waiting for the reference.
        if not self._rungs.judges(trial, is_final=is_closing and self._rungs.reference.knows_schedule(trial)):
            return True
        place = self._rungs.place(trial)
        if is_closing and place.earns_last_promotion(self._rungs.factor):
            return True
        return place.earns_promotion(self._rungs.factor) and not self._rungs.repeats_an_earlier_trial(trial)

    def _leader(self) -> TrialRecord | None:
        """Returns the trial with the best score so far."""
        if not self._standings:
            return None
        best = self._state.trials[min(self._standings, key=self._standings.__getitem__)]
        return None if best.score is None else best

    def _best_first(self, trials: Collection[TrialRecord]) -> list[TrialRecord]:
        return sorted(trials, key=lambda trial: (self._rungs.place(trial).priority, self._standings[trial.number]))

    def _leader_first(self, trials: Collection[TrialRecord]) -> list[TrialRecord]:
        leader = self._leader()
        return sorted(self._best_first(trials), key=lambda trial: trial is not leader)

    def _finalists(self, workers: int) -> set[int]:
        """Returns the numbers of the trials that get what is left of a budget or a timeout."""
        favourite = self._favourite(workers)
        protects = self._rungs.reference.protects
        ranked = self._best_first(self._unfinished.values())
        ranked.sort(key=lambda trial: (trial is not favourite, not protects(trial)))
        return self._limits.affordable(ranked, favourite, workers)

    def _favourite(self, workers: int) -> TrialRecord | None:
        """Returns the trial that must reach its end: the leader, unless the budget leaves no room for a change of lead.

        Trials that train side by side take the lead in turn, and would share what only one of them can finish on.
        """
        leader = self._leader()
        if leader is None or leader.state.is_finished or self._limits.can_finish(leader, workers):
            return leader
        running = [trial for trial in self._unfinished.values() if trial.state is TrialState.RUNNING or trial is leader]
        able = [trial for trial in running if trial.scores and self._limits.can_finish(trial)]
        return self._best_first(able)[0] if able else leader

    def _room_for_pauses(self, context: SchedulingContext) -> float:
        wanted = max(MIN_PAUSED_TRIALS, 4 * context.workers)
        return min(wanted, context.room_for_pauses)

    def _is_worth_pausing(self, trial: TrialRecord, context: SchedulingContext) -> bool:
        """A pause saves at most the training up to the next rung, and costs another setup."""
        setup_seconds = statistics.median_low(self._setup_seconds or [0.0])
        saved_seconds = trial.spent("seconds") * (self._rungs.factor - 1)
        return self._room_for_pauses(context) >= 1 and setup_seconds <= max(NEGLIGIBLE_SETUP_SECONDS, saved_seconds)
