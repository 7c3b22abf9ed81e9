"""A GPU, and what NVML says of it at one moment."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    """One GPU, or one MIG instance. Without NVML, only its node and its index are known."""

    node: str  # the host's name
    index: int  # as `nvidia-smi` numbers it
    uuid: str | None = None
    name: str | None = None
    total_bytes: int | None = None

    @property
    def key(self) -> str:
        """What tells it from the run's other cards, whichever driver or container sees it."""
        return self.uuid or f"{self.node}:{self.index}"


@dataclass(frozen=True)
class CardReading:
    """A whole card's state, other people's processes included. Whatever the card cannot say is None."""

    card: Card
    time: float = 0.0  # on the monotonic clock of the card's node, which all workers there share
    held_since: float = 0.0  # on that clock: when the worker that took the reading started
    utilisation: float | None = None  # the share of the time in which any kernel ran, from 0 to 1
    used_bytes: int | None = None
    free_bytes: int | None = None
    joules: float | None = None  # a counter, which started with the driver
    watts: float | None = None  # for the time that no counter covers
