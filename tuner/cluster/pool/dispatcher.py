"""Hands attempts to the slots that Tune keeps alive, and their reports back to the driver's loop."""

from __future__ import annotations

import logging
import pickle
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import ray

from tuner.cluster.dashboard.view import DashboardView
from tuner.cluster.pool.capacity import Capacity
from tuner.cluster.pool.nodes import NodeChecks
from tuner.cluster.pool.retries import FreshRetries
from tuner.cluster.pool.shared_gpus import WholeGpuRetries, is_out_of_gpu_memory
from tuner.core.decisions import Outcome
from tuner.core.states import Cause, TrialState
from tuner.engine.loop import DriverLoop
from tuner.engine.mailbox import WorkerReport
from tuner.engine.worker import HANG_GRACE_SECONDS
from tuner.planning.attempts import Attempt
from tuner.planning.messages import Report

logger = logging.getLogger(__name__)

REPORT_SECONDS = 0.5
IDLE_REPORT_SECONDS = 0.05
SLOTS_AT_FULL_RATE = 32  # larger clusters report less often, so that the driver keeps up
IDLE_SECONDS = 30
SHORT_ATTEMPT_SECONDS = 2
WAITING_NOTE_SECONDS = 20
OVERTIME_SECONDS = 120


@dataclass
class Slot:
    """One of Tune's trials: an actor that holds the resources for one of ours."""

    index: int
    actor: Any = None  # None while it starts
    pid: int | None = None
    card: str | None = None  # its node and GPU
    has_whole_gpu: bool = False  # for one retry, in a search whose trials share cards
    attempt: Attempt | None = None
    since: float = field(default_factory=time.monotonic)  # when it last became busy or idle
    attempts_started: int = 0
    needs_restart: bool = False  # as soon as it has no attempt

    @property
    def was_used(self) -> bool:
        """Whether its process had trained before it took its present attempt."""
        return self.attempts_started > 1

    @property
    def seconds(self) -> float:
        """For how long it has been busy or idle."""
        return time.monotonic() - self.since


class Dispatcher:
    """Decides how many slots there are, and keeps each busy. Tune's searcher, scheduler and callback call it.

    Args:
        loop: Gives attempts, and takes reports.
        capacity: What a trial needs, and what the cluster has.
        view: Shows the search in the dashboard.
        warn: Shows a warning.
    """

    def __init__(self, loop: DriverLoop, capacity: Capacity, view: DashboardView, warn: Callable[[str], None]) -> None:
        self.planner = loop.planner
        self.capacity = capacity
        self.slots: dict[str, Slot] = {}  # by Tune's id of the trial
        self.nodes = NodeChecks(capacity, self._warn_once)
        self._loop = loop
        self._view = view
        self._warn = warn
        self._warned: set[str] = set()
        self._slots_that_fit = capacity.slots()
        self._checked_at = time.monotonic()
        self._worked_at = time.monotonic()
        self._should_look_ahead = False
        self._retries = FreshRetries()
        self._gpu_retries = WholeGpuRetries()
        self._pids: set[int | None] = set()  # of every slot that there has been
        if not self._slots_that_fit:
            self._warn_once(f"Waiting for the autoscaler to add a node: {capacity.shortfall()}")

    def open_slot(self, key: str) -> bool:
        """Returns whether Tune should start another actor, to be known by this key."""
        if not self._needs_slot() or self.nodes.is_hopeless():
            return False
        taken = {slot.index for slot in self.slots.values()}
        index = next(index for index in count() if index not in taken)
        self.slots[key] = Slot(index, has_whole_gpu=bool(self._gpu_retries.held))
        self.planner.on_pool_changed(len(self.slots))
        logger.debug("Opening slot %d; the cluster has room for %d", self.slots[key].index, self._slots_that_fit)
        return True

    def on_result(self, key: str, result: dict[str, Any]) -> bool:
        """Takes the result of a slot's `step`, and returns whether the slot stays."""
        slot = self.slots[key]
        report: WorkerReport = pickle.loads(result["report"])
        if report.startup_error:
            del self.slots[key]
            self.nodes.note_startup_error(report.nodes[0], report.startup_error)
            self._check_nodes()
            return False
        is_new = "actor" in result
        if is_new:
            self._register(slot, result["actor"], report.nodes)
        slot.needs_restart |= report.needs_restart
        was_busy = slot.attempt is not None
        if slot.attempt:
            self._relay(slot, slot.attempt, report)
        if slot.attempt is None and not slot.needs_restart:
            self._should_look_ahead = was_busy and slot.seconds < SHORT_ATTEMPT_SECONDS
            self._take_attempt(slot)
            if slot.attempt or was_busy or is_new:
                self._send_attempt(slot)
        if slot.attempt or (not slot.needs_restart and slot.seconds < IDLE_SECONDS):
            return True
        logger.debug("Closing slot %d (needs a restart: %s)", slot.index, slot.needs_restart)
        if slot.needs_restart:
            ray.kill(slot.actor)
        del self.slots[key]
        return False

    def on_error(self, key: str, error: str) -> None:
        """Takes note that a slot's actor has died, or has failed to start."""
        slot = self.slots.pop(key, None)
        logger.debug("A slot's actor has died: %s", error[-1000:])
        if slot and slot.attempt:
            self._lose_attempt(slot, slot.attempt, error)
        elif slot and not slot.actor:
            self.nodes.note_failed_start(error)

    def tick(self) -> None:
        """Does what is due between results. Tune calls it many times a second."""
        self._loop.tick()
        self._release_held_attempts()
        self._look_ahead()
        now = time.monotonic()
        if now - self._checked_at < 1:
            return
        self._checked_at = now
        self._check_nodes()
        self._gpu_retries.note_cards_in_use({slot.card for slot in self.slots.values()})
        self.planner.on_pool_changed(len(self.slots))
        status = self.planner.status()
        self._view.update(status, sum(bool(slot.actor) for slot in self.slots.values()))
        if status.running:
            self._worked_at = now
        elif now - self._worked_at > WAITING_NOTE_SECONDS:
            self._warn_once(f"Waiting for a worker with {self.capacity.request} to be free and to start.")
        if status.seconds_left < -OVERTIME_SECONDS:
            self._kill_workers_of(status.stopping)
        if status.seconds_left <= 0:
            self._stop_waiting_for_workers()

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._warn(text)

    def _needs_slot(self) -> bool:
        starting = [slot for slot in self.slots.values() if not slot.actor]
        if self._gpu_retries.held:  # any other new slot would take the room that is being cleared
            return not any(slot.has_whole_gpu for slot in starting)
        if self.slots and len(self.slots) >= self._max_slots():
            return False
        if len(self._retries.held) > len(starting):
            return True
        has_idle_worker = any(slot.actor and not slot.attempt for slot in self.slots.values())
        return not has_idle_worker and self.planner.can_start()

    def _max_slots(self) -> float:
        room = self._slots_that_fit
        if self.capacity.can_grow:  # asking for more than fits is what makes an autoscaler grow
            room += max(1, self._slots_that_fit // 2)
        return min(room, self.planner.max_useful_workers())

    def _register(self, slot: Slot, introduction: bytes, nodes: list[str]) -> None:
        slot.actor, slot.pid, slot.card = ray.cloudpickle.loads(introduction)
        logger.debug("Slot %d started in %.1f s, as process %s", slot.index, slot.seconds, slot.pid)
        slot.since = time.monotonic()
        self.nodes.note_start(nodes)
        self._pids.add(slot.pid)

    def _next_attempt_for(self, slot: Slot) -> Attempt | None:
        """Returns the slot's next attempt. If that needs another kind of worker, the slot closes to make room."""
        if slot.has_whole_gpu:
            attempt = self._gpu_retries.take()
            slot.needs_restart = attempt is None
            return attempt
        if self._gpu_retries.needs_card(slot.card):
            slot.needs_restart = True
            return None
        is_fresh = slot.attempts_started == 0
        if is_fresh and self._retries.held:
            return self._retries.held.popleft()
        attempt = self.planner.next_attempt(slot.index)
        if attempt is None:
            return None
        if self._gpu_retries.is_owed(attempt.number):
            self._gpu_retries.held.append(attempt)
        elif not is_fresh and self._retries.is_owed(attempt.number):
            self._retries.held.append(attempt)
        else:
            return attempt
        slot.needs_restart = True
        return None

    def _take_attempt(self, slot: Slot) -> None:
        attempt = self._next_attempt_for(slot)
        if attempt is None:
            return
        self._retries.settle(attempt.number)
        if slot.attempts_started == 0:  # only a new worker takes an attempt that was held back
            self.planner.on_wait(attempt)
        slot.attempt = attempt
        slot.attempts_started += 1
        logger.debug("Slot %d takes trial %d, as attempt %s", slot.index, attempt.number, attempt.id)

    def _send_attempt(self, slot: Slot) -> None:
        """Tells the actor its attempt, if it has one, and how long to wait for news before it reports."""
        slot.since = time.monotonic()
        report_seconds = REPORT_SECONDS if slot.attempt else IDLE_REPORT_SECONDS
        report_seconds *= max(1, len(self.slots) / SLOTS_AT_FULL_RATE)
        # Calls from one driver arrive in order, so this lands before Tune's next call of `step`.
        slot.actor.reset_config.remote({"attempt": slot.attempt, "report_seconds": report_seconds})

    def _relay(self, slot: Slot, attempt: Attempt, report: Report) -> None:
        """Passes the report to the loop, and the loop's decision back to the actor."""
        outcome = report.outcome
        if outcome:
            slot.attempt = None
            slot.needs_restart |= slot.has_whole_gpu  # so that the card is shared again
        is_sharing = self.capacity.shares_gpus and not slot.has_whole_gpu
        if outcome and is_sharing and is_out_of_gpu_memory(outcome):
            report.outcome = self._gpu_retries.excuse(attempt.number, slot.card)
            self._retry_on_fresh_worker(slot, attempt, report)
        elif outcome and outcome.may_be_workers_fault and slot.was_used:
            report.outcome = self._retries.excuse(attempt.number, outcome.reason)
            self._retry_on_fresh_worker(slot, attempt, report)
        elif decision := self.planner.on_report(attempt, report):
            slot.actor.tell.remote(decision)

    def _retry_on_fresh_worker(self, slot: Slot, attempt: Attempt, last_report: Report) -> None:
        """Ends the attempt, and keeps the next one for the worker that replaces this one."""
        slot.needs_restart = True
        self.planner.on_report(attempt, last_report)
        next_attempt = self.planner.next_attempt(slot.index)
        if next_attempt is None:
            return
        if self._gpu_retries.is_owed(next_attempt.number):
            self._gpu_retries.held.append(next_attempt)
        else:
            self._retries.held.append(next_attempt)

    def _release_held_attempts(self) -> None:
        """Ends the attempts that wait for a fresh worker, if the search has been told to stop meanwhile."""
        for held in (self._retries.held, self._gpu_retries.held):
            for attempt in list(held):
                if decision := self.planner.on_report(attempt, Report()):
                    held.remove(attempt)
                    self.planner.on_report(attempt, Report(outcome=decision.outcome()))

    def _check_nodes(self) -> None:
        self._slots_that_fit = self.capacity.slots(self.nodes.excluded)
        self.nodes.check(is_any_starting=bool(self.slots))

    def _lose_attempt(self, slot: Slot, attempt: Attempt, error: str) -> None:
        """Ends the attempt of a dead actor, with the cause that Ray's error points to."""
        cause = Cause.LOST_WORKER
        if "OutOfMemoryError" in error or "running low on memory" in error:
            largest = self._largest_worker(error)
            if largest in (None, slot.pid):
                cause = Cause.OUT_OF_MEMORY
            for other in self.slots.values():
                if other.actor and other.pid == largest:
                    other.needs_restart = True
        elif attempt.seconds_left is not None and slot.seconds > max(0, attempt.seconds_left) + HANG_GRACE_SECONDS:
            cause = Cause.TIME_LIMIT
        # The memory may have gone to earlier trials of this worker, to another program, or to a worker that is exiting.
        is_in_doubt = slot.was_used or not self._retries.was_excused(attempt.number)
        if cause is Cause.OUT_OF_MEMORY and is_in_doubt:
            excuse = self._retries.excuse(attempt.number, "Ray's memory monitor ended its worker")
            self._retry_on_fresh_worker(slot, attempt, Report(outcome=excuse))
            return
        if slot.was_used and cause is Cause.LOST_WORKER:
            self._retries.count_loss(attempt.number)
        self.planner.on_lost_worker(attempt, cause, error[-4000:])

    def _largest_worker(self, error: str) -> int | None:
        """Returns the process id of the largest worker in an error of Ray's memory monitor.

        The monitor ends the newest workers, whichever took the memory.
        """
        if self.capacity.ranks > 1:
            return None
        listed = map(int, re.findall(r"(?m)^(\d+)\t", error.partition("memory users")[2]))
        return next((pid for pid in listed if pid in self._pids), None)

    def _look_ahead(self) -> None:
        """Samples the next config early. The sampler sees one result less, but short attempts do not wait for it."""
        if self._should_look_ahead:
            self.planner.look_ahead()
        self._should_look_ahead = False

    def _stop_waiting_for_workers(self) -> None:
        """Ends a search that is past its timeout and has no worker for the final evaluation that it still owes."""
        if self.planner.status().running or not self.planner.can_start():
            return
        has_lost_every_node = not self._slots_that_fit and bool(self._pids)
        if has_lost_every_node or time.monotonic() - self._worked_at > OVERTIME_SECONDS:
            ending = self.planner.ending()
            self.planner.halt(ending.state, ending.reason)
            self._warn("No worker is left for the final evaluation. Run the same command again to get it.")

    def _kill_workers_of(self, overdue: set[int]) -> None:
        """Kills the workers that are still running long after the search's timeout."""
        for slot in self.slots.values():
            if slot.attempt and slot.attempt.number in overdue:
                outcome = Outcome(TrialState.PAUSED, "it did not stop at the search's timeout", Cause.LIMIT)
                self.planner.on_report(slot.attempt, Report(outcome=outcome))
                slot.attempt = None
                ray.kill(slot.actor)
