"""The pool of workers: how many there are, and what each one holds. Nothing here needs Ray."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

from tuner.cluster.pool.share import NodeResources, Share, describe, node_and_devices
from tuner.planning.attempts import Attempt
from tuner.planning.messages import Reply


class WorkerHandle(Protocol):
    """The driver's end of a worker that has started."""

    pid: int
    card: str  # its node and GPU

    def start(self, attempt: Attempt | None, report_seconds: float) -> None:
        """Gives it an attempt, or none, and says how long it may wait for news before it reports."""

    def tell(self, reply: Reply) -> None:
        """Orders its attempt to end."""

    def kill(self) -> None:
        """Ends its process at once."""


@dataclass
class Slot:
    """A place in the pool, which is one of Tune's trials. Its worker runs one attempt after another."""

    index: int
    share: Share  # for good, since Ray cannot change what an actor holds
    worker: WorkerHandle | None = None  # None while it starts
    attempt: Attempt | None = None
    since: float = field(default_factory=time.monotonic)  # when it last became busy or idle
    attempts_started: int = 0
    must_close: bool = False  # as soon as it has no attempt

    @property
    def is_new(self) -> bool:
        """Whether its process has never had an attempt."""
        return self.attempts_started == 0

    @property
    def was_used(self) -> bool:
        """Whether its process had trained before it took its present attempt."""
        return self.attempts_started > 1

    @property
    def seconds(self) -> float:
        """For how long it has been busy or idle."""
        return time.monotonic() - self.since


class WorkerPool:
    """Keeps the slots, and knows how many the cluster has room for.

    Args:
        share: What each worker holds, unless it is a guest on another's card.
        nodes: The resources of each live node, by its id.
        can_grow: Whether the cluster has an autoscaler.

    Attributes:
        slots: The workers, and those that are starting, by Tune's id of the trial.
        excluded_nodes: The nodes on which no worker may start.

    Raises:
        ValueError: If no worker could ever run.
    """

    def __init__(self, share: Share, nodes: Mapping[str, NodeResources], *, can_grow: bool = False) -> None:
        self.share = share
        self.nodes = nodes
        self.slots: dict[str, Slot] = {}
        self.excluded_nodes: set[str] = set()
        self._can_grow = can_grow
        if not can_grow and not self.capacity:
            raise ValueError(self.shortfall(share))

    # What the cluster has room for.

    @property
    def capacity(self) -> int:
        """How many workers fit on the nodes that are not excluded."""
        ranks = sum(self.share.ranks_on(has) for node, has in self.nodes.items() if node not in self.excluded_nodes)
        return ranks // self.share.ranks

    def usable_nodes(self) -> set[str]:
        """Returns the nodes that are not excluded, and have room for a rank."""
        return {node for node, has in self.nodes.items() if self.share.ranks_on(has)} - self.excluded_nodes

    def shortfall(self, share: Share) -> str:
        """Returns a sentence that sets a share beside the cluster's nodes."""
        sizes = Counter(describe(node.get("CPU", 0), node.get("GPU", 0)) for node in self.nodes.values())
        groups = []
        for size, number in sizes.items():
            noun = "node" if number == 1 else "nodes"
            groups.append(f"{number} {noun} with {size}")
        return f"a trial asks for {share}, and the cluster has {'; '.join(groups)}."

    # Which slots there are.

    def has_room(self, useful_workers: float) -> bool:
        """Returns whether a slot that is no guest may open, in a search that could keep this many workers busy."""
        room = self.capacity
        if self._can_grow:  # asking for more than fits is what makes an autoscaler grow
            room += max(1, room // 2)
        # A slot that waits for a whole card among fractions may never find room, so it does not hold a place.
        slots = [slot for slot in self.slots.values() if not slot.share.card]
        taken = sum(bool(slot.worker) or slot.share == self.share for slot in slots)
        return not taken or (taken < room and taken + self.guests < useful_workers)

    @property
    def guests(self) -> int:
        """The number of slots on cards that others hold. One that was asked for on a lost node never starts."""
        cards = [slot.share.card for slot in self.slots.values() if slot.share.card]
        return sum(node_and_devices(card)[0] in self.nodes for card in cards)

    def open(self, key: str, share: Share) -> Slot:
        """Adds a slot that is about to start, with the lowest index that is free."""
        taken = {slot.index for slot in self.slots.values()}
        self.slots[key] = Slot(next(index for index in count() if index not in taken), share)
        return self.slots[key]

    def close(self, key: str) -> Slot | None:
        """Removes a slot, and returns it unless it was gone already."""
        return self.slots.pop(key, None)

    def workers(self) -> list[WorkerHandle]:
        """Returns the workers that have started."""
        return [slot.worker for slot in self.slots.values() if slot.worker]
