"""What a budget and a timeout keep back for `search.confirm`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable

from tuner.record.confirmation import MAX_RESERVED_SHARE
from tuner.record.state import RunState
from tuner.record.trials import AttemptRecord, TrialRecord
from tuner.spec.settings.blocks import Settings

WholeCost = Callable[[TrialRecord, str], float]  # of a trial from its start to its end, in a unit


class Reserve:
    """Estimates what a round of confirmation costs.

    Attributes:
        planned: What a round takes of each limit, by the limit's key.
        left: What retrainings have not spent of that yet.
    """

    def __init__(self, settings: Settings, state: RunState) -> None:
        self.planned: dict[str, float] = {}
        self.left: dict[str, float] = {}
        self._search = settings.search
        self._folds = settings.repeats.folds or 1
        self._state = state
        self._leader: TrialRecord | None = None
        self._has_baseline = False

    @property
    def retrainings(self) -> int:
        """The number of retrainings in a round, unless the baseline is among the best."""
        confirm = self._search.confirm
        if confirm is None:
            return 0
        return (confirm.top + self._has_baseline) * confirm.seeds

    def observe(self, trial: TrialRecord, workers: int, whole_cost: WholeCost) -> None:
        """Takes note of a trial that is new or has changed."""
        if self._search.confirm is None:
            return
        self._has_baseline |= trial.may_be_baseline
        if self._state.rounds:
            # A new estimate could free a little of a limit, and so reopen a search that has been confirmed.
            self.planned = self._state.rounds[-1].reserved
        elif trial.progress:
            self._leader = min(self._leader or trial, trial, key=self._state.standing)
            self.planned = self._estimated_cost(self._leader, workers, whole_cost)
        spent = self._spent_on_retrainings()
        self.left = {limit: self.planned.get(limit, 0) - spent[limit] for limit in spent}

    def _estimated_cost(self, leader: TrialRecord, workers: int, whole_cost: WholeCost) -> dict[str, float]:
        """Returns what a round would take of each limit, if every finalist costs what the leader does."""
        share_of_trial = self._folds / len(leader.repeats)  # a retraining has every fold, but one seed
        cost = {}
        if budget := self._search.budget:
            one = share_of_trial * whole_cost(leader, budget.unit)
            cost["budget"] = min(self.retrainings * one, MAX_RESERVED_SHARE * budget.value)
        if (timeout := self._search.timeout) and leader.progress:
            one = share_of_trial * leader.seconds_held / leader.progress
            cost["timeout"] = min(math.ceil(self.retrainings / workers) * one, MAX_RESERVED_SHARE * timeout.value)
        return cost

    def _spent_on_retrainings(self) -> dict[str, float]:
        retrainings = self._state.retrainings.values()
        by_driver: dict[int, list[AttemptRecord]] = defaultdict(list)
        for retraining in retrainings:
            for attempt in retraining.attempts:
                by_driver[attempt.driver].append(attempt)
        spent = {"timeout": 0.0}
        for attempts in by_driver.values():
            spent["timeout"] += max(attempt.until for attempt in attempts) - min(attempt.since for attempt in attempts)
        if budget := self._search.budget:
            spent["budget"] = sum(retraining.spent(budget.unit) for retraining in retrainings)
        return spent
