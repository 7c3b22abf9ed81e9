"""Captures the kernels that a function launches."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch

T = TypeVar("T")


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """All trials of a worker use one stream, since cuBLAS keeps a workspace for each that it has seen."""
    return torch.cuda.Stream(device)


class CudaRecorder:
    """Records CUDA graphs on one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = _capture_stream(device)

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Runs a block on the stream of the captures, so that libraries set that up while they still may allocate."""
        usual = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            usual.wait_stream(self._stream)

    def record(self, launch: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """Calls `launch`, whose kernels are captured and not run.

        Returns:
            What it returned, and a function that runs the kernels. Each run writes into the same tensors.
        """
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as a loader's, may go on using the device.
        capture = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        with self.rehearsal(), warnings.catch_warnings(action="ignore"), capture, _refusing_to_wait():
            result = launch()
        return result, graph.replay


def _refuse(device: Any = None) -> None:
    raise RuntimeError("called torch.cuda.synchronize")


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Has torch raise before a wait reaches CUDA, which would leave the capture in a state that cannot be ended."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    synchronize = torch.cuda.synchronize
    torch.cuda.synchronize = _refuse  # which that mode lets pass
    try:
        yield
    finally:
        torch.cuda.synchronize = synchronize
        torch.cuda.set_sync_debug_mode(before)
