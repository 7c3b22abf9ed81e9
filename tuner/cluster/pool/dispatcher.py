"""Hands attempts to the pool's workers, and their reports back to the planner. Nothing here needs Ray."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from tuner.cluster.pool.retries import Retries, is_out_of_gpu_memory
from tuner.cluster.pool.share import Share
from tuner.cluster.pool.worker_pool import Slot, WorkerHandle, WorkerPool
from tuner.core.decisions import Decision, Outcome
from tuner.core.states import Cause, TrialState
from tuner.engine.loop import DriverLoop
from tuner.engine.mailbox import WorkerReport
from tuner.engine.worker_config import HANG_GRACE_SECONDS
from tuner.planning.attempts import Attempt
from tuner.planning.messages import Report
from tuner.planning.status import SearchStatus

if TYPE_CHECKING:
    from tuner.cluster.pool.nodes import NodeChecks
    from tuner.cluster.pool.packer import Packer

logger = logging.getLogger(__name__)

REPORT_SECONDS = 0.5
IDLE_REPORT_SECONDS = 0.05
SPARE_REPORT_SECONDS = 0.25  # of a card's guests, many of which may be idle
SLOTS_AT_FULL_RATE = 32  # larger clusters report less often, so that the driver keeps up
IDLE_SECONDS = 30  # after which a worker with no work is given back
WAITING_NOTE_SECONDS = 20
SHORT_ATTEMPT_SECONDS = 2
OVERTIME_SECONDS = 120  # that trials get to save, once they have been told to stop
_ENDED_BY_MONITOR = "Ray's memory monitor ended its worker"


class Dispatcher:
    """Opens slots while there is work and room, and keeps each busy. Tune's searcher, scheduler and callback call it.

    Args:
        loop: Gives attempts, and takes reports.
        pool: The workers.
        nodes: Keeps the pool's nodes up to date, and excludes those that cannot train.
        show: Is called once a second, with the search and the number of workers.
        warn: Shows a warning, unless it has been shown before.
        packer: Puts further workers on the cards that the pool's workers hold, if the search shares its cards.
    """

    def __init__(
        self,
        loop: DriverLoop,
        pool: WorkerPool,
        nodes: NodeChecks,
        show: Callable[[SearchStatus, int], None],
        warn: Callable[[str], None],
        packer: Packer | None = None,
    ) -> None:
        self.planner = loop.planner
        self.pool = pool
        self._nodes = nodes
        self._packer = packer
        self._loop = loop
        self._show = show
        self._warn = warn
        self._checked_at = time.monotonic()
        self._worked_at = time.monotonic()
        self._should_look_ahead = False
        self._retries = Retries()
        self._pids: set[int] = set()  # of every worker that there has been
        if not pool.capacity:
            warn(f"Waiting for the autoscaler to add a node: {pool.shortfall(pool.share)}")

    def open_slot(self, key: str) -> Slot | None:
        """Returns a new slot with this key if another worker should start."""
        share = self._share_to_open()
        if share is None or self._nodes.is_hopeless():
            return None
        slot = self.pool.open(key, share)
        if self._packer:
            self._packer.on_open(slot)
        self._tell_size()
        logger.debug("Opening slot %d with %s; the cluster has room for %d", slot.index, share, self.pool.capacity)
        return slot

    def on_start(self, key: str, worker: WorkerHandle, report: WorkerReport) -> bool:
        """Takes a worker's first report, and returns whether its slot stays."""
        slot = self.pool.slots[key]
        if report.startup_error:
            self._close(key)
            if self._packer and slot.share.card:
                self._packer.on_failed_guest(slot, report.startup_error)
                return False
            self._nodes.note_startup_error(report.nodes[0], report.startup_error)
            self._nodes.check()
            return False
        logger.debug("Slot %d started in %.1f s, as process %s", slot.index, slot.seconds, worker.pid)
        slot.worker = worker
        self._nodes.note_start(report.nodes)
        self._pids.add(worker.pid)
        self._send_attempt(slot)  # none yet, but it learns how often to report
        return self.on_report(key, report)

    def on_report(self, key: str, report: WorkerReport) -> bool:
        """Takes a worker's report, and returns whether its slot stays."""
        slot = self.pool.slots[key]
        assert slot.worker
        self._loop.cards.on_report(slot.attempt, report, report.nodes)
        if self._packer:
            self._packer.on_report(slot, report)
        slot.must_close |= report.needs_restart
        was_busy = slot.attempt is not None
        if slot.attempt:
            self._relay(slot, slot.attempt, report)
        if slot.attempt is None and not slot.must_close:
            self._should_look_ahead = was_busy and slot.seconds < SHORT_ATTEMPT_SECONDS
            self._take_attempt(slot)
            if slot.attempt or was_busy:
                self._send_attempt(slot)
        is_wanted = slot.seconds < IDLE_SECONDS or (self._packer and self._packer.keeps(slot))
        if slot.attempt or (is_wanted and not slot.must_close):
            return True
        logger.debug("Closing slot %d (%s)", slot.index, "to replace it" if slot.must_close else "idle")
        if slot.must_close:
            slot.worker.kill()
        self._close(key)
        return False

    def on_error(self, key: str, error: str) -> None:
        """Takes note that a slot's worker has died, or has failed to start."""
        slot = self.pool.slots.get(key)
        has_shared = bool(slot and self._packer and self._packer.has_shared(slot))
        self._close(key)
        logger.debug("A slot's actor has died: %s", error[-1000:])
        if slot and slot.attempt:
            self._loop.cards.on_attempt_ended(slot.attempt)
            self._lose_attempt(slot, slot.attempt, error, has_shared=has_shared)
        elif slot and not slot.worker and self._packer and slot.share.card:
            self._packer.on_failed_guest(slot, error)
        elif slot and not slot.worker:
            self._nodes.note_failed_start(error)

    def tick(self) -> None:
        """Does what is due between reports. Tune calls it many times a second."""
        self._loop.tick()
        self._release_held_attempts()
        if self._packer:
            self._retries.held += self._packer.tick()
        if self._should_look_ahead:  # the sampler then sees one result less, but short attempts do not wait for it
            self._should_look_ahead = False
            self.planner.look_ahead()
        if time.monotonic() - self._checked_at >= 1:
            self.check()

    def check(self) -> None:
        """Looks at the nodes, the pool and the search's timeout. `tick` does so once a second."""
        now = self._checked_at = time.monotonic()
        self._nodes.check()
        workers = self.pool.workers()
        self._retries.note_cards_in_use({worker.card for worker in workers})
        self._tell_size()  # not as each closes, since most are replaced at once
        status = self.planner.status()
        self._show(status, len(workers))
        if status.running:
            self._worked_at = now
        elif now - self._worked_at > WAITING_NOTE_SECONDS:
            self._warn(f"Waiting for a worker with {self.pool.share} to be free and to start.")
        if status.seconds_left < -OVERTIME_SECONDS:
            self._kill_workers_of(status.stopping)
        if status.seconds_left <= 0:
            self._stop_waiting_for_workers()

    def _tell_size(self) -> None:
        self.planner.on_pool_changed(self._packer.places() if self._packer else len(self.pool.slots))

    def _close(self, key: str) -> None:
        slot = self.pool.close(key)
        if slot and self._packer:
            self._packer.on_close(slot)

    def _has_place(self, slot: Slot) -> bool:
        return not self._packer or self._packer.has_place(slot)

    def _share_to_open(self) -> Share | None:
        """Returns what the next slot is to hold, if one is needed. A free card comes before a guest on a busy one."""
        slots = self.pool.slots.values()
        starting = [slot for slot in slots if not slot.worker]
        if self._retries.is_clearing_a_card:  # any other new slot would take the room that is being cleared
            return replace(self.pool.share, gpu=1) if all(slot.share.shares_gpu for slot in starting) else None
        useful = self.planner.max_useful_workers()
        share = self.pool.share if self.pool.has_room(useful) else None
        if share is None and self._packer:
            share = self._packer.next_guest(useful)
        if share is None:
            return None
        if len(self._retries.held) > sum(bool(slot.share.card) or slot.share == self.pool.share for slot in starting):
            return share
        has_idle_worker = any(slot.worker and not slot.attempt and self._has_place(slot) for slot in slots)
        return share if not has_idle_worker and self.planner.can_start() else None

    def _next_attempt_for(self, slot: Slot) -> Attempt | None:
        """Returns a free slot's next attempt. If another kind of worker is needed, the slot closes to make room."""
        packer = self._packer
        if self._is_in_the_way(slot):
            slot.must_close = True
            return None
        attempt = packer.take_waiting(slot) if packer else None
        if attempt is None and self._has_place(slot):
            attempt = self._retries.take(slot) or self._new_attempt(slot)
        if attempt and not self._retries.suits(slot, attempt):
            self._retries.held.append(attempt)
            slot.must_close = True
            return None
        if attempt and packer and not packer.admit(slot, attempt):
            return None
        return attempt

    def _is_in_the_way(self, slot: Slot) -> bool:
        """Returns whether a free worker has to close, since its card is being cleared or has too many."""
        assert slot.worker
        if self._packer:
            return self._packer.is_surplus(slot)
        return slot.share.shares_gpu and self._retries.needs_card(slot.worker.card)

    def _new_attempt(self, slot: Slot) -> Attempt | None:
        """Returns the planner's next attempt, unless the slot has to leave its place to another kind of worker."""
        assert slot.worker
        if not self._packer and slot.share != self.pool.share:  # it was opened for a retry with a whole card
            slot.must_close = True
            return None
        if self._retries.held and not self._retries.is_clearing_a_card:  # an attempt waits for a new worker
            new = [other for other in self.pool.slots.values() if other.is_new]
            if any(other.worker and other.worker.card == slot.worker.card for other in new):
                return None
            if not new and self._share_to_open() is None:
                slot.must_close = True
                return None
        return self.planner.next_attempt(slot.index)

    def _take_attempt(self, slot: Slot) -> None:
        attempt = self._next_attempt_for(slot)
        if attempt is None:
            return
        self._retries.note_start(attempt.number)
        if slot.is_new or self._packer:  # only these take an attempt that was held back
            self.planner.on_wait(attempt)
        slot.attempt = attempt
        slot.attempts_started += 1
        logger.debug("Slot %d takes trial %d, as attempt %s", slot.index, attempt.number, attempt.id)

    def _send_attempt(self, slot: Slot) -> None:
        """Tells the worker its attempt, if it has one, and how long to wait for news before it reports."""
        assert slot.worker
        slot.since = time.monotonic()
        report_seconds = REPORT_SECONDS if slot.attempt else IDLE_REPORT_SECONDS
        if slot.share.card and not slot.attempt:
            report_seconds = SPARE_REPORT_SECONDS
        slot.worker.start(slot.attempt, report_seconds * max(1, len(self.pool.slots) / SLOTS_AT_FULL_RATE))

    def _relay(self, slot: Slot, attempt: Attempt, report: WorkerReport) -> None:
        """Passes the report to the planner, and the planner's reply back to the worker."""
        assert slot.worker
        if report.outcome and self._packer:
            self._packer.on_end(slot, report)
        outcome = report.outcome
        if outcome:
            slot.attempt = None
        if outcome and not self._packer and slot.share.shares_gpu and is_out_of_gpu_memory(outcome):
            report.outcome = self._retries.on_whole_gpu(attempt.number, slot.worker.card, outcome.reason)
            self._retry_on_new_worker(slot, attempt, report)
        elif outcome and outcome.may_be_workers_fault and slot.was_used:
            report.outcome = self._retries.on_new_worker(attempt.number, outcome.reason)
            self._retry_on_new_worker(slot, attempt, report)
        elif reply := self.planner.on_report(attempt, report):
            slot.worker.tell(reply)

    def _retry_on_new_worker(self, slot: Slot, attempt: Attempt, last_report: Report) -> None:
        """Ends the attempt, and keeps the next one for the worker that replaces this one."""
        slot.must_close = True
        self.planner.on_report(attempt, last_report)
        if next_attempt := self.planner.next_attempt(slot.index):
            self._retries.held.append(next_attempt)

    def _release_held_attempts(self) -> None:
        """Ends the attempts that wait for a worker or for memory, if the search has been told to stop meanwhile."""
        for queue in (self._retries.held, *(self._packer.queues() if self._packer else ())):
            for attempt in list(queue):
                if isinstance(decision := self.planner.on_report(attempt, Report()), Decision):
                    queue.remove(attempt)
                    self.planner.on_report(attempt, Report(outcome=decision.outcome()))

    def _lose_attempt(self, slot: Slot, attempt: Attempt, error: str, *, has_shared: bool) -> None:
        """Ends the attempt of a dead worker, with the cause that Ray's error points to."""
        assert slot.worker
        cause = Cause.LOST_WORKER
        if "OutOfMemoryError" in error or "running low on memory" in error:
            largest = self._largest_worker(error)
            if largest in (None, slot.worker.pid):
                cause = Cause.OUT_OF_MEMORY
            for other in self.pool.slots.values():
                if other.worker and other.worker.pid == largest:
                    other.must_close = True
        elif attempt.seconds_left is not None and slot.seconds > max(0, attempt.seconds_left) + HANG_GRACE_SECONDS:
            cause = Cause.TIME_LIMIT
        # The memory may have gone to earlier trials of this worker, to another program, or to a worker that is exiting.
        is_in_doubt = slot.was_used or not self._retries.was_retried(attempt.number)
        if cause is Cause.OUT_OF_MEMORY and has_shared and not is_in_doubt and self._packer:
            self._packer.run_alone(attempt.number)
        if cause is Cause.OUT_OF_MEMORY and (is_in_doubt or has_shared):
            paused = self._retries.on_new_worker(attempt.number, _ENDED_BY_MONITOR)
            self._retry_on_new_worker(slot, attempt, Report(outcome=paused))
            return
        if cause is Cause.LOST_WORKER and (slot.was_used or has_shared):
            is_repeated = self._retries.count_loss(attempt.number)
            if is_repeated and has_shared and self._packer:  # some libraries abort when a card is full
                self._packer.run_alone(attempt.number)
        self.planner.on_lost_worker(attempt, cause, error[-4000:])

    def _largest_worker(self, error: str) -> int | None:
        """Returns the process id of the largest worker in an error of Ray's memory monitor.

        The monitor ends the newest workers, whichever took the memory.
        """
        if self.pool.share.ranks > 1:
            return None
        listed = map(int, re.findall(r"(?m)^(\d+)\t", error.partition("memory users")[2]))
        return next((pid for pid in listed if pid in self._pids), None)

    def _stop_waiting_for_workers(self) -> None:
        """Ends a search that is past its timeout and has no worker for the final evaluation that it still needs."""
        if self.planner.status().running or not self.planner.can_start():
            return
        has_lost_every_node = not self.pool.capacity and bool(self._pids)
        if has_lost_every_node or time.monotonic() - self._worked_at > OVERTIME_SECONDS:
            ending = self.planner.ending()
            self.planner.halt(ending.state, ending.reason)
            self._warn("No worker is left for the final evaluation. Run the same command again to get it.")

    def _kill_workers_of(self, overdue: set[int]) -> None:
        """Kills the workers that are still running long after the search's timeout."""
        for slot in self.pool.slots.values():
            if slot.worker and slot.attempt and slot.attempt.number in overdue:
                outcome = Outcome(TrialState.PAUSED, "it did not stop at the search's timeout", Cause.LIMIT)
                self.planner.on_report(slot.attempt, Report(outcome=outcome))
                slot.attempt = None
                slot.worker.kill()
