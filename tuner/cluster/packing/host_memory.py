"""How many workers each node's own memory holds."""

from __future__ import annotations

import math
from collections.abc import Iterable

SPARE_HOST_WORKERS = 2  # the host keeps the memory of this many free


class HostMemory:
    """Follows the memory that workers take on their hosts."""

    def __init__(self) -> None:
        self._bytes: dict[int, int] = {}  # of each slot
        self._capacity: dict[str, float] = {}

    def note(self, slot: int, own_bytes: int, free_bytes: int, *, node: str, slots_on_node: Iterable[int]) -> None:
        """Takes what one worker holds, and what its node has free."""
        self._bytes[slot] = max(own_bytes, self._bytes.get(slot, 0))
        sizes = [self._bytes.get(index, 0) for index in slots_on_node]
        if all(sizes) or free_bytes < max(sizes):  # a worker that is starting holds an unknown part of its memory
            self._capacity[node] = (free_bytes + sum(sizes)) / max(sizes) - SPARE_HOST_WORKERS

    def forget(self, slot: int) -> None:
        """Takes a slot that has closed."""
        self._bytes.pop(slot, None)

    def capacity(self, node: str) -> float:
        """Returns the workers that a node's memory holds."""
        return self._capacity.get(node, math.inf)
