"""Applies each card's policy to the pool. Nothing here needs Ray.

Ray cannot change an actor's share of a GPU, and chooses the card for a fraction by itself. So a card's first worker
holds all of it. Further workers are its guests: they hold only cores, on the same node, and are shown the same card.
"""

from __future__ import annotations

import logging
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tuner.cluster.packing import rules
from tuner.cluster.packing.memory import MemoryModel
from tuner.cluster.packing.policy import CardPolicy, Load
from tuner.cluster.pool.retries import may_stem_from_sharing, retry_alone
from tuner.cluster.pool.share import Share, node_and_devices
from tuner.cluster.pool.worker_pool import Slot, WorkerPool
from tuner.core.capabilities import BUILT_IN_LOOP
from tuner.core.decisions import Outcome
from tuner.core.progress import Progress
from tuner.core.states import AttemptKind, Cause, TrialState
from tuner.engine.mailbox import WorkerReport
from tuner.planning.attempts import Attempt
from tuner.planning.messages import Message, SetUp, Trained
from tuner.planning.planner import Planner
from tuner.record.events import CheckpointSaved, Evaluated, FinalEvaluated, Measured, PackingChanged
from tuner.spec.search_file import SearchFile

logger = logging.getLogger(__name__)

DECIDE_SECONDS = 0.25
PATIENCE_SECONDS = 60  # that guests wait for a new holder of their card, and for which a card first backs off
SPARE_HOST_WORKERS = 2  # the host keeps the memory of this many free
_CROWDED = "a trial has failed beside the others"


@dataclass(eq=False)
class _Card:
    """A card that a worker of the search has held."""

    key: str  # by which the record knows it
    node: str
    policy: CardPolicy
    held_at: float  # when its holder last reported
    started: set[int] = field(default_factory=set)  # the indices of its slots that have a worker
    waiting: list[Attempt] = field(default_factory=list)  # for its memory
    waiting_since: float = 0.0
    admitted: Attempt | None = None  # the last whose wait has ended
    back_off: dict[str, float] = field(default_factory=dict)  # the most trials for now, by the reason
    backs_off_until: float = -math.inf
    setbacks: int = 0
    crowded_out: set[int] = field(default_factory=set)  # the trials for which it has backed off
    most_slots: float = 1  # that its node and the search file allow, whether or not they touch the card


def _with_lost_time(message: Message, stamp: Callable[[Progress], Progress]) -> Message:
    if isinstance(message, Measured | CheckpointSaved):
        return replace(message, at=stamp(message.at))
    if isinstance(message, Trained) and message.outcome.at:
        return Trained(replace(message.outcome, at=stamp(message.outcome.at)))
    return message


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
        self._is_own_loop = spec.capabilities is BUILT_IN_LOOP  # which catches no error, so it hides none
        self._pool = pool
        self._planner = planner
        self._warn = warn
        self._clock = clock
        self._cards: dict[str, _Card] = {}
        self._memory = MemoryModel()
        self._decided_at = -math.inf
        self._reason_not_to_share: str | None = None
        self._alone_until: dict[int, Progress | None] = {}  # by trial: where it ran out of memory; None for all of it
        self._retried: set[int] = set()  # the trials that have been given a card to themselves
        self._own_endings: set[str] = set()  # the kinds of bad ending that have come alone, with memory to spare
        self._divergences: dict[int, list[Message]] = {}  # of slots whose attempts have yet to end
        self._positions: dict[int, Progress] = {}  # of each slot's attempt, with the time that it has lost
        self._failed_finals: dict[int, Outcome] = {}  # of slots whose attempts have yet to end
        self._host_bytes: dict[int, int] = {}  # of each slot
        self._host_capacity: dict[str, float] = {}  # the workers that each node's memory holds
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
        self._host_bytes.pop(slot.index, None)
        self._failed_finals.pop(slot.index, None)
        self._divergences.pop(slot.index, None)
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
            self._note_host(slot, card.node, *report.host_memory)
        is_resident = report.is_resident or not (slot.is_new or policy.knows_peaks)  # where nothing can be seen
        policy.on_residence(slot.index, is_resident=is_resident)
        if policy.has_shared(slot.index):
            self._withhold_failed_final(slot, report)
        if slot.attempt and slot.attempt.kind is AttemptKind.TRAIN:
            self._mark_lost_time(slot, report, policy.speed(slot.index))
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
            self._withhold_divergence(slot, report)

    def on_end(self, slot: Slot, report: WorkerReport) -> None:
        """Takes the last report of a slot's attempt. A bad end that sharing may have caused becomes a retry alone."""
        card, outcome = self._card_of(slot), report.outcome
        assert card and outcome and slot.attempt
        policy, trial = card.policy, slot.attempt.number
        withheld = self._divergences.pop(slot.index, [])
        has_sign = may_stem_from_sharing(outcome) or (outcome.state.has_crashed and policy.was_tight(slot.index))
        # The user's code may have caught the error in silence, so each kind of bad end is doubted until it comes alone.
        could_hide = outcome.state is TrialState.DIVERGED or outcome.cause in (Cause.EXCEPTION, Cause.BAD_REPORT)
        kind = re.sub(r"\d+", "", (outcome.reason or "").partition("\n")[0])
        is_doubted = could_hide and not self._is_own_loop and kind not in self._own_endings
        if policy.has_shared(slot.index) and (has_sign or is_doubted):
            report.outcome = retry_alone(outcome.reason)
            self.run_alone(trial, until=outcome.at or self._positions[slot.index])
            if has_sign and policy.running > 1:
                self._back_off(card, policy.running - 1, _CROWDED)
                card.crowded_out.add(trial)
                if (greediest := policy.greediest()) not in (None, slot.index):
                    self._pause({greediest: "it took more memory than expected, and another trial ran out"})
        else:
            report.messages += withheld
            if could_hide and not has_sign:
                self._own_endings.add(kind)
            if outcome.state.has_crashed:
                self._clear_of_blame(trial)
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

    def _card_of(self, slot: Slot) -> _Card | None:
        return self._cards.get(slot.worker.card if slot.worker else slot.share.card or "")

    def _add_card(self, name: str, report: WorkerReport) -> _Card:
        """Takes the first report from a card, whose first reading was made before the worker took any memory."""
        before = report.cards[0] if report.cards else None
        used = before.used_bytes if before else None
        now = self._clock()
        policy = CardPolicy(self._memory, used or 0, now)
        card = self._cards[name] = _Card(before.card.key if before else name, node_and_devices(name)[0], policy, now)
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

    def _can_run(self, card: _Card, slot: Slot, attempt: Attempt, waited: float) -> bool:
        policy = card.policy
        if self._must_be_alone(attempt):
            return policy.occupants <= {slot.index}
        return policy.has_place() and policy.fits(slot.index, attempt.number, attempt.params, waited)

    def _bounds(self, card: _Card, cards: list[_Card], informed_trials: float) -> dict[str, float]:
        """Returns the most trials that the node and the search file allow on a card, by the words for it."""
        node = self._pool.nodes.get(card.node, {})
        concurrency = self._settings.search.concurrency or math.inf
        on_node = sum(other.node == card.node for other in cards)
        # Each card of the node keeps its part of the cores, unless the search will not use them all.
        parts = on_node if len(cards) >= concurrency else max(on_node, node.get("GPU", 0))
        bounds = {self._reason_not_to_share: 1.0} if self._reason_not_to_share else {}
        bounds["the node's cores allow no more"] = Share(self._pool.share.cpu, 0).ranks_on(node) / parts
        bounds["the host's memory holds no more"] = self._host_capacity.get(card.node, math.inf) / on_node
        bounds["search.concurrency allows no more"] = (concurrency + len(cards) - 1) / len(cards)
        most_informed = rules.most_at_once(self._settings.search, informed_trials)
        bounds["more would leave the sampler too few results"] = most_informed / len(cards)
        return bounds

    def _back_off(self, card: _Card, trials: int, reason: str) -> None:
        """Limits a card after a failure that its readings did not foretell, for twice as long as the last time."""
        now = self._clock()
        if now >= card.backs_off_until:
            card.backs_off_until = now + PATIENCE_SECONDS * 2**card.setbacks
            card.setbacks += 1
            card.back_off = {}
            card.crowded_out.clear()
        card.back_off[reason] = min(trials, card.back_off.get(reason, trials))
        self._decided_at = -math.inf

    def _clear_of_blame(self, trial: int) -> None:
        """Lifts a limit that is due only to this trial, which has now failed alone too."""
        for card in self._cards.values():
            if card.crowded_out == {trial} and card.back_off.keys() == {_CROWDED}:
                card.backs_off_until = -math.inf
                card.setbacks -= 1
            card.crowded_out.discard(trial)

    def _note_host(self, slot: Slot, node: str, own_bytes: int, free_bytes: int) -> None:
        self._host_bytes[slot.index] = max(own_bytes, self._host_bytes.get(slot.index, 0))
        cards = [card for card in self._cards.values() if card.node == node]
        sizes = [self._host_bytes.get(index, 0) for card in cards for index in card.policy.workers]
        if all(sizes) or free_bytes < max(sizes):  # a worker that is starting holds an unknown part of its memory
            self._host_capacity[node] = (free_bytes + sum(sizes)) / max(sizes) - SPARE_HOST_WORKERS

    def _withhold_failed_final(self, slot: Slot, report: WorkerReport) -> None:
        """Turns a final evaluation that sharing may have spoilt into the attempt's failure, so that it runs again."""
        for message in list(report.messages):
            if isinstance(message, FinalEvaluated) and message.error:
                failure = Outcome(TrialState.FAILED, message.error)
                if may_stem_from_sharing(failure):
                    report.messages.remove(message)
                    self._failed_finals[slot.index] = failure
        if report.outcome:
            report.outcome = self._failed_finals.pop(slot.index, report.outcome)

    def _withhold_divergence(self, slot: Slot, report: WorkerReport) -> None:
        """Keeps a score that ends its trial off the record, until the outcome shows whether it counts."""
        ends_at_nan = self._settings.objective.on_nan == "diverge"
        messages, report.messages = report.messages, []
        for message in messages:
            if isinstance(message, Evaluated) and message.score is None and (message.is_returned or ends_at_nan):
                self._divergences.setdefault(slot.index, [])
            self._divergences.get(slot.index, report.messages).append(message)

    def _mark_lost_time(self, slot: Slot, report: WorkerReport, speed: float) -> None:
        earlier = self._positions[slot.index]

        def stamp(at: Progress) -> Progress:
            lost = earlier.lost_seconds + (at.seconds - earlier.seconds) * (1 - speed)
            return replace(at, lost_seconds=min(max(0.0, lost), at.seconds))

        report.messages = [_with_lost_time(message, stamp) for message in report.messages]
        if report.outcome and report.outcome.at:
            report.outcome = replace(report.outcome, at=stamp(report.outcome.at))
        if report.at:
            report.at = self._positions[slot.index] = stamp(report.at)

    def _pause(self, reasons: dict[int, str]) -> None:
        """Has the trials of the slots with these indices pause, where that loses no training."""
        for slot in self._pool.slots.values():
            reason = reasons.get(slot.index)
            if slot.worker and slot.attempt and reason and (decision := self._planner.make_way(slot.attempt, reason)):
                slot.worker.tell(decision)
