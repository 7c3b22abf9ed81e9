"""Copies batches to a GPU on a stream of their own, so that a copy runs beside the step before it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch

from tuner.training.data.batches import Drawn, on_device

MIN_OVERLAPPED_BYTES = 2**18  # a smaller tensor is copied in less time than it takes to change streams


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns the same stream for all trials, since torch keeps a pool of memory for each stream."""
    return torch.cuda.Stream(device)


class _Transfer:
    """One batch on its way to the device."""

    def __init__(self, drawn: Drawn, device: torch.device, *, pin: bool) -> None:
        self._device = device
        self._overlapped: list[torch.Tensor] = []
        batch = on_device(drawn.batch, device, pin=pin, send=partial(_send, device, self._overlapped))
        self._drawn = _moved(drawn, batch)
        self._arrival = _copy_stream(device).record_event() if self._overlapped else None

    def receive(self) -> Drawn:
        """Returns the batch. The device waits for it before its next kernel, and the host does not wait at all."""
        if self._arrival is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(self._arrival)
            for tensor in self._overlapped:
                tensor.record_stream(stream)  # or a later copy could get its memory while the step still reads it
        return self._drawn


def _moved(drawn: Drawn, batch: Any) -> Drawn:
    return Drawn(batch, drawn.size, drawn.is_last, on_host=lambda: drawn.batch)


def _send(device: torch.device, overlapped: list[torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not is_plain or not tensor.is_cpu or tensor.requires_grad or tensor.nbytes < MIN_OVERLAPPED_BYTES:
        return tensor.to(device, non_blocking=True)
    with torch.cuda.stream(_copy_stream(device)):
        overlapped.append(tensor.to(device, non_blocking=True))
    return overlapped[-1]


def copied(batches: Iterator[Drawn], device: torch.device, *, pin: bool, reads_ahead: bool) -> Iterator[Drawn]:
    """Yields each batch on the device.

    Args:
        batches: The batches on the host.
        device: Where they go.
        pin: Whether to copy through pinned memory.
        reads_ahead: Whether a batch's copy starts before the one before it is yielded. Otherwise it overlaps only the
            work that the device still has queued.
    """
    if device.type != "cuda":
        for drawn in batches:
            yield _moved(drawn, on_device(drawn.batch, device, pin=pin))
        return
    waiting: list[_Transfer] = []
    for drawn in batches:
        waiting.append(_Transfer(drawn, device, pin=pin))
        if len(waiting) > reads_ahead:
            yield waiting.pop(0).receive()
    if waiting:
        yield waiting.pop().receive()
