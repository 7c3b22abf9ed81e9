"""The pool and the dispatcher, with the real planner and stand-ins for Ray's workers."""

from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace

import pytest

from tests.search.simulated import search_file
from tuner.cluster.pool import retries
from tuner.cluster.pool.dispatcher import Dispatcher
from tuner.cluster.pool.share import Share
from tuner.cluster.pool.worker_pool import WorkerPool
from tuner.core.decisions import Outcome
from tuner.core.states import Cause, SearchState, TrialState
from tuner.engine.loop import DriverLoop
from tuner.engine.mailbox import WorkerReport
from tuner.planning.planner import Planner
from tuner.planning.resume_compatibility import driver_event
from tuner.record.state import RunState
from tuner.spec.search_file import load_search

OUT_OF_GPU_MEMORY = Outcome(TrialState.FAILED, "CUDA out of memory", Cause.OUT_OF_MEMORY, may_be_workers_fault=True)
OUT_OF_FILES = Outcome(TrialState.FAILED, "Too many open files", may_be_workers_fault=True)
DONE = Outcome(TrialState.PRUNED, "it needs no more work")


@dataclass
class FakeWorker:
    pid: int
    card: str
    is_killed: bool = False

    def start(self, attempt, report_seconds):
        pass

    def kill(self):
        self.is_killed = True


class Search:
    """Plays Tune's part: it opens the slots that are asked for, and starts each once a card has room for it."""

    def __init__(self, folder, gpu, cards=1):
        spec = load_search(search_file(folder, search={"trials": 30, "halving": False}), open_task=False)
        self.state = RunState()
        self.state.apply(driver_event(spec))
        self.planner = Planner(spec, self.state, self.state.apply, lambda: 0)
        self.pool = WorkerPool(Share(1, gpu), {"node": {"CPU": 8, "GPU": cards}})
        nodes = SimpleNamespace(is_hopeless=lambda: False, note_start=lambda nodes: None, check=lambda: None)
        self.dispatcher = Dispatcher(DriverLoop(self.planner), self.pool, nodes, lambda *_: None, print)
        self.cards = list(map(str, range(cards)))
        self.keys = count()
        self.settle()

    def free_card(self, gpu):
        used = dict.fromkeys(self.cards, 0)
        for slot in self.pool.slots.values():
            if slot.worker:
                used[slot.worker.card] += slot.share.gpu
        return next((card for card in self.cards if used[card] + gpu <= 1), None)

    def settle(self):
        for _ in range(2):  # a worker that closes as it starts makes room for others
            while self.dispatcher.open_slot(str(next(self.keys))):
                pass
            for key, slot in list(self.pool.slots.items()):
                if not slot.worker and (card := self.free_card(slot.share.gpu)):
                    self.dispatcher.on_start(key, FakeWorker(int(key), card), WorkerReport())
        self.dispatcher.check()

    def key_of(self, trial):
        return next(key for key, slot in self.pool.slots.items() if slot.attempt and slot.attempt.number == trial)

    def end(self, trial, outcome=DONE):
        self.dispatcher.on_report(self.key_of(trial), WorkerReport(outcome=outcome))
        self.settle()

    def worker_of(self, trial):
        return self.pool.slots[self.key_of(trial)].worker

    @property
    def running(self):
        """Each running trial's share of a GPU."""
        return {slot.attempt.number: slot.share.gpu for slot in self.pool.slots.values() if slot.attempt}


def test_a_pool_in_which_no_worker_could_run_is_refused():
    with pytest.raises(ValueError, match="1 node with 8 CPU and 1 GPU"):
        WorkerPool(Share(1, 2), {"node": {"CPU": 8, "GPU": 1}})


@pytest.mark.parametrize(
    ("share", "capacity"),
    [(Share(0.1, 0), 83), (Share(1, 0.4), 6), (Share(1, 2), 1), (Share(1, 1, ranks=2), 1), (Share(4, 0.1), 2)],
)
def test_how_many_workers_fit(share, capacity):
    pool = WorkerPool(share, {"large": {"CPU": 8, "GPU": 3}, "small": {"CPU": 0.3}, "bad": {"CPU": 64, "GPU": 8}})
    pool.excluded_nodes.add("bad")
    assert pool.capacity == capacity


def test_a_cluster_that_can_grow_is_asked_for_one_worker_more_than_fits():
    pool = WorkerPool(Share(1, 1), {}, can_grow=True)
    pool.nodes = {"node": {"CPU": 2, "GPU": 2}}
    while pool.has_room(useful_workers=100):
        pool.open(str(len(pool.slots)), pool.share)
    assert [slot.index for slot in pool.slots.values()] == [0, 1, 2]


def test_only_a_used_workers_failure_is_retried_and_even_in_a_pool_that_has_shrunk(tmp_path):
    search = Search(tmp_path, gpu=0.5)
    search.end(0)
    used = search.worker_of(2)
    search.pool.nodes = {"node": {"CPU": 1, "GPU": 1}}
    search.end(2, OUT_OF_FILES)
    search.end(1)
    assert list(search.running) == [2] and used.is_killed
    search.end(2, OUT_OF_FILES)
    assert search.state.trials[2].state is TrialState.FAILED


def test_a_trial_that_two_used_workers_died_under_gets_a_new_one(tmp_path):
    search = Search(tmp_path, gpu=0.25)
    search.end(0)
    for other in (1, 2):
        search.dispatcher.on_error(search.key_of(4), "the node has died")
        search.dispatcher.on_report(search.key_of(other), WorkerReport(outcome=DONE))
    assert 4 not in search.running
    search.settle()
    assert not search.pool.slots[search.key_of(4)].was_used


def test_one_card_is_cleared_for_a_trial_that_ran_out_of_memory_beside_others(tmp_path):
    search = Search(tmp_path, gpu=0.5, cards=2)
    search.end(0, OUT_OF_GPU_MEMORY)
    search.end(2)
    assert search.running == dict.fromkeys([1, 3, 4], 0.5)
    search.end(1)
    assert search.running == {3: 0.5, 4: 0.5, 0: 1}
    search.end(0, OUT_OF_GPU_MEMORY)
    assert search.state.trials[0].state is TrialState.FAILED
    assert list(search.running.values()) == [0.5] * 4


def test_other_cards_are_cleared_if_no_worker_ever_gets_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "MAX_WAIT_SECONDS", -1)
    search = Search(tmp_path, gpu=0.5, cards=2)
    search.end(0, OUT_OF_GPU_MEMORY)
    search.end(2)
    search.end(3)
    assert search.running == {1: 0.5, 0: 1, 4: 0.5}


def test_a_retry_that_still_waits_is_paused_when_the_search_stops(tmp_path):
    search = Search(tmp_path, gpu=0.5)
    search.end(0, OUT_OF_GPU_MEMORY)
    search.planner.halt(SearchState.INTERRUPTED, "interrupted")
    search.dispatcher.tick()
    assert list(search.planner.status().running) == [1]
    assert search.state.trials[0].state is TrialState.PAUSED


@pytest.mark.parametrize(
    ("reason", "is_gpu"),
    [("HIP out of memory.", True), ("CUBLAS_STATUS_ALLOC_FAILED", True), ("DefaultCPUAllocator: no memory", False)],
)
def test_only_a_gpus_memory_earns_a_whole_card(reason, is_gpu):
    assert retries.is_out_of_gpu_memory(Outcome(TrialState.FAILED, reason, Cause.OUT_OF_MEMORY)) == is_gpu
