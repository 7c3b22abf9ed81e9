"""Plays a search on simulated cards. The dispatcher, the packer, the policy and the planner are the real ones.

A card has memory, a throughput curve, noise and a neighbour. Workers take time to start, and are placed as Ray would.
"""

import math
import random
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from types import SimpleNamespace
from unittest import mock

from tests.search.simulated import search_file
from tuner.cluster.pool import dispatcher, retries, worker_pool
from tuner.cluster.pool.packer import Packer
from tuner.cluster.pool.share import Share, card_name
from tuner.core.cards import Card, CardReading
from tuner.core.decisions import Outcome
from tuner.core.files import SavedFile, trial_folder
from tuner.core.progress import Progress
from tuner.core.states import AttemptKind, Cause, TrialState
from tuner.core.usage import Usage
from tuner.engine.loop import DriverLoop
from tuner.engine.mailbox import WorkerReport
from tuner.planning.messages import SetUp, Trained
from tuner.planning.planner import Planner
from tuner.planning.resume_compatibility import driver_event
from tuner.record.events import CheckpointSaved, Evaluated, FinalEvaluated
from tuner.record.state import RunState
from tuner.spec.search_file import load_search

GB = 10**9
CONTEXT = 0.6 * GB
EPOCHS = 3
OUT_OF_MEMORY = Outcome(TrialState.FAILED, "CUDA out of memory", Cause.OUT_OF_MEMORY, may_be_workers_fault=True)
DIVERGED = Outcome(TrialState.DIVERGED, "loss was nan")


@dataclass
class World:
    """The cluster and the workload."""

    curve: Callable[[int], float] = lambda trials: min(trials, 4)  # a card's throughput, where one trial has 1
    seconds: float = 5  # that a usual trial trains alone
    spread: float = 0  # of the logarithm of that, between configs
    noise: float = 0.1  # of the logarithm of a pace, between moments
    setup: float = 0
    memory: Callable[[dict, float], float] = lambda config, fraction: GB
    neighbour: Callable[[float], float] = lambda now: 0  # the bytes that it wants on each card
    total: float = 80 * GB
    host: float = 1000 * GB  # of which a worker takes 2
    nodes: dict = field(default_factory=lambda: {"node": {"CPU": 16, "GPU": 1}})
    start_seconds: float = 5
    step: float = 0.5
    knows_peaks: bool = True
    has_nvml: bool = True
    final_memory: float = 0  # that a final evaluation takes
    is_silent: bool = False  # trials report only their result
    touches: str = "start"  # when a worker takes its context: at its "start", its first "trial", or "never"
    lack: Outcome = OUT_OF_MEMORY  # how a trial ends that runs out of memory
    diverges: Callable[[dict], bool] = lambda config: False
    is_exclusive: bool = False  # a card takes only one process


@dataclass
class Worker:
    card: str
    share: Share
    ready_at: float
    pid: int
    has_started: bool = False
    has_context = False
    attempt = None
    held = 0

    def start(self, attempt, report_seconds):
        self.attempt = attempt
        self.decision = None
        self.peak = self.waited = 0
        self.at = attempt.checkpoint_at if attempt else None

    def tell(self, decision):
        self.decision = decision

    def kill(self):
        pass


class Simulation:
    """A search on a world. With `fixed`, each card holds that many trials instead."""

    def __init__(self, folder, world, seed=0, fixed=None, is_function=False, **blocks):
        search = {"method": "random", "trials": 100_000, "halving": False, "seed": seed} | blocks.pop("search", {})
        space = {"allocate|width": [1, 2, 4, 8], "allocate|lr": {"loguniform": [1e-4, 1e-1]}}
        loop = {"length": f"{EPOCHS} epochs", "final": "none"} | blocks.pop("loop", {})
        file = search_file(folder, base={"width": 2, "lr": 0.01}, space=space, search=search, loop=loop, **blocks)
        spec = load_search(file, open_task=False)
        self.world = world
        self.best = max(map(world.curve, range(1, 17)))  # the throughput of the best fixed packing
        self.now = 0.0
        self.state = RunState()
        self.state.apply(driver_event(spec))
        self.planner = Planner(spec, self.state, self.state.apply, lambda: self.now)
        self.pool = worker_pool.WorkerPool(Share(1, 1 / (fixed or 1)), dict(world.nodes))
        self.warnings = []
        packer = None if fixed else Packer(spec, self.pool, self.planner, self.warnings.append, lambda: self.now)
        if packer:
            packer._endings._is_own_loop = not is_function
        nodes = mock.Mock(is_hopeless=lambda: False, check=lambda: None)
        self.nodes = nodes
        with self._clock():
            loop = DriverLoop(self.planner, cards=SimpleNamespace(on_report=_ignore, on_attempt_ended=_ignore))
            self.dispatcher = dispatcher.Dispatcher(loop, self.pool, nodes, _ignore, _ignore, packer)
        self.workers = {}  # by the key of the slot
        self.work = 0.0  # in seconds of training alone
        self.history = []  # the time, and the trials on each card
        self.out_of_memory = []  # the trial, and the workers that were on its card
        self.paused = []  # the trials that were told to
        self.shortfall = 0  # the most memory that a neighbour could not get
        self.started = 0
        self._seed = seed
        self._random = random.Random(seed)
        self._keys = count()

    @contextmanager
    def _clock(self):
        clock = SimpleNamespace(monotonic=lambda: self.now)
        with ExitStack() as patches:
            for module in (dispatcher, retries, worker_pool):
                patches.enter_context(mock.patch.object(module, "time", clock))
            yield

    def run(self, seconds):
        """Plays on for this long, or to the search's end."""
        until = self.now + seconds
        with self._clock():
            while self.now < until and self.planner.has_work():
                self._step()
        return self

    def kill(self, key, error="The actor died"):
        with self._clock():
            del self.workers[key]
            self.dispatcher.on_error(key, error)

    def seconds_of(self, trial):
        """Returns the time that a trial trains alone."""
        return self.world.seconds * math.exp(self.world.spread * _deviation(self._seed, trial))

    def most_trials(self, since=0):
        return max(max(trials.values(), default=0) for now, trials in self.history if now >= since)

    def usual_trials(self, since=0):
        counts = Counter(max(trials.values(), default=0) for now, trials in self.history if now >= since)
        return counts.most_common(1)[0][0]

    def _on(self, card):
        return [worker for worker in self.workers.values() if worker.card == card and worker.has_started]

    def _used(self, card):
        ours = sum(CONTEXT * worker.has_context + worker.held for worker in self._on(card))
        wanted = self.world.neighbour(self.now)
        self.shortfall = max(self.shortfall, ours + wanted - self.world.total)
        return min(ours + wanted, self.world.total)

    def _place(self, share):
        for node, has in self.pool.nodes.items():
            there = [worker for worker in self.workers.values() if worker.card.startswith(f"{node}/")]
            for card in (card_name(node, str(index)) for index in range(has["GPU"])):
                taken = sum(worker.share.gpu for worker in there if worker.card == card)
                if len(there) < has["CPU"] and (card == share.card if share.card else taken + share.gpu < 1.001):
                    return card
        return None

    def _step(self):
        while self.dispatcher.open_slot(str(next(self._keys))):
            pass
        for key, slot in self.pool.slots.items():
            if key not in self.workers and (card := self._place(slot.share)):
                self.started += 1
                delay = self.world.start_seconds * self._random.uniform(1, 1.3)
                self.workers[key] = Worker(card, slot.share, self.now + delay, int(key))
        self.now += self.world.step
        busy = [worker for worker in self.workers.values() if worker.attempt]
        self.history.append((self.now, Counter(worker.card for worker in busy)))
        training = Counter(worker.card for worker in busy if worker.waited >= self.world.setup)
        for key, worker in list(self.workers.items()):
            if worker.has_started:
                report = self._train(worker, training[worker.card]) if worker.attempt else WorkerReport()
                stays = self.dispatcher.on_report(key, self._with_readings(worker, report))
            elif worker.ready_at <= self.now:
                stays = self.dispatcher.on_start(key, worker, self._first_report(worker))
            else:
                continue
            if not stays:
                del self.workers[key]
        self.dispatcher.tick()

    def _first_report(self, worker):
        before = self._reading(worker)
        if self.world.is_exclusive and self._on(worker.card):
            return WorkerReport(startup_error="the device is busy", nodes=["node"])
        worker.has_started = True
        worker.has_context = self.world.touches == "start"
        return self._with_readings(worker, WorkerReport(cards=[before]))

    def _reading(self, worker):
        card = Card("host", 0, worker.card)
        if not self.world.has_nvml:
            return CardReading(card)
        used = self._used(worker.card)
        trials = sum(other.held > 0 for other in self._on(worker.card))
        utilisation = self.world.curve(trials) / self.best if trials else 0
        return CardReading(card, utilisation=utilisation, used_bytes=used, free_bytes=self.world.total - used)

    def _with_readings(self, worker, report):
        report.cards.append(self._reading(worker))
        report.is_resident = worker.has_context
        report.host_memory = 2 * GB, self.world.host - 2 * GB * len(self.workers)
        if report.outcome:
            worker.held = 0
            worker.attempt = None
        return report

    def _final(self, worker):
        if self.world.final_memory - worker.held > self.world.total - self._used(worker.card):
            self.out_of_memory.append((worker.attempt.number, len(self._on(worker.card))))
            return FinalEvaluated(trial=worker.attempt.number, repeat=0, metrics=None, error=OUT_OF_MEMORY.reason)
        return FinalEvaluated(trial=worker.attempt.number, repeat=0, metrics={})

    def _end_badly(self, worker, outcome):
        report = WorkerReport(outcome=replace(outcome, at=worker.at))
        if outcome.state is TrialState.DIVERGED:
            ids = {"trial": worker.attempt.number, "repeat": 0, "at": worker.at}
            report.messages.append(Evaluated(**ids, metrics={}, score=None, is_returned=True))
        return report

    def _train(self, worker, trials):
        world, attempt, before = self.world, worker.attempt, worker.at
        worker.has_context = world.touches != "never"
        if attempt.kind is AttemptKind.FINAL:
            return WorkerReport([self._final(worker)], outcome=Outcome(TrialState.COMPLETED))
        if worker.waited < world.setup:
            worker.waited += world.step
            return WorkerReport([SetUp(world.setup)] if worker.waited >= world.setup else [])
        needed = world.memory(attempt.config, before.fraction)
        if needed - worker.held > world.total - self._used(worker.card):
            self.out_of_memory.append((attempt.number, len(self._on(worker.card))))
            return self._end_badly(worker, world.lack)
        if before.fraction > 0.5 and world.diverges(attempt.config):
            return self._end_badly(worker, DIVERGED)
        worker.held = worker.peak = max(worker.peak, needed)
        trials = max(1, trials)
        noise = math.exp(self._random.gauss(-(world.noise**2) / 2, world.noise))
        pace = world.curve(trials) / trials * noise / self.seconds_of(attempt.number)
        seconds = min(world.step, (1 - before.fraction) / pace)
        fraction = 1.0 if seconds < world.step else before.fraction + pace * seconds
        # A real worker starts its next trial at once, so the rest of the step is not lost.
        self.work += pace * world.step * self.seconds_of(attempt.number)
        at = worker.at = Progress(fraction * 1000, 0, fraction * EPOCHS, before.seconds + seconds, fraction)
        report = WorkerReport(usage=Usage(worker.peak if world.knows_peaks else None))
        if not world.is_silent:
            report.at = at
            report.stride = at.epochs - before.epochs, seconds
        weights = SavedFile(f"{trial_folder(attempt.number)}/{attempt.id}", size=0) if world.final_memory else None
        ids = {"trial": attempt.number, "repeat": 0, "at": at}
        if at.is_complete or (int(at.epochs) > int(before.epochs) and not world.is_silent):
            report.messages.append(Evaluated(**ids, metrics={}, score=attempt.config["lr"], weights=weights))
        if at.is_complete:
            report.outcome = Outcome(TrialState.COMPLETED, at=at)
            if world.final_memory:
                report.messages += [Trained(report.outcome), self._final(worker)]
        elif worker.decision:
            self.paused.append(attempt.number)
            report.messages.append(
                CheckpointSaved(**ids, file=SavedFile(f"{trial_folder(attempt.number)}/{attempt.id}", size=0))
            )
            report.outcome = worker.decision.outcome(at)
        return report


@cache
def _deviation(seed, trial):
    return random.Random(f"{seed} {trial}").gauss()


def _ignore(*arguments):
    pass
