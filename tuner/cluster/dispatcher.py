"""Hands the planner's legs to the slots that Tune keeps alive, and their reports back to the planner."""

from __future__ import annotations

import pickle
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import ray

from tuner.cluster.briefing import Report
from tuner.cluster.capacity import Capacity
from tuner.cluster.dashboard import DashboardView
from tuner.errors import SearchFailed
from tuner.search import faults
from tuner.search.legs import Leg
from tuner.search.planner import LIMIT, Planner

REPORT_SECONDS, IDLE_REPORT_SECONDS = 0.5, 0.05
SLOTS_PER_PATIENCE = 32  # larger clusters report less often, so that the driver keeps up
IDLE_SECONDS = 30
SHORT_LEG_SECONDS = 2
WAITING_NOTE_SECONDS = 20
OVERTIME_SECONDS = 120
MOST_FAILED_STARTS = 5


@dataclass
class Slot:
    index: int
    actor: Any = None
    pid: int | None = None
    leg: Leg | None = None
    since: float = field(default_factory=time.monotonic)
    is_told: bool = False
    unfit: str | None = None


class Dispatcher:
    def __init__(
        self,
        planner: Planner,
        capacity: Capacity,
        view: DashboardView,
        tend: Callable[[], None],
        say: Callable[[str], None],
    ) -> None:
        self.planner, self.capacity, self._view, self._tend, self._say = planner, capacity, view, tend, say
        self.slots: dict[str, Slot] = {}
        self._fitting = capacity.slots()
        self._looked_at = self._worked_at = time.monotonic()
        self._failed_starts = 0
        self._should_look_ahead = False
        self._said: set[str] = set()
        self._pids: set[int | None] = set()  # of every slot that there has been
        if not self._fitting:
            self._say_once(f"Waiting for the autoscaler to add a node: {capacity.shortfall()}")

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)

    def open_slot(self, key: str) -> bool:
        """Whether Tune should start another actor, to be known by this key."""
        parked = sum(bool(slot.unfit) for slot in self.slots.values())
        # Asking for more than fits is what makes an autoscaler grow.
        room = self._fitting + (max(1, self._fitting // 2) if self.capacity.can_grow else 0)
        wanted = min(self.planner.search.concurrency or room, self.planner.most_useful_slots())
        if len(self.slots) >= min(room, wanted + parked) and self.slots:
            return False
        if (
            any(slot.actor and not slot.leg and not slot.unfit for slot in self.slots.values())
            or not self.planner.can_start()
        ):
            return False
        taken = {slot.index for slot in self.slots.values()}
        self.slots[key] = Slot(next(index for index in count() if index not in taken))
        self.planner.retention.slots = len(self.slots)
        return True

    def hear(self, key: str, result: dict[str, Any]) -> bool:
        """Whether the slot stays."""
        slot, report = self.slots[key], pickle.loads(result["report"])
        is_new = "actor" in result
        if is_new:
            slot.actor, slot.pid = ray.cloudpickle.loads(result["actor"])
            slot.since, self._failed_starts = time.monotonic(), 0
            self._pids.add(slot.pid)
        if report.unfit:
            self._park(slot, report.unfit)
            return True
        had_leg = slot.leg is not None
        if slot.leg:
            self._relay(slot, slot.leg, report)
        if report.is_spoilt:
            ray.kill(slot.actor)
        elif slot.leg is None:
            slot.leg = self.planner.next_leg(slot.index)
            was_short = had_leg and time.monotonic() - slot.since < SHORT_LEG_SECONDS
            if slot.leg or had_leg or is_new:
                slot.since, slot.is_told = time.monotonic(), False
                self._order(slot, REPORT_SECONDS if slot.leg else IDLE_REPORT_SECONDS)
            self._should_look_ahead = was_short
        stays = not report.is_spoilt and (slot.leg is not None or time.monotonic() - slot.since < IDLE_SECONDS)
        if not stays:
            del self.slots[key]
        return stays

    def _order(self, slot: Slot, patience: float) -> None:
        scale = max(1, len(self.slots) / SLOTS_PER_PATIENCE)
        # Calls from one driver arrive in order, so this lands before Tune's next call of `step`.
        slot.actor.reset_config.remote({"leg": slot.leg, "patience": patience * scale})

    def _park(self, slot: Slot, why: str) -> None:
        """An unfit slot is kept, since Tune would put its replacement on the same node."""
        if not slot.unfit:
            slot.unfit = why
            self._order(slot, REPORT_SECONDS)
            if sum(bool(each.unfit) for each in self.slots.values()) >= self._fitting:
                raise SearchFailed(why if why not in self._said else "No node of the cluster can train; see above.")
            self._say_once(why)

    def _relay(self, slot: Slot, leg: Leg, report: Report) -> None:
        planner = self.planner
        if report.at:
            planner.hear(leg.number, {"event": "progress", "at": report.at})
        for event in report.events:
            planner.hear(leg.number, event)
        if leg.number not in planner.active:
            slot.leg = None
        elif not slot.is_told and (verdict := planner.verdict(leg.number, is_asking=report.is_asking)):
            slot.actor.tell.remote(verdict)
            slot.is_told = True

    def _is_bystander(self, slot: Slot, error: str) -> bool:
        """Ray's memory monitor ends the newest workers, whichever took the memory. Its error lists the largest."""
        listed = map(int, re.findall(r"(?m)^(\d+)\t", error.partition("memory users")[2]))
        return self.capacity.ranks == 1 and next((pid for pid in listed if pid in self._pids), slot.pid) != slot.pid

    def lose(self, key: str, error: str) -> None:
        slot = self.slots.pop(key, None)
        if slot and slot.leg:
            limit, cause = slot.leg.seconds_left, faults.LOST_WORKER
            if "OutOfMemoryError" in error or "running low on memory" in error:
                cause = faults.LOST_WORKER if self._is_bystander(slot, error) else faults.OUT_OF_MEMORY
            elif limit is not None and time.monotonic() - slot.since > limit:
                cause = faults.TIME_LIMIT
            self.planner.lose(slot.leg.number, cause, error[-4000:])
        elif slot and not slot.actor:
            self._failed_starts += 1
            if "runtime_env" in error and "'pip', 'install'" in error:
                output = error.rpartition("lines of stdout:")[2].strip()[-2000:]
                raise SearchFailed(f"environment.pip could not be installed. Mend it, and run again:\n{output}")
            if self._failed_starts >= MOST_FAILED_STARTS + self._fitting:
                raise SearchFailed(
                    f"Ray could not start a worker, {self._failed_starts} times in a row:\n{error[-2000:]}"
                )

    def _look_ahead(self) -> None:
        """Between short legs even a quick proposal is a wait worth saving, at the price of knowing one result less."""
        planner, is_due, self._should_look_ahead = self.planner, self._should_look_ahead, False
        if is_due and planner.limits.trials_left > 0 and not planner.proposer.has_runs_left:
            planner.proposer.has_next()

    def tick(self) -> None:
        self._tend()
        self._look_ahead()
        now, planner = time.monotonic(), self.planner
        if now - self._looked_at < 1:
            return
        self._looked_at, self._fitting = now, self.capacity.slots()
        self._view.update(sum(bool(slot.actor) for slot in self.slots.values()))
        if planner.active:
            self._worked_at = now
        elif now - self._worked_at > WAITING_NOTE_SECONDS:
            self._say_once(f"Waiting for a worker with {self.capacity.request} to be free and to start.")
        for slot in self.slots.values():
            if slot.leg and slot.is_told and planner.limits.seconds_left < -OVERTIME_SECONDS:
                reason = "it did not stop at the search's timeout"
                planner.hear(slot.leg.number, {"event": "state", "state": "paused", "reason": reason, "cause": LIMIT})
                slot.leg = None
                ray.kill(slot.actor)
