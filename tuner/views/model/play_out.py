"""Plays the rest of a search's trials out on its workers, to learn how long they will take.

Work that is shared out evenly says little here: a small search spends much of its time on its last few promotions,
while most workers are idle. Scores that are still to come are not known, so a play-out draws each trial's place at a
rung, and applies the scheduler's own rules to that.
"""

from __future__ import annotations

import heapq
import itertools
import random
import statistics
from bisect import insort
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tuner.core.states import Cause, TrialState
from tuner.methods.reference import Reference
from tuner.methods.schedulers.rungs import Place, Rungs
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord
from tuner.spec.settings.amounts import ROUNDING, parse_amount
from tuner.spec.settings.blocks import Halving, Search
from tuner.views.model.trial_costs import Costs, Survival

MAX_PLAY_OUTS = 21
MIN_PLAY_OUTS = 3
MAX_PLAYED_TRIALS = 1000  # over all play-outs. The more trials there are, the less one play-out differs from the next
# These were chosen on the development tasks of scripts/search_benchmark/time_left.py.
RANK_NOISE = 0.3  # by which a trial's place changes from one rung to the next, as a share of the trials there
CHANCE_OF_SPARING = 0.5  # that the first finished curves will not allow all who trail at a rung to be pruned
MAX_SPARED = 0.8  # the share of a rung's trials that is then spared lies between none and this


@dataclass(slots=True, eq=False)
class _Trial:
    """A trial in a play-out."""

    progress: float = 0.0
    pace: float | None = None  # the seconds of a whole training, if it has shown them
    rung: int = 0  # the highest that it has reached
    better: int = 0  # how many are ahead of it there
    is_protected: bool = False
    is_spared: bool | None = None  # from pruning at its rung, if the record says
    end: float = 1.0  # the progress at which it will plateau, crash or complete


@dataclass(slots=True)
class _Rung:
    """A rung in a play-out."""

    progress: float
    entries: int
    counts: bool
    share_spared: float | None  # None until a finished curve shows it
    paused: list[_Trial] = field(default_factory=list)  # with the best first


class _Running(NamedTuple):
    trial: _Trial
    head_start: float  # the seconds of its next stretch that have passed; negative while it is being set up


def _read_rungs(state: RunState, trials: Sequence[TrialRecord]) -> Rungs | None:
    """Returns the rungs as a scheduler would have them after these trials, or None without halving."""
    search = state.drivers[-1].settings["search"]
    if not (halving := search["halving"]):
        return None
    first, last = (parse_amount(halving[key]) if halving.get(key) else None for key in ("first", "last"))
    # Nothing is validated, since another release may have written the settings.
    halving = Halving.model_construct(first=first, last=last, factor=halving["factor"])
    search = Search.model_construct(method=search["method"], trials=search["trials"], halving=halving)
    if state.tradeoffs:
        from tuner.methods.schedulers.tradeoff_rungs import TradeoffRungs  # it needs NumPy

        rungs: Rungs = TradeoffRungs(state, search, Reference(state))
    else:
        rungs = Rungs(state, search, Reference(state))
    for trial in trials:
        rungs.reference.observe(trial)
        rungs.update(trial)
    return rungs


def _is_at_a_rung(trial: TrialRecord) -> bool:
    return trial.state is TrialState.PAUSED and trial.cause is Cause.RUNG


class Position:
    """Where a search stands, from which each play-out starts.

    Args:
        state: The run's record.
        trials: Those of its trials to go by, among which are all that are unfinished.
        costs: What they have cost.
        workers: How many trials run at once.
    """

    def __init__(self, state: RunState, trials: Sequence[TrialRecord], costs: Costs, workers: int) -> None:
        driver = state.drivers[-1]
        rungs = _read_rungs(state, trials)
        self.workers = workers
        self.overhead = costs.overhead
        self.paces = [costs.whole(trial) - costs.overhead for trial in trials if trial.number in costs.paces]
        self.factor = rungs.factor if rungs else 1.0
        can_pause = not driver.has_own_loop or any(map(_is_at_a_rung, trials))
        self.pauses = bool(rungs) and driver.settings["search"]["method"] == "auto" and can_pause
        self.knows_schedule = bool(rungs and any(map(rungs.reference.knows_schedule, trials)))
        self.rungs = self._rungs_of(rungs, trials) if rungs else {}

        def has_stopped_by_itself(trial: TrialRecord) -> bool:
            is_halved = rungs and trial.state is TrialState.PRUNED and not trial.repeats[0].ended
            return trial.state.is_finished and not is_halved

        protected = rungs.reference.protected() if rungs else set()
        self.survival = Survival([trial for trial in trials if trial.number not in protected], has_stopped_by_itself)
        self.running: list[_Running] = []
        self.waiting: list[_Trial] = []  # for nothing but a worker
        for trial in trials:
            if trial.state.is_finished:
                continue
            played = _Trial(trial.progress, is_protected=trial.number in protected)
            if trial.number in costs.paces:
                played.pace = costs.whole(trial) - costs.overhead
            if rungs:
                played.rung, played.better, _, _ = rungs.place(trial)
                if rungs.reference.shapes:
                    played.is_spared = not rungs.judges(trial, is_final=True)
            if trial.state is TrialState.RUNNING:
                setup_left = max(0.0, costs.overhead - trial.attempts[-1].seconds)
                self.running.append(_Running(played, costs.unrecorded(trial) - setup_left))
            elif self.pauses and _is_at_a_rung(trial) and played.rung in self.rungs and not played.is_protected:
                insort(self.rungs[played.rung].paused, played, key=lambda other: other.better)
            else:
                self.waiting.append(played)

    @staticmethod
    def _rungs_of(rungs: Rungs, trials: Sequence[TrialRecord]) -> dict[int, _Rung]:
        furthest = max(trials, key=lambda trial: trial.repeats[0].at.fraction)
        found = {}
        for number, share in rungs.on_the_way_of(furthest).items():
            entries = rungs.entries(number)
            was_skipped = not entries and share < furthest.repeats[0].at.fraction
            is_in_warmup = was_skipped or share <= rungs.reference.warmup_end
            counts = rungs.counts(number) and not is_in_warmup
            found[number] = _Rung(share / len(furthest.repeats), entries, counts, rungs.share_spared(number))
        return found

    def seconds_left(self, new_trials: int) -> float:
        """Returns the median time until the unfinished trials and this many new ones are done."""
        size = new_trials + len(self.running) + len(self.waiting) + sum(len(r.paused) for r in self.rungs.values())
        count = max(MIN_PLAY_OUTS, min(MAX_PLAY_OUTS, MAX_PLAYED_TRIALS // max(1, size)))
        # With fixed seeds, every view gives the same estimate for the same record.
        return statistics.median(_PlayOut(self, new_trials, random.Random(seed)).seconds() for seed in range(count))


class _PlayOut:
    """One way in which the search may go on."""

    def __init__(self, position: Position, new_trials: int, rng: random.Random) -> None:
        self._position = position
        self._new_trials = new_trials
        self._rng = rng
        self._now = 0.0
        self._turns = itertools.count()  # break ties
        self._stops: list[tuple[float, int, _Trial]] = []  # a heap of the running trials, by when each next stops
        self._knows_schedule = position.knows_schedule
        self._waiting = deque(map(self._drawn, position.waiting))
        self._rungs = {
            number: replace(rung, paused=list(map(self._drawn, rung.paused))) for number, rung in position.rungs.items()
        }
        for trial, head_start in position.running:
            self._train(self._drawn(trial), head_start)

    def seconds(self) -> float:
        """Plays until no trial is left to train, and returns the time that took."""
        while True:
            while len(self._stops) < self._position.workers and (trial := self._next_trial()):
                self._train(trial, head_start=-self._position.overhead)
            if not self._stops:
                return self._now
            self._now, _, trial = heapq.heappop(self._stops)
            if trial.progress < trial.end:
                self._reach_rung(trial)
            elif trial.end == 1:
                self._learn_from_a_finished_curve()

    def _drawn(self, trial: _Trial) -> _Trial:
        """Returns a copy of a trial, with a draw for what is not known of it."""
        pace = trial.pace or self._rng.choice(self._position.paces)
        end = 1.0 if trial.is_protected else self._position.survival.draw_end(trial.progress, self._rng)
        return _Trial(trial.progress, pace, trial.rung, trial.better, trial.is_protected, trial.is_spared, end)

    def _train(self, trial: _Trial, head_start: float = 0.0) -> None:
        """Moves a trial on to its next rung, or to its end."""
        assert trial.pace is not None
        start = trial.progress
        trial.progress = trial.end
        for number, rung in self._rungs.items():
            if number > trial.rung and start - ROUNDING <= rung.progress < trial.end:
                trial.rung, trial.progress = number, rung.progress
                break
        seconds = max(0.0, (trial.progress - start) * trial.pace - head_start)
        heapq.heappush(self._stops, (self._now + seconds, next(self._turns), trial))

    def _reach_rung(self, trial: _Trial) -> None:
        rung = self._rungs[trial.rung]
        rung.entries += 1
        if trial.rung == next(iter(self._rungs)):
            rank = self._rng.random()
        else:
            rank = abs(self._rng.gauss(min(1, (trial.better + 0.5) / rung.entries), RANK_NOISE))
        trial.better = min(int(rank * rung.entries), rung.entries - 1)
        trial.is_spared = None
        for other in rung.paused:
            other.better += other.better >= trial.better
        if self._passes(trial):
            self._train(trial)
        elif self._position.pauses:
            insort(rung.paused, trial, key=lambda other: other.better)

    def _learn_from_a_finished_curve(self) -> None:
        self._knows_schedule = True
        for rung in self._rungs.values():
            if rung.share_spared is None:
                rung.share_spared = self._rng.uniform(0, MAX_SPARED) * (self._rng.random() < CHANCE_OF_SPARING)

    def _place(self, trial: _Trial) -> Place:
        return Place(trial.rung, trial.better, 0, self._rungs[trial.rung].entries)

    def _is_spared(self, trial: _Trial) -> bool:
        """Returns whether the evidence is too thin for a trial that trails to be given up for good."""
        if trial.is_spared is not None:
            return trial.is_spared
        rung = self._rungs[trial.rung]
        if rung.share_spared is None:
            return not self._knows_schedule and not self._position.pauses
        return trial.better + 0.5 < rung.share_spared * rung.entries

    def _passes(self, trial: _Trial) -> bool:
        """Returns whether a trial may go on from its rung, even if more rivals are to come."""
        if trial.is_protected or not self._rungs[trial.rung].counts:
            return True
        if self._position.pauses:
            return self._place(trial).earns_promotion(self._position.factor)
        return self._place(trial).makes_the_cut(self._position.factor) or self._is_spared(trial)

    def _passes_at_last(self, trial: _Trial) -> bool:
        """Returns whether a paused trial may go on once no more rivals are to come."""
        if not self._rungs[trial.rung].counts:
            return True
        return self._place(trial).earns_last_promotion(self._position.factor) or self._is_spared(trial)

    def _next_trial(self) -> _Trial | None:
        """Takes the trial that a free worker gets, if any."""
        if self._waiting:
            return self._waiting.popleft()
        due: list[_Trial] = []
        for rung in self._rungs.values():
            if self._new_trials:
                due += filter(self._passes, rung.paused[:1])
            else:
                due += itertools.islice(filter(self._passes_at_last, rung.paused), 1)
        if due:
            trial = min(due, key=lambda trial: self._place(trial).priority)
            self._rungs[trial.rung].paused.remove(trial)
            return trial
        if self._new_trials:
            self._new_trials -= 1
            return self._drawn(_Trial())
        return None
