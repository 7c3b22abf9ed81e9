"""Rungs for an objective with conditions or further objectives."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from tuner.record.state import RunState
from tuner.record.trials import TrialRecord
from tuner.search.reference import Reference
from tuner.search.schedulers.rungs import Place, Rungs
from tuner.spec.settings import Search


@dataclass(slots=True)
class _Entry:
    """A trial at a rung, with how it compares with the others there."""

    value: float
    further: tuple[float, ...] | None  # None if the evaluation lacked one
    excess: float  # summed over the conditions that it breaks; 0 if it is not known to break any
    peers: int = 0
    ahead: int = 0  # of the peers

    def meet(self, other: _Entry, step: int) -> None:
        """Counts another trial at the rung in, or with a step of -1 out again."""
        if self.excess:
            is_ahead = (other.excess, -other.value) < (self.excess, -self.value)
        elif other.excess or (self.further and other.further and any(map(float.__lt__, other.further, self.further))):
            return
        else:
            is_ahead = other.value > self.value
        self.peers += step
        self.ahead += step * is_ahead


class TradeoffRungs(Rungs):
    """Places a trial only among its peers: those that meet the conditions, and are as good in the further objectives.

    So a small model need only beat the models that are no larger, and no trial on a rung's Pareto front is behind.
    A trial that breaks a condition is behind all that break it by less (Deb 2000).
    """

    def __init__(self, state: RunState, search: Search, reference: Reference) -> None:
        super().__init__(state, search, reference)
        self._entries: dict[int, dict[int, _Entry]] = defaultdict(dict)  # by rung, and by trial

    def update(self, trial: TrialRecord) -> None:
        super().update(trial)
        climb = self._climbs[trial.number]
        for rung, value in climb.values.items():
            entries = self._entries[rung]
            if trial.number not in entries:
                entry = self._entry(trial, value, climb.reached_at[rung])
                for other in entries.values():
                    other.meet(entry, 1)
                    entry.meet(other, 1)
                entries[trial.number] = entry

    def _wipe(self, number: int) -> None:
        super()._wipe(number)
        for entries in self._entries.values():
            if wiped := entries.pop(number, None):
                for other in entries.values():
                    other.meet(wiped, -1)

    def place(self, trial: TrialRecord) -> Place:
        place = super().place(trial)
        entries = self._entries[place.rung]
        entry = entries.get(trial.number)
        if entry is None or not entry.peers:
            return replace(place, better=0)
        if entry.excess and self._is_stuck(trial, entry) and not all(other.excess for other in entries.values()):
            return replace(place, better=place.count - 1)
        return replace(place, better=math.ceil(entry.ahead / entry.peers * (place.count - 1)))

    def _is_stuck(self, trial: TrialRecord, entry: _Entry) -> bool:
        """Returns whether training has not brought the trial any nearer to meeting the conditions, as with a size."""
        first, *later = (entries[trial.number] for entries in self._entries.values() if trial.number in entries)
        return bool(later) and entry.excess >= first.excess > 0

    def _entry(self, trial: TrialRecord, value: float, evaluation: int) -> _Entry:
        tradeoffs = self._state.tradeoffs
        metrics = trial.repeats[0].evaluations[evaluation].metrics or {}
        excesses = [condition.excess(metrics) for condition in tradeoffs.unmet(metrics)]
        excess = sum(max(each, math.ulp(0)) for each in excesses if each is not None)
        further = tradeoffs.further_values(metrics)
        return _Entry(value, further and tuple(map(float, further)), excess)
