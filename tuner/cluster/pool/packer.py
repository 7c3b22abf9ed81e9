"""Applies each card's policy to the pool. Nothing here needs Ray.

Ray cannot change an actor's share of a GPU, and chooses the card for a fraction by itself. So a card's first worker
holds all of it. Further workers are its guests: they hold only cores, on the same node, and are shown the same card.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace

from tuner.cluster.packing import rules
from tuner.cluster.packing.host_memory import HostMemory
from tuner.cluster.packing.lost_time import mark_lost_time
from tuner.cluster.packing.memory import MemoryModel
from tuner.cluster.packing.policy import CardPolicy, Load
from tuner.cluster.packing.shared_card import CROWDED, PATIENCE_SECONDS, SharedCard
from tuner.cluster.pool.bad_endings import BadEndings
from tuner.cluster.pool.retries import may_stem_from_sharing, retry_alone
from tuner.cluster.pool.share import Share, node_and_devices
from tuner.cluster.pool.worker_pool import Slot, WorkerPool
from tuner.core.capabilities import BUILT_IN_LOOP
from tuner.core.progress import Progress
from tuner.core.states import AttemptKind
from tuner.engine.mailbox import WorkerReport
from tuner.planning.attempts import Attempt
from tuner.planning.messages import SetUp
from tuner.planning.planner import Planner
from tuner.record.events import Evaluated, PackingChanged
from tuner.spec.search_file import SearchFile

logger = logging.getLogger(__name__)

DECIDE_SECONDS = 0.25


class Packer:
    """Tells the dispatcher which guests to start, and which free worker may run which attempt.

    Args:
        spec: The search file.
        pool: The workers.
        planner: Records each change, and pauses the trials that have to yield.
        warn: Shows a warning, unless it has been shown before.
        clock: Gives the time.
    """

    def __init__(
        self,
        spec: SearchFile,
        pool: WorkerPool,
        planner: Planner,
        warn: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings = spec.settings
        self._pool = pool
        self._planner = planner
        self._warn = warn
        self._clock = clock
        self._cards: dict[str, SharedCard] = {}
        self._memory = MemoryModel()
        self._decided_at = -math.inf
        self._reason_not_to_share: str | None = None
        self._alone_until: dict[int, Progress | None] = {}  # by trial: where it ran out of memory; None for all of it
        self._retried: set[int] = set()  # the trials that have been given a card to themselves
        self._positions: dict[int, Progress] = {}  # of each slot's attempt, with the time that it has lost
        self._hosts = HostMemory()
        self._endings = BadEndings(
            is_own_loop=spec.capabilities is BUILT_IN_LOOP, ends_at_nan=spec.settings.objective.on_nan == "diverge"
        )
        for trial in planner.status().state.all_trials():  # what earlier drivers have seen
            peaks = [attempt.usage.peak_bytes or 0 for attempt in trial.attempts if attempt.usage]
            if trial.score is not None and any(peaks):
                self._memory.observe(trial.number, trial.params, max(peaks))

    # What happens in the pool.

    def on_open(self, slot: Slot) -> None:
        """Takes a slot that is about to start."""
        if card := self._card_of(slot):
            card.policy.add_worker(slot.index)

    def on_close(self, slot: Slot) -> None:
        """Takes a slot that has closed."""
        self._hosts.forget(slot.index)
        self._endings.forget(slot.index)
        if card := self._card_of(slot):
            card.started.discard(slot.index)
            card.policy.remove_worker(slot.index, self._clock())

    def on_failed_guest(self, slot: Slot, error: str) -> None:
        """Stops a card from growing for a while. It may be full, or take only one process."""
        logger.debug("A guest could not start: %s", error)
        if card := self._card_of(slot):
            self._back_off(card, len(card.started), "a further worker could not start")
            card.policy.workers_wanted = 1

    def on_report(self, slot: Slot, report: WorkerReport) -> None:
        """Takes a report before the planner does, and marks in it the time that the trial has lost to sharing."""
        assert slot.worker
        now = self._clock()
        card = self._card_of(slot) or self._add_card(slot.worker.card, report)
        policy = card.policy
        policy.add_worker(slot.index)
        card.started.add(slot.index)
        if not slot.share.card:
            card.held_at = now
        if report.host_memory:
            cards = [other for other in self._cards.values() if other.node == card.node]
            on_node = [index for other in cards for index in other.policy.workers]
            self._hosts.note(slot.index, *report.host_memory, node=card.node, slots_on_node=on_node)
        is_resident = report.is_resident or not (slot.is_new or policy.knows_peaks)  # where nothing can be seen
        policy.on_residence(slot.index, is_resident=is_resident)
        if policy.has_shared(slot.index):
            self._endings.withhold_failed_final(slot.index, report)
        if slot.attempt and slot.attempt.kind is AttemptKind.TRAIN:
            mark_lost_time(report, self._positions[slot.index], policy.speed(slot.index))
            if report.at:
                self._positions[slot.index] = report.at
            if report.stride:
                policy.on_progress(slot.index, *report.stride, now)
            for message in report.messages:
                if isinstance(message, SetUp):
                    policy.on_setup(slot.index, message.seconds)
                elif isinstance(message, Evaluated) and self._has_shown_its_peak(message):
                    del self._alone_until[message.trial]
                    policy.release(slot.index)
        reading = report.cards[-1] if report.cards else None
        if reading and reading.used_bytes is not None and reading.free_bytes is not None:
            peak = report.usage.peak_bytes if slot.attempt and report.usage else None
            total = reading.used_bytes + reading.free_bytes
            policy.on_load(slot.index, Load(total, reading.used_bytes, reading.utilisation, peak), now)
        if policy.has_shared(slot.index):
            self._endings.withhold_divergence(slot.index, report)

    def on_end(self, slot: Slot, report: WorkerReport) -> None:
        """Takes the last report of a slot's attempt. A bad end that sharing may have caused becomes a retry alone."""
        card, outcome = self._card_of(slot), report.outcome
        assert card and outcome and slot.attempt
        policy, trial = card.policy, slot.attempt.number
        withheld = self._endings.take_withheld(slot.index)
        has_sign = may_stem_from_sharing(outcome) or (outcome.state.has_crashed and policy.was_tight(slot.index))
        if policy.has_shared(slot.index) and (has_sign or self._endings.is_doubted(outcome)):
            report.outcome = retry_alone(outcome.reason)
            self.run_alone(trial, until=outcome.at or self._positions[slot.index])
            if has_sign and policy.running > 1:
                self._back_off(card, policy.running - 1, CROWDED)
                card.crowded_out.add(trial)
                if (greediest := policy.greediest()) not in (None, slot.index):
                    self._pause({greediest: "it took more memory than expected, and another trial ran out"})
        else:
            report.messages += withheld
            if not has_sign:
                self._endings.believe(outcome)
            if outcome.state.has_crashed:
                for other in self._cards.values():
                    other.clear_of_blame(trial)
        has_trained = slot.attempt.kind is AttemptKind.TRAIN and outcome.state.is_trained
        policy.end(slot.index, self._clock(), has_trained=has_trained)

    def run_alone(self, trial: int, until: Progress | None = None) -> None:
        """Gives a trial a card to itself: until it is past a place, or for good if it has needed that before."""
        self._alone_until[trial] = None if trial in self._retried else until
        self._retried.add(trial)

    def tick(self) -> list[Attempt]:
        """Lets each card decide. Returns the attempts that were waiting for a card that has no worker any more."""
        now = self._clock()
        if now - self._decided_at < DECIDE_SECONDS:
            return []
        self._decided_at = now
        stranded: list[Attempt] = []
        cards = [card for card in self._cards.values() if card.started]
        for card in self._cards.values():
            if not card.started:
                stranded += card.waiting
                card.waiting.clear()
        informed = rules.informed_trials(self._settings.search, self._planner.status())

        def usefulness(trials: int) -> float:
            return rules.usefulness(trials * len(cards), informed)

        for card in cards:
            bounds = self._bounds(card, cards, informed)
            card.most_slots = max(1, min(bounds.values()))
            if choice := card.policy.decide(
                now, (card.back_off if now < card.backs_off_until else {}) | bounds, usefulness
            ):
                logger.debug("Card %s runs %d at once: %s; gains %s", card.key, *choice)
                gains = {str(level): gain for level, gain in choice.gains.items()}
                self._planner.on_packing(
                    PackingChanged(card=card.key, trials=choice.trials, reason=choice.reason, gains=gains)
                )
            self._pause(card.policy.must_yield(now))
        return stranded

    # Which workers there should be.

    def places(self) -> int:
        """Returns how many trials can run at once."""
        holders = sum(not slot.share.card for slot in self._pool.slots.values())
        return holders + sum(
            max(0, min(card.policy.limit, len(card.policy.workers)) - 1) for card in self._cards.values()
        )

    def next_guest(self, useful_workers: float) -> Share | None:
        """Returns the share of a guest that should start, in a search that could keep this many workers busy."""
        holders = [slot for slot in self._pool.slots.values() if not slot.share.card]
        if len(holders) + self._pool.guests >= useful_workers:
            return None
        sizes = {}
        for slot in holders:
            card = self._card_of(slot)
            if slot.worker and card and not card.waiting and card.policy.wants_worker():
                sizes[slot.worker.card] = len(card.policy.workers)
        if not sizes:
            return None
        return replace(self._pool.share, gpu=0, card=min(sizes, key=sizes.__getitem__))

    def keeps(self, slot: Slot) -> bool:
        """Returns whether a worker stays though it has long been idle, as a card's holder or ahead of its need."""
        card = self._card_of(slot)
        assert card
        if not slot.share.card and (card.waiting or len(card.started) > 1):
            return True
        return len(card.policy.workers) <= card.policy.workers_wanted and self._planner.can_start()

    def is_surplus(self, slot: Slot) -> bool:
        """Returns whether a free worker has to close, since its memory is needed or nobody holds its card."""
        card = self._card_of(slot)
        assert card
        if not slot.share.card:
            return False
        policy = card.policy
        if len(policy.workers) > card.most_slots or self._clock() - card.held_at > PATIENCE_SECONDS:
            return True
        is_wanted_whole = policy.is_taken or any(map(self._must_be_alone, card.waiting[:1]))
        return slot.index in policy.occupants and len(policy.occupants) > (
            1 if is_wanted_whole else policy.most_workers
        )

    # What they run.

    def has_place(self, slot: Slot) -> bool:
        """Returns whether a free worker may take another attempt. None overtakes one that waits for memory."""
        card = self._card_of(slot)
        return card is not None and not card.waiting and card.policy.has_place()

    def take_waiting(self, slot: Slot) -> Attempt | None:
        """Returns the attempt that has waited for the card of this free worker, if it can run now."""
        card = self._card_of(slot)
        if card and card.waiting and self._can_run(card, slot, card.waiting[0], self._clock() - card.waiting_since):
            card.admitted = card.waiting.pop(0)
            return card.admitted
        return None

    def admit(self, slot: Slot, attempt: Attempt) -> bool:
        """Returns whether the attempt starts on this worker. If not, it waits for the card."""
        card = self._card_of(slot)
        assert card
        if not self._reason_not_to_share and (reason := rules.reason_not_to_share(self._settings, attempt.loop)):
            self._reason_not_to_share = reason
            if self._settings.resources.gpu == "shared":
                self._warn(f"Each trial gets a whole card despite `gpu: shared`, since {reason}.")
        if attempt is not card.admitted and not self._can_run(card, slot, attempt, 0):
            card.waiting.append(attempt)
            card.waiting_since = self._clock()
            return False
        self._positions[slot.index] = attempt.checkpoint_at
        is_alone = self._must_be_alone(attempt)
        card.policy.begin(slot.index, attempt.number, attempt.params, self._clock(), is_alone=is_alone)
        return True

    def queues(self) -> list[list[Attempt]]:
        """Returns the attempts that wait for each card."""
        return [card.waiting for card in self._cards.values()]

    def has_shared(self, slot: Slot) -> bool:
        """Returns whether another worker has held some of the slot's card during its attempt."""
        card = self._card_of(slot)
        return card is not None and card.policy.has_shared(slot.index)

    def _card_of(self, slot: Slot) -> SharedCard | None:
        return self._cards.get(slot.worker.card if slot.worker else slot.share.card or "")

    def _add_card(self, name: str, report: WorkerReport) -> SharedCard:
        """Takes the first report from a card, whose first reading was made before the worker took any memory."""
        before = report.cards[0] if report.cards else None
        used = before.used_bytes if before else None
        now = self._clock()
        policy = CardPolicy(self._memory, used or 0, now)
        card = self._cards[name] = SharedCard(
            before.card.key if before else name, node_and_devices(name)[0], policy, now
        )
        if used is None:
            card.back_off = {"NVML cannot read the card's memory": 1}
            card.backs_off_until = math.inf
        return card

    def _must_be_alone(self, attempt: Attempt) -> bool:
        return attempt.number in self._alone_until or self._reason_not_to_share is not None

    def _has_shown_its_peak(self, evaluation: Evaluated) -> bool:
        """Returns whether a trial that runs alone has got past the place at which it ran out of memory."""
        failed_at = self._alone_until.get(evaluation.trial)
        return failed_at is not None and evaluation.at.is_ahead_of(failed_at)

    def _can_run(self, card: SharedCard, slot: Slot, attempt: Attempt, waited: float) -> bool:
        policy = card.policy
        if self._must_be_alone(attempt):
            return policy.occupants <= {slot.index}
        return policy.has_place() and policy.fits(slot.index, attempt.number, attempt.params, waited)

    def _bounds(self, card: SharedCard, cards: list[SharedCard], informed_trials: float) -> dict[str, float]:
        """Returns the most trials that the node and the search file allow on a card, by the words for it."""
        node = self._pool.nodes.get(card.node, {})
        concurrency = self._settings.search.concurrency or math.inf
        on_node = sum(other.node == card.node for other in cards)
        # Each card of the node keeps its part of the cores, unless the search will not use them all.
        parts = on_node if len(cards) >= concurrency else max(on_node, node.get("GPU", 0))
        bounds = {self._reason_not_to_share: 1.0} if self._reason_not_to_share else {}
        bounds["the node's cores allow no more"] = Share(self._pool.share.cpu, 0).ranks_on(node) / parts
        bounds["the host's memory holds no more"] = self._hosts.capacity(card.node) / on_node
        bounds["search.concurrency allows no more"] = (concurrency + len(cards) - 1) / len(cards)
        most_informed = rules.most_at_once(self._settings.search, informed_trials)
        bounds["more would leave the sampler too few results"] = most_informed / len(cards)
        return bounds

    def _back_off(self, card: SharedCard, trials: int, reason: str) -> None:
        card.limit_to(trials, reason, self._clock())
        self._decided_at = -math.inf

    def _pause(self, reasons: dict[int, str]) -> None:
        """Has the trials of the slots with these indices pause, where that loses no training."""
        for slot in self._pool.slots.values():
            reason = reasons.get(slot.index)
            if slot.worker and slot.attempt and reason and (decision := self._planner.make_way(slot.attempt, reason)):
                slot.worker.tell(decision)
