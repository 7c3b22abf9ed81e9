"""Estimates how far a search has come and how long it will still take, from its record alone.

What is left of a budget is counted in the seconds of one worker, and shared out among the workers. What is left of a
limit on trials is played out.
"""

from __future__ import annotations

import heapq
import math
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, islice

from tuner.core.states import Cause, SearchState, TrialState
from tuner.record.confirmation import MAX_RESERVED_SHARE
from tuner.record.run import Run
from tuner.record.state import RunState
from tuner.record.text import duration_text
from tuner.record.trials import TrialRecord
from tuner.spec.settings.amounts import parse_amount
from tuner.views.model.trial_costs import Costs, Survival, own_progress

RECENT_TRIALS = 200  # that stand for all the finished ones, so that a large search takes no longer to estimate
PLAYED_TRIALS = 40  # the last new ones. Those before them keep every worker busy, so their work is shared out
# These were chosen on the development tasks of scripts/search_benchmark/time_left.py.
TAIL_SHARE = 0.6  # of a worker's usual time to finish its trial, for which the last ones leave the other workers idle
PRIOR_TRIALS = 8  # the weight of what halving should give, against trials that it has been seen to stop


@dataclass(frozen=True)
class Forecast:
    """What is left of a search. Each is None while nothing can be said."""

    progress: float | None = None  # the share of the search's time that has passed
    seconds_left: float | None = None


def time_left_text(seconds: float) -> str:
    """Returns an estimate in a few words. A search that takes longer than it has none left."""
    return f"about {duration_text(seconds)} left" if seconds >= 1 else "nearly done"


def _goes_on(trial: TrialRecord) -> bool:
    """Returns whether a trial is training or waits to. Most of those that are paused at a rung stay there."""
    return not trial.state.is_finished and trial.cause is not Cause.RUNG


def _telling_trials(state: RunState) -> list[TrialRecord]:
    """Returns the trials that the estimate goes by: the latest, the unfinished and those that are being confirmed."""
    numbers = {*islice(reversed(state.trials), RECENT_TRIALS)}
    numbers.update(number for started in state.rounds for number in started.finalists)
    return [trial for number, trial in state.trials.items() if number in numbers or not trial.state.is_finished]


def _workers(trials: Sequence[TrialRecord]) -> int:
    """Returns the most trials that have run at once in the later half of the latest driver's time."""
    attempts = [attempt for trial in trials for attempt in trial.attempts]
    latest = max(attempts, key=lambda attempt: attempt.since)
    first = min(attempt.since for attempt in attempts if attempt.driver == latest.driver)
    recent = [attempt for attempt in attempts if attempt.until >= (first + latest.since) / 2]
    changes = sorted(change for attempt in recent for change in ((attempt.since, 1), (attempt.until, -1)))
    running = sum(trial.state is TrialState.RUNNING for trial in trials)
    return max(1, running, *accumulate(change for _, change in changes))


class _Estimator:
    """Works out the seconds that the parts of a search will still take. Some trial must have made progress."""

    def __init__(self, state: RunState, trials: Sequence[TrialRecord], seconds: float) -> None:
        self._state = state
        self._trials = trials
        self._seconds = seconds
        self._driver = state.drivers[-1]
        self._search = self._driver.settings["search"]
        with_retrainings = [*trials, *state.retrainings.values()]
        self._costs = Costs(with_retrainings, seconds)
        self._workers = _workers(with_retrainings)
        self._survival = Survival(trials, lambda trial: not _goes_on(trial))

    def seconds_left(self) -> float:
        """Returns the time until the nearest limit and through the confirmation, which is infinite without a limit."""
        confirming, reserved = self._confirmation()
        if any(not retraining.state.is_finished for retraining in self._state.retrainings.values()):
            return confirming
        searching = self._until_population_ends() if self._search["method"] == "pbt" else self._until_last_trial()
        if self._search["budget"]:
            budget = parse_amount(self._search["budget"])
            if spent := self._state.spent[budget.unit]:
                held = sum(attempt.seconds for trial in self._state.all_trials() for attempt in trial.attempts)
                whole = budget.value * held / spent
                work = whole - held - min(reserved, MAX_RESERVED_SHARE * whole)
                searching = min(searching, self._until_spent(work))
        if self._search["timeout"]:
            timeout = parse_amount(self._search["timeout"]).value
            searching = min(searching, timeout - self._seconds - min(confirming, MAX_RESERVED_SHARE * timeout))
        return max(0.0, searching) + confirming

    def _rest(self, trial: TrialRecord) -> float:
        """Returns the time until a trial is as far as it is likely to get."""
        return max(0.0, self._survival.rest(trial.progress) * self._costs.whole(trial) - self._costs.unrecorded(trial))

    def _share_of_new_trial(self) -> float:
        """Returns how far a new trial gets. The first ones meet no rivals at the rungs, so they alone would mislead."""
        halving, first = self._search["halving"], self._state.first_share
        if not halving or not first:
            return self._survival.mean
        factor = halving["factor"]
        by_design = first * (1 + (1 - 1 / factor) * math.log(1 / first, factor))
        stopped = sum(not _goes_on(trial) and not trial.state.is_trained for trial in self._trials)
        return float(stopped * self._survival.mean + PRIOR_TRIALS * by_design) / (stopped + PRIOR_TRIALS)

    def _until_last_trial(self) -> float:
        state = self._state
        has_listed_configs = self._driver.space or self._search["method"] == "queue"
        counts = [self._search["trials"], self._driver.configs if has_listed_configs else None]
        if not any(counts):
            return math.inf
        new = max(0, min(filter(None, counts)) + state.added - len(state.trials))
        from tuner.views.model.play_out import Position  # a finished run need not wait for the scheduler's imports

        played = min(new, max(PLAYED_TRIALS, 2 * self._workers))
        work = min(new - played, sys.maxsize) * self._share_of_new_trial() * self._costs.usual_whole
        return work / self._workers + Position(state, self._trials, self._costs, self._workers).seconds_left(played)

    def _until_population_ends(self) -> float:
        """Every member trains to its length, by itself or as the fork that takes its place."""
        members = [trial for trial in self._trials if not trial.state.is_finished]
        rests = [(1 - trial.progress) * self._costs.whole(trial) - self._costs.unrecorded(trial) for trial in members]
        not_begun = max(0, self._search["population"] - len(self._state.trials)) * self._costs.usual_whole
        return float(max([(sum(rests) + not_begun) / self._workers, *rests]))

    def _until_spent(self, work: float) -> float:
        running = [trial for trial in self._trials if trial.state is TrialState.RUNNING]
        work = max(0.0, work - sum(map(self._costs.unrecorded, running)))
        if (
            0 < len(running) < self._workers and work < 2 * self._costs.usual_whole
        ):  # only the leaders are left to finish
            return min(work, max(map(self._rest, running)))
        idle_tail = TAIL_SHARE * self._survival.residual() * self._costs.usual_whole
        return work / self._workers + (1 - 1 / self._workers) * min(idle_tail, work)

    def _confirmation(self) -> tuple[float, float]:
        """Returns the time that `search.confirm` will still take, and the work that a budget keeps back for it."""
        state = self._state
        confirm = self._search.get("confirm")
        if not confirm:
            return 0.0, 0.0
        finalists = {trial.number: trial for trial in state.ranked(self._trials)[: confirm["top"]]}
        if baseline := state.baseline():
            finalists[baseline.number] = baseline
        trained = [trial.progress for trial in (*self._trials, *state.retrainings.values()) if trial.state.is_trained]
        seeds_of_a_trial = self._driver.settings["repeats"].get("seeds") or 1  # of which a retraining has one
        busy_for = [0.0] * self._workers
        not_begun = []
        for number, finalist in finalists.items():
            end = finalist.progress if finalist.state.is_trained else statistics.fmean(trained or [1.0])
            whole = self._costs.whole(finalist) / seeds_of_a_trial
            begun = [other for other in state.retrainings.values() if other.origin.confirms == number]
            for retraining in begun:
                if not retraining.state.is_finished:
                    rest = max(0.0, (end - retraining.progress) * whole - self._costs.unrecorded(retraining))
                    heapq.heapreplace(busy_for, busy_for[0] + rest)
            not_begun += [end * whole] * (confirm["seeds"] - len(begun))
        for seconds in not_begun:
            heapq.heapreplace(busy_for, busy_for[0] + seconds)
        leader = next(iter(finalists.values()))
        return max(busy_for), len(finalists) * confirm["seeds"] * self._costs.whole(leader) / seeds_of_a_trial


def forecast(state: RunState, seconds: float) -> Forecast:
    """Returns what is left of a search whose clock shows `seconds`. A target may end it sooner.

    Example:
        >>> forecast(state, state.seconds_at(time.time()))
        Forecast(progress=0.4, seconds_left=90.0)
    """
    if state.ending and state.ending.state is SearchState.COMPLETED:
        return Forecast(1.0, 0.0)
    trials = _telling_trials(state)
    if not state.drivers or not any(trial.seconds_held and own_progress(trial) > 0 for trial in trials):
        return Forecast()
    left = _Estimator(state, trials, seconds).seconds_left()
    if left == math.inf:
        return Forecast()
    return Forecast(seconds / (seconds + left), left)


def forecast_now(run: Run) -> Forecast:
    """Returns how far a run has come and, if it is running, how long it will still take."""
    if run.phase is SearchState.RUNNING:
        return forecast(run.state, run.state.seconds_at(time.time()))
    return Forecast(forecast(run.state, run.state.seconds).progress)
