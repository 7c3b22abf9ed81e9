"""The policy of one card: how many trials it runs, which ones fit, and which one has to yield."""

from __future__ import annotations

import math
import statistics
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tuner.cluster.packing.memory import LEAST_BYTES, MARGIN, MemoryModel
from tuner.cluster.packing.throughput import KEPT, Choice, ThroughputCurve, level_of

USABLE = 0.95  # of a card's memory
PACE_SECONDS = 0.4  # of training, that give one pace
LONG_SECONDS = 30  # a trial that lasts longer is worth a pause, and hides what a new worker's first steps cost
SETTLING_SECONDS = 2  # within which every worker has reported what it holds
NEIGHBOUR_SECONDS = 60  # for which memory that other processes have held is left to them


@dataclass(frozen=True)
class Load:
    """What a worker sees of its card as it reports. Memory is in bytes."""

    total: float
    used: float  # by every process on the card
    utilisation: float | None  # the share of the time in which any kernel ran
    peak: float | None  # of the worker's own attempt, where that can be told


@dataclass
class _Run:
    """An attempt on the card."""

    trial: int
    params: Mapping[str, Any]
    granted: float  # the bytes that were set aside for it
    began: float
    is_alone: bool  # it has to have the card to itself
    has_shared: bool = False  # another worker has held some of the card meanwhile
    was_tight: bool = False  # the card has been seen full meanwhile
    peak: float = 0
    early_peak: float = 0  # at its first pace, which is often before its first evaluation
    setup_seconds: float = 0
    has_pace: bool = False
    # What it has done since its last pace.
    work: float = 0
    work_seconds: float = 0
    seconds: float = 0
    trial_seconds: float = 0  # of all the card's trials meanwhile

    @property
    def growth(self) -> float:
        """The factor by which its peak has grown since its first pace."""
        return max(1, self.peak / self.early_peak) if self.early_peak else 1


class CardPolicy:
    """Takes what a card's workers report, and decides for them. Workers are known by keys, and times are in seconds.

    Args:
        memory: Predicts each config's memory.
        used_before: The bytes that were in use before the card's first worker started.
        now: The time at which it has started.

    Attributes:
        workers: The keys of the card's workers, and of those that are starting, with the attempts that each has had.
        limit: How many trials it may run at once.
        workers_wanted: How many workers it should have. Those above the limit start ahead of their need.
        most_workers: How many it has room for.
        knows_peaks: Whether a worker's own memory can be read.
    """

    def __init__(self, memory: MemoryModel, used_before: float, now: float) -> None:
        self.workers: Counter[int] = Counter()
        self.limit = self.workers_wanted = self.most_workers = 1
        self.knows_peaks = False
        self._memory = memory
        self._curve = ThroughputCurve()
        self._runs: dict[int, _Run] = {}  # by worker, with the oldest first
        self._residents: set[int] = set()  # the workers that hold memory even when idle, as a CUDA context is
        self._began = self._now = self._within_limit_at = now
        self._reasons: set[str] = set()  # that have been given for the limit
        self._total = 0.0
        self._first_overheads: deque[float] | None = deque(maxlen=KEPT)  # while the first worker is alone
        self._overhead = 0.0  # the bytes that a worker takes besides its trial's, such as its CUDA context
        self._readings: deque[tuple[float, float]] = deque()  # the latest of other processes' bytes, with their times
        self._settled: dict[int, float] = {}  # the same without noise, by the second
        self._neighbours = used_before  # the bytes that are left to other processes
        self._saturations: deque[float] = deque(maxlen=KEPT)  # numbers of trials that would keep the card busy
        self._growths: deque[float] = deque(maxlen=KEPT)  # of the peaks of ended runs

    # What happens on the card.

    def add_worker(self, key: int) -> None:
        """Counts a worker that has started, or is about to."""
        self.workers.setdefault(key, 0)

    def on_residence(self, key: int, *, is_resident: bool) -> None:
        """Notes whether a worker's process holds some of the card. It does not until it has touched the card."""
        (self._residents.add if is_resident else self._residents.discard)(key)
        for other, run in self._runs.items():
            run.has_shared |= len(self.occupants | {other}) > 1

    def remove_worker(self, key: int, now: float) -> None:
        """Forgets a worker that has closed or died."""
        self._pass_time(now)
        self.workers.pop(key, None)
        self._runs.pop(key, None)
        self._residents.discard(key)

    def begin(self, key: int, trial: int, params: Mapping[str, Any], now: float, *, is_alone: bool = False) -> None:
        """Notes that a worker has been given a trial. With `is_alone`, no other joins it."""
        self._pass_time(now)
        self.workers[key] += 1
        self._runs[key] = _Run(trial, params, self._memory.need(trial, params), now, is_alone)
        self.on_residence(key, is_resident=key in self._residents)

    def on_setup(self, key: int, seconds: float) -> None:
        """Takes the time that a worker's trial needed before it could train."""
        self._runs[key].setup_seconds = seconds

    def on_progress(self, key: int, work: float, seconds: float, now: float) -> None:
        """Takes what a worker's trial has trained, in any unit that all trials share, and the time that it took."""
        self._pass_time(now)
        run = self._runs[key]
        run.work += work
        run.work_seconds += seconds
        if run.work_seconds >= PACE_SECONDS:
            self._take_pace(key)

    def on_load(self, key: int, load: Load, now: float) -> None:
        """Takes a worker's reading, and divides the card's memory between the trials, the workers and other people."""
        self._pass_time(now)
        self._total = load.total
        self.knows_peaks |= load.peak is not None
        for other in self._runs.values():
            other.was_tight |= load.used > USABLE * load.total
        run = self._runs.get(key)
        if run and run.has_pace and load.utilisation:
            self._saturations.append(len(self._runs) / load.utilisation)
        if self.knows_peaks:
            if run and load.peak is not None:
                run.peak = load.peak
            self._divide(load.used - sum(other.peak for other in self._runs.values()), now)
        else:  # whatever has come since the card was taken counts as the trials' own, in equal parts
            self._neighbours = min(self._neighbours, load.used)
            if run:
                run.peak = max(run.peak, (load.used - self._neighbours) / len(self._runs))
        if run and run.has_pace:
            run.early_peak = run.early_peak or max(run.peak, LEAST_BYTES)
            self._memory.observe(run.trial, run.params, run.peak)

    def end(self, key: int, now: float, *, has_trained: bool) -> None:
        """Notes that a worker's attempt is over. `has_trained` says that it has trained to its end."""
        self._pass_time(now)
        run = self._runs[key]
        training = now - run.began - run.setup_seconds
        is_warm = self.workers[key] > 1 or training > LONG_SECONDS
        if not run.has_pace:
            if has_trained and not run.work and is_warm:  # it reports only its result
                run.work, run.work_seconds = 1, training
            self._take_pace(key)
        if has_trained or run.has_pace:
            self._memory.observe(run.trial, run.params, run.peak)
        if run.has_pace and is_warm and training > 0:
            self._curve.add_setup(run.setup_seconds / (training * self.speed(key)))
        if has_trained:
            self._growths.append(run.growth)
        del self._runs[key]
        self._first_overheads = None

    def release(self, key: int) -> None:
        """Lets others join a trial that has had the card to itself."""
        self._runs[key].is_alone = False

    # What follows from it.

    def decide(self, now: float, bounds: Mapping[str, float], usefulness: Callable[[int], float]) -> Choice | None:
        """Sets the numbers of trials and workers, and returns the limit with its reason if either is new.

        Args:
            now: The time.
            bounds: The most trials that something allows, by the words for it.
            usefulness: Gives what a trial is worth to the search among this many, where one alone is worth 1.
        """
        self._pass_time(now)
        bounds = dict(bounds)
        if self._total and (need := self._memory.seen_need(min)):
            bounds["the card's memory holds no more"] = self._room() / (self._overhead + need)
        tightest = min(bounds, key=bounds.__getitem__)
        most = self.most_workers = max(1, int(bounds[tightest]))
        choice = self._curve.choose(now - self._began, most, usefulness, self._saturation())
        if choice.trials >= most:
            choice = choice._replace(trials=most, reason=tightest)
        if choice.trials != self.limit:
            self._reasons.clear()
        self.limit = self.workers_wanted = choice.trials
        if self._curve.is_growing() and self._saturations:
            # A worker takes longer to start than a level takes to judge, so all that the card may need start at once.
            ahead = level_of(2 * self._saturation())
            while ahead > self.limit and ahead * usefulness(ahead) <= (ahead - 1) * usefulness(ahead - 1):
                ahead -= 1
            self.workers_wanted = max(self.limit, min(ahead, most))
        if choice.reason in self._reasons:
            return None
        self._reasons.add(choice.reason)
        return choice

    @property
    def running(self) -> int:
        """The number of attempts on the card."""
        return len(self._runs)

    @property
    def is_taken(self) -> bool:
        """Whether a trial has the card to itself."""
        return any(run.is_alone for run in self._runs.values())

    @property
    def occupants(self) -> set[int]:
        """The workers that hold some of the card."""
        return self._residents | self._runs.keys()

    def wants_worker(self) -> bool:
        """Returns whether another worker should start, which takes room for a usual trial in each that is free."""
        if len(self.workers) >= self.workers_wanted or self.is_taken:
            return False
        free = len(self.workers) + 1 - self.running
        return self._has_room(free * self._memory.seen_need(statistics.median_low), len(self.workers) + 1)

    def has_place(self) -> bool:
        """Returns whether the card may run one more trial, if that fits."""
        return self.running < self.limit and not self.is_taken

    def fits(self, key: int, trial: int, params: Mapping[str, Any], waited: float = 0) -> bool:
        """Returns whether a worker has the memory for a trial that has waited this long. On an empty card it has."""
        if not self.running:
            return True
        # Beside long trials, a lack of memory costs less than waiting until the config is sure to fit.
        need = self._memory.need(trial, params, deviations=2 if waited < LONG_SECONDS else 0)
        return self._has_room(need, len(self.occupants | {key}))

    def has_shared(self, key: int) -> bool:
        """Returns whether another worker has held some of the card during this one's attempt."""
        run = self._runs.get(key)
        return run is not None and run.has_shared

    def was_tight(self, key: int) -> bool:
        """Returns whether the card has been seen full during a worker's attempt."""
        return self._runs[key].was_tight

    def speed(self, key: int) -> float:
        """Returns the recent pace of a worker's trial, as a share of its pace alone."""
        return self._curve.speed(self._trials_beside(self._runs[key]), self._saturation())

    def greediest(self) -> int | None:
        """Returns the worker whose trial is furthest above the memory that was set aside for it, if any is."""
        excess = {
            key: run.peak - min(run.granted, MARGIN * run.early_peak or math.inf) for key, run in self._runs.items()
        }
        return max((key for key in excess if excess[key] > 0), key=excess.__getitem__, default=None)

    def must_yield(self, now: float) -> dict[int, str]:
        """Returns the workers whose trials should pause, with the reason."""
        self._pass_time(now)
        newest = list(reversed(self._runs))
        held = len(self.occupants) * self._overhead + sum(run.peak for run in self._runs.values())
        if self.running > 1 and held > self._room():
            return {self.greediest() or newest[0]: "its card is short of memory"}
        if now - self._within_limit_at > LONG_SECONDS:  # short trials make room by ending
            return dict.fromkeys(newest[: self.running - self.limit], "its card does better with fewer trials")
        return {}

    def _room(self) -> float:
        return USABLE * self._total - self._neighbours

    def _saturation(self) -> float:
        """Returns the number of trials that would keep the card busy, or 0 if that is not known."""
        return statistics.median(self._saturations or [0])

    def _has_room(self, need: float, workers: int) -> bool:
        """Returns whether these bytes fit beside all that the running trials are expected to take, and the workers."""
        runs = self._runs.values()
        growth = statistics.median_high(self._growths or [max((run.growth for run in runs), default=1)])
        taken = sum(max(MARGIN * run.peak, MARGIN * growth * run.early_peak or run.granted) for run in runs)
        return workers * self._overhead + taken + need <= self._room()

    def _pass_time(self, now: float) -> None:
        for run in self._runs.values():
            run.seconds += now - self._now
            run.trial_seconds += (now - self._now) * self.running
        if self.running <= self.limit:
            self._within_limit_at = now
        self._now = now

    def _trials_beside(self, run: _Run) -> float:
        """Returns the mean number of trials on the card since the run's last pace."""
        return max(1.0, run.trial_seconds / run.seconds) if run.seconds else self.running

    def _take_pace(self, key: int) -> None:
        run = self._runs[key]
        if run.work > 0 and run.work_seconds > 0:
            self._curve.add_pace(
                run.trial, run.work, run.work_seconds, self._trials_beside(run), self._now - self._began
            )
            run.has_pace = True
        run.work = run.work_seconds = run.seconds = run.trial_seconds = 0

    def _divide(self, rest: float, now: float) -> None:
        """Divides the bytes that no trial holds between the workers and other people."""
        rest = max(0, rest)
        if len(self.occupants) > 1:
            self._first_overheads = None
        if self._first_overheads is not None:
            self._first_overheads.append(max(0, rest - self._neighbours))
            self._overhead = statistics.median_low(self._first_overheads)
            return
        # Workers report in turn, so a single reading may lack memory that a trial has just taken.
        self._readings.append((now, rest))
        while self._readings[0][0] < now - SETTLING_SECONDS:
            self._readings.popleft()
        rest = statistics.median_low(reading for _, reading in self._readings)
        if self._overhead > rest > 0:  # a neighbour came while it was measured, and has left
            self._overhead = rest
        self._settled = {second: size for second, size in self._settled.items() if second > now - NEIGHBOUR_SECONDS}
        self._settled[int(now)] = max(0, rest - self._overhead * len(self.occupants))
        self._neighbours = max(self._settled.values())
