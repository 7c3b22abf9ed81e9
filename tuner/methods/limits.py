"""The four limits of a search, and what is left of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable

from tuner.core.states import TrialState
from tuner.methods.reserve import Reserve
from tuner.record.state import RunState
from tuner.record.text import counted
from tuner.record.trials import TrialRecord
from tuner.spec.settings.amounts import ROUNDING, Amount, parse_length
from tuner.spec.settings.blocks import Search

# The end of a budget goes to the leaders: enough for this many whole trainings, but no more than this share of it.
ENDGAME_TRAININGS = 2.0
ENDGAME_SHARE = 0.2
TIME_MARGIN = 1.2  # on estimates by the clock


class Limits:
    """Tracks `trials`, `budget`, `timeout` and `target`, and estimates what trials will still cost.

    Args:
        search: The `search` block.
        state: The run.
        clock: Gives the time, real or simulated.
        reserve: What the budget and the timeout keep back for `search.confirm`.
    """

    def __init__(self, search: Search, state: RunState, clock: Callable[[], float], reserve: Reserve) -> None:
        self.search = search
        self.state = state
        self._clock = clock
        self.is_on_target = False
        self.reserve = reserve
        self._latest: TrialRecord | None = None  # what it cost stands in for trials that have not reported

    def observe(self, trial: TrialRecord, workers: int) -> None:
        """Takes note of a trial that is new or has changed."""
        self.reserve.observe(trial, workers, self.whole_cost)
        if trial.is_retraining:
            return
        if trial.repeats[0].evaluations and (self._latest is None or trial.number > self._latest.number):
            self._latest = trial
        target = self.search.target
        score = trial.score
        if target is None or score is None or trial.has_provisional_scores:
            return
        if self.state.has_whole_score(trial) and not self.state.unmet(trial):
            self.is_on_target |= self.state.objective.reaches(score, target)

    @property
    def seconds_left(self) -> float:
        timeout = self.search.timeout
        if not timeout:
            return math.inf
        return timeout.value - self.reserve.left.get("timeout", 0) - self.state.seconds_at(self._clock())

    @property
    def budget_left(self) -> float:
        budget = self.search.budget
        if not budget:
            return math.inf
        return budget.value - self.reserve.left.get("budget", 0) - self.state.spent[budget.unit]

    @property
    def trials_left(self) -> float:
        if not self.search.trials:
            return math.inf
        return self.search.trials + self.state.added - len(self.state.trials)

    def reason_to_stop_now(self) -> str | None:
        """Returns why even the running trials have to pause, if they do."""
        if self.state.is_stopping:
            return "was stopped by `tuner stop`"
        if self.is_on_target:
            return f"reached the target of {self.search.target:g}"
        if self.seconds_left <= 0:
            return f"reached the timeout of {self.search.timeout}"
        return None

    def _setting(self, trial: TrialRecord, key: str) -> Amount:
        return parse_length(trial.origin.loop[key])

    def _interval(self, trial: TrialRecord, unit: str) -> float:
        """Returns what the trial will spend before its next evaluation."""
        if (every := self._setting(trial, "evaluate_every")).unit == unit:
            return min(every.value, self.still_needs(trial, unit) or every.value)
        known = trial if trial.repeats[0].evaluations else self._latest
        if known is None or not known.scores:
            return 0
        return known.spent(unit) / len(known.scores)

    def has_budget_beside(self, training: Iterable[TrialRecord]) -> bool:
        """Returns whether any budget is left once these trials have reached their next evaluations."""
        if not (budget := self.search.budget):
            return True
        return self.budget_left - sum(self._interval(trial, budget.unit) for trial in training) > ROUNDING

    def whole_cost(self, trial: TrialRecord, unit: str) -> float:
        """Returns what the trial costs from its start to its end."""
        if (length := self._setting(trial, "length")).unit == unit and not length.is_unlimited:
            return length.value * len(trial.repeats)
        known = trial if trial.progress else self._latest
        if known is None or not known.progress:
            return 0
        return known.spent(unit) / known.progress

    def still_needs(self, trial: TrialRecord, unit: str) -> float:
        """Returns what the rest of the trial costs."""
        if trial.was_cleaned:
            return self.whole_cost(trial, unit)
        unfinished = sum(1 - repeat.at.fraction for repeat in trial.repeats if not repeat.ended)
        return self.whole_cost(trial, unit) * unfinished / len(trial.repeats)

    def can_finish(self, trial: TrialRecord, spare_evaluations: int = 0) -> bool:
        """Returns whether the budget pays for the rest of the trial, and for this many evaluations' training too."""
        if not (budget := self.search.budget):
            return True
        spare = spare_evaluations * self._interval(trial, budget.unit)
        return self.still_needs(trial, budget.unit) + spare <= self.budget_left + ROUNDING

    def seconds_to_finish(self, trial: TrialRecord) -> float:
        """Returns the time that the rest of the trial takes, with evaluations and saving."""
        if not trial.progress:
            return 0
        rest = 1 if trial.was_cleaned else 1 - trial.progress
        return TIME_MARGIN * trial.seconds_held * rest / trial.progress

    def is_endgame(self, leader: TrialRecord | None, workers: int) -> bool:
        """Returns whether what is left should go to finishing the leaders instead of starting others."""
        if leader is None:
            return False
        if budget := self.search.budget:
            whole = self.whole_cost(leader, budget.unit)
            interval = self._interval(leader, budget.unit)
            least = whole + workers * interval
            has_rungs = interval < whole  # a trial with a single evaluation is never left half done
            wanted = min(ENDGAME_TRAININGS * whole, ENDGAME_SHARE * budget.value)
            if has_rungs and self.budget_left <= max(least, wanted):
                return True
        if not self.search.timeout or not leader.progress:
            return False
        whole_seconds = TIME_MARGIN * leader.seconds_held / leader.progress
        timeout = self.search.timeout.value
        if whole_seconds >= 0.9 * timeout:  # a whole training hardly fits, so the search and the leaders get half each
            return self.seconds_left <= timeout / 2
        return self.seconds_left <= whole_seconds

    def affordable(self, ranked: Collection[TrialRecord], leader: TrialRecord | None, workers: int) -> set[int]:
        """Returns the first of `ranked` that can all be trained to their end, and the leader in any case."""
        chosen: set[int] = set()
        left = self.budget_left
        # If not even the leader can finish in time, the other workers may as well train its rivals.
        is_hopeless = leader is not None and self.seconds_to_finish(leader) > self.seconds_left
        for trial in ranked:
            need = self.still_needs(trial, self.search.budget.unit) if self.search.budget else 0
            if is_hopeless:
                has_time = len(chosen) < workers
            else:
                has_time = not self.search.timeout or self.seconds_to_finish(trial) <= self.seconds_left
            if (has_time and need <= left + ROUNDING) or trial is leader:
                chosen.add(trial.number)
                left -= need
        return chosen

    def shares_used(self) -> dict[str, float]:
        """Returns the share of each limit that is used up, by its key."""
        search = self.search
        shares = {}
        if search.trials:
            shares["trials"] = (len(self.state.trials) - self.state.counts[TrialState.RUNNING] / 2) / search.trials
        if search.budget:
            shares["budget"] = 1 - self.budget_left / search.budget.value
        if search.timeout:
            shares["timeout"] = 1 - self.seconds_left / search.timeout.value
        return shares

    def share_used(self) -> float | None:
        """Returns how far the search is by its nearest limit, or None if it has only a target."""
        shares = self.shares_used()
        if self.search.method == "pbt" and (progress := self.state.population_progress()):
            shares["population"] = progress / self.search.population
        if not shares:
            return None
        return min(1.0, max(shares.values()))

    def nearest(self) -> str:
        """Returns the limit that ended the search. `auto` may leave a remainder too small to finish a trial."""
        shares = self.shares_used()
        if self.trials_left <= 0 and shares.get("budget", 0) < 1:
            return f"the limit of {counted(len(self.state.trials), 'trial')}"
        limit = max(shares.keys() - {"trials"}, key=shares.__getitem__)
        return f"the {limit} of {getattr(self.search, limit)}"
