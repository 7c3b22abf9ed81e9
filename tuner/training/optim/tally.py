"""Counts applied and skipped updates, logs their numbers, and says when a trial has diverged."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tuner.training.data.batches import Batches, has_only_ignored_labels
from tuner.training.devices import Readout
from tuner.training.optim.reductions import Terms

MIN_FINAL_SKIPS = 3  # in a row, for a trial that ends with them to count as diverged
# How far the host may run ahead of a GPU. The card has work while the host reads an earlier update's numbers, and the
# trial's clock stays close to the card's.
UPDATES_IN_FLIGHT = 2
NOTHING_COUNTED = "no batch had an example that counts"


@dataclass(frozen=True)
class QueuedUpdate:
    """An update that the device applies or skips by itself. Its tensors may not be computed yet."""

    name: str
    terms: Terms
    norm: torch.Tensor
    is_skipped: torch.Tensor
    scale: torch.Tensor | float

    def numbers(self) -> list[Any]:
        return [self.is_skipped, self.scale, self.norm, *self.terms.values()]


class UpdateTally:
    """What has become of a trial's updates. The counts leave out those in flight until `settle` is called.

    Args:
        diverge_after: The skips in a row that mean divergence.
        log: Takes the name and value of each term of an update that was applied.
    """

    def __init__(self, diverge_after: int, log: Callable[[str, Any], None]) -> None:
        self.applied = 0
        self.skipped = 0
        self._diverge_after = diverge_after
        self._log = log
        self._skipped_in_a_row: Counter[str] = Counter()  # for each set of optimizers
        self._why_skipped = ""
        self._in_flight: deque[tuple[QueuedUpdate, Readout, Batches]] = deque()

    @property
    def is_behind(self) -> bool:
        """Whether there are updates in flight."""
        return bool(self._in_flight)

    def add_queued(self, update: QueuedUpdate, batches: Batches) -> None:
        """Takes an update whose outcome is read later."""
        readout = Readout(update.numbers())
        self._in_flight.append((update, readout, batches))
        self.settle(leave=UPDATES_IN_FLIGHT if readout.is_deferred else 0)

    def settle(self, *, leave: int = 0) -> None:
        """Waits for the updates in flight, but for the latest `leave`, and counts them."""
        while len(self._in_flight) > leave:
            update, readout, batches = self._in_flight.popleft()
            is_skipped, scale, norm, *values = readout.numbers()
            terms = dict(zip(update.terms, values, strict=True))
            if not is_skipped:
                self.add_applied(update.name, {**terms, "gradient_norm": norm})
            elif math.isnan(terms["loss"]) and all(map(has_only_ignored_labels, batches)):
                self.add_empty()
            else:
                self.add_skipped(update.name, terms["loss"], has_gradient=True, scale=scale)

    def add_applied(self, name: str, terms: dict[str, Any]) -> None:
        self.applied += 1
        self._skipped_in_a_row[name] = 0
        prefix = f"{name}/" if name else ""
        for term, value in terms.items():
            self._log(f"{prefix}{term}", value)

    def add_empty(self) -> None:
        """Counts an update in which no example counted. It is skipped, but it is no sign of divergence."""
        self.skipped += 1
        self._why_skipped = self._why_skipped or NOTHING_COUNTED

    def add_skipped(self, name: str, loss: float, *, has_gradient: bool, scale: float) -> None:
        self.skipped += 1
        if not math.isfinite(loss):
            self._why_skipped = f"the loss was {loss}"
        elif not has_gradient:
            self._why_skipped = "the loss had no gradient for the optimizers' parameters"
        elif scale > 1:
            return  # overflowing is how the scaler finds its scale
        else:
            self._why_skipped = "a gradient was not finite"
        self._skipped_in_a_row[name] += 1

    def divergence(self, *, is_over: bool = False) -> str | None:
        """Returns why the trial has diverged, or None if it has not.

        Args:
            is_over: Whether training has ended, and so had no time left for `loop.diverge_after` skips.
        """
        skips = max(self._skipped_in_a_row.values(), default=0)
        if not is_over:
            limit = self._diverge_after
        elif self.applied:
            limit = MIN_FINAL_SKIPS
        elif not skips and self._why_skipped == NOTHING_COUNTED:
            return NOTHING_COUNTED
        else:
            limit = 1
        if skips < limit:
            return None
        updates = "update" if skips == 1 else "updates"
        return f"{self._why_skipped} in {skips} {updates} in a row"

    def state_dict(self) -> dict[str, Any]:
        self.settle()
        return {
            "applied": self.applied,
            "skipped": self.skipped,
            "skipped_in_a_row": self._skipped_in_a_row.copy(),
            "why_skipped": self._why_skipped,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._in_flight.clear()
        self.applied = state["applied"]
        self.skipped = state["skipped"]
        self._skipped_in_a_row = Counter(state["skipped_in_a_row"])
        self._why_skipped = state["why_skipped"]
