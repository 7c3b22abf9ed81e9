"""Lets a schedule change the learning rates of a captured update."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

Group = dict[str, Any]


def groups_of(optimizers: Sequence[Optimizer]) -> list[Group]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def fixed_options(groups: list[Group]) -> list[Group]:
    """Returns the options that a capture builds into its kernels, which are all but the learning rates."""
    return [{**group, "lr": None, "params": len(group["params"])} for group in groups]


class DeviceRates:
    """A copy on the device of each group's learning rate. Schedulers and checkpoints go on seeing plain numbers."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: list[torch.Tensor] = []
        self._copied: dict[int, float] = {}

    def refresh(self, groups: list[Group]) -> None:
        """Copies the rates that have changed, without waiting for the device."""
        while len(self._tensors) < len(groups):
            self._tensors.append(torch.zeros((), dtype=torch.float32, device=self._device))
        for index, group in enumerate(groups):
            rate = group["lr"]
            if isinstance(rate, torch.Tensor) or self._copied.get(index) != rate:
                self._tensors[index].fill_(rate)
                self._copied[index] = rate

    @contextmanager
    def in_use(self, groups: list[Group], *, is_capturing: bool) -> Iterator[None]:
        """Has the fused groups read their rates from the device.

        Eager updates do so too. They then give the same bits as replays, and a pause changes nothing.
        """
        swapped = []
        for group, tensor in zip(groups, self._tensors, strict=False):
            if group.get("fused"):
                changes: Group = {"lr": tensor}
                if "capturable" in group:  # Adam demands it in a capture, and warns of it outside one
                    changes["capturable"] = is_capturing
                swapped.append((group, {key: group[key] for key in changes}))
                group.update(changes)
        try:
            yield
        finally:
            for group, own in swapped:
                group.update(own)
