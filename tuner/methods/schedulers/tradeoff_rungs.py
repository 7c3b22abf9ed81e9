"""Rungs for an objective with conditions or further objectives."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tuner.methods.reference import Reference
from tuner.methods.schedulers.rungs import Place, Rungs
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord
from tuner.spec.settings.blocks import Search


class _Entries:
    """The trials at one rung, as arrays, so that placing one hardly takes longer as they grow."""

    def __init__(self, further_objectives: int) -> None:
        self._numbers = np.empty(0, dtype=int)
        self._columns = np.empty((2 + further_objectives, 0))  # for each trial: its value, its excess, and the rest
        self.excess: dict[int, float] = {}  # summed over the conditions that it breaks; 0 if none is known to

    def add(self, number: int, value: float, excess: float, further: Sequence[float]) -> None:
        """Enters a trial. A further objective that it lacks is NaN, and so is neither better nor worse than any."""
        self.excess[number] = excess
        self._numbers = np.append(self._numbers, number)
        self._columns = np.column_stack([self._columns, [value, excess, *further]])

    def remove(self, number: int) -> None:
        if self.excess.pop(number, None) is not None:
            self._columns = self._columns.compress(self._numbers != number, axis=1)
            self._numbers = self._numbers[self._numbers != number]

    def ahead_and_peers(self, number: int) -> tuple[int, int]:
        """Returns how many of the trial's peers are ahead of it, and how many peers it has."""
        is_peer = self._numbers != number
        own = self._columns[:, [is_peer.argmin()]]
        values, excesses = self._columns[:2]
        is_ahead = values > own[0]
        if self.excess[number]:
            is_ahead = (excesses < own[1]) | ((excesses == own[1]) & is_ahead)
        else:
            is_peer &= (excesses == 0) & ~(self._columns[2:] < own[2:]).any(axis=0)
        return int((is_ahead & is_peer).sum()), int(is_peer.sum())


class TradeoffRungs(Rungs):
    """Places a trial only among its peers: those that meet the conditions, and are as good in the further objectives.

    So a small model need only beat the models that are no larger, and no trial on a rung's Pareto front is behind.
    A trial that breaks a condition is behind all that break it by less (Deb 2000).
    """

    def __init__(self, state: RunState, search: Search, reference: Reference) -> None:
        super().__init__(state, search, reference)
        self._entries: dict[int, _Entries] = defaultdict(lambda: _Entries(len(state.tradeoffs.also)))  # by rung

    def update(self, trial: TrialRecord) -> None:
        super().update(trial)
        tradeoffs = self._state.tradeoffs
        climb = self._climbs[trial.number]
        for rung, value in climb.values.items():
            if trial.number in self._entries[rung].excess:
                continue
            metrics = trial.repeats[0].evaluations[climb.reached_at[rung]].metrics or {}
            excesses = [condition.excess(metrics) for condition in tradeoffs.unmet(metrics)]
            total = sum(max(excess, math.ulp(0)) for excess in excesses if excess is not None)
            further = tradeoffs.further_values(metrics) or [math.nan] * len(tradeoffs.also)
            self._entries[rung].add(trial.number, value, total, further)

    def _wipe(self, number: int) -> None:
        super()._wipe(number)
        for entries in self._entries.values():
            entries.remove(number)

    def place(self, trial: TrialRecord) -> Place:
        place = super().place(trial)
        entries = self._entries[place.rung]
        if trial.number not in entries.excess:
            return place._replace(better=0)
        ahead, peers = entries.ahead_and_peers(trial.number)
        if not peers:
            return place._replace(better=0)
        if self._is_stuck(trial, entries.excess[trial.number]) and not all(entries.excess.values()):
            return place._replace(better=place.entries - 1)
        return place._replace(better=math.ceil(ahead / peers * (place.entries - 1)))

    def _is_stuck(self, trial: TrialRecord, excess: float) -> bool:
        """Returns whether training has not brought the trial any nearer to meeting the conditions, as with a size."""
        reached = (entries.excess for entries in self._entries.values() if trial.number in entries.excess)
        first, *later = (excesses[trial.number] for excesses in reached)
        return bool(later) and excess >= first > 0
