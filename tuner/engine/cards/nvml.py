"""Reads GPUs through NVIDIA's management library. It changes no setting, and creates no CUDA context."""

from __future__ import annotations

import logging
import os
import socket
import time
from collections.abc import Collection
from typing import Any

import pynvml

from tuner.core.cards import Card, CardReading

logger = logging.getLogger(__name__)

EXCLUSIVE_PROCESS = 3  # NVML's number for that compute mode


def _ask(function: str, *arguments: object) -> Any:
    """Returns NVML's answer, or None. Each card and driver lacks some figures, and a search needs none of them."""
    try:
        return getattr(pynvml, function)(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):  # some drivers garble a card's name under WSL
        return None


def _from_thousandths(value: int | None) -> float | None:
    return None if value is None else value / 1000


class CardReader:
    """Reads one card.

    Args:
        handle: NVML's handle, or None for a card that it does not know, as one of another maker.
        index: The card's number if NVML has none for it.
    """

    def __init__(self, handle: object | None, index: int) -> None:
        self._handle = handle
        memory = self._ask("nvmlDeviceGetMemoryInfo")
        uuid = self._ask("nvmlDeviceGetUUID")
        whole = handle
        if uuid and uuid.startswith("MIG-"):
            whole = self._ask("nvmlDeviceGetDeviceHandleFromMigDeviceHandle")
        own_index = None if whole is None else _ask("nvmlDeviceGetIndex", whole)
        self.card = Card(
            node=socket.gethostname(),
            index=index if own_index is None else own_index,
            uuid=uuid,
            name=self._ask("nvmlDeviceGetName"),
            total_bytes=memory.total if memory else None,
        )

    def read(self, held_since: float = 0.0) -> CardReading:
        """Returns the card's state. A MIG instance knows only its memory."""
        memory = self._ask("nvmlDeviceGetMemoryInfo")
        rates = self._ask("nvmlDeviceGetUtilizationRates")
        joules = _from_thousandths(self._ask("nvmlDeviceGetTotalEnergyConsumption"))  # since Volta
        return CardReading(
            card=self.card,
            time=time.monotonic(),
            held_since=held_since,
            utilisation=rates.gpu / 100 if rates else None,
            used_bytes=memory.used if memory else None,
            free_bytes=memory.free if memory else None,
            joules=joules,
            watts=_from_thousandths(self._ask("nvmlDeviceGetPowerUsage")),
        )

    def memory_by_process(self) -> dict[int, int]:
        """Returns the bytes that each process holds. In a container, the ids may be those of the host."""
        processes = self._ask("nvmlDeviceGetComputeRunningProcesses") or []
        return {process.pid: process.usedGpuMemory for process in processes if process.usedGpuMemory}

    def is_exclusive(self) -> bool:
        """Returns whether the card's compute mode lets only one process use it."""
        return bool(self._ask("nvmlDeviceGetComputeMode") == EXCLUSIVE_PROCESS)

    def _ask(self, function: str) -> Any:
        return None if self._handle is None else _ask(function, self._handle)


def visible_cards() -> list[CardReader]:
    """Returns the cards that this process may use, in CUDA's order."""
    try:
        pynvml.nvmlInit()
        handles = [_ask("nvmlDeviceGetHandleByIndex", index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        logger.debug("NVML is not available: %s", error)
        handles = []
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", os.environ.get("HIP_VISIBLE_DEVICES"))
    names = map(str, range(len(handles))) if listed is None else map(str.strip, listed.split(","))
    readers: list[CardReader] = []
    for name in names:
        if name.isdecimal():
            readers.append(CardReader(handles[int(name)] if int(name) < len(handles) else None, int(name)))
        elif name.startswith(("GPU-", "MIG-")):
            readers.append(CardReader(_handle_by_uuid(name, handles), len(readers)))
        else:
            break  # as CUDA does, at `-1` or any other word
    return readers


def _handle_by_uuid(uuid: str, handles: Collection[object]) -> object | None:
    for handle in handles:  # CUDA also takes the first few digits, which NVML does not
        if handle is not None and (_ask("nvmlDeviceGetUUID", handle) or "").startswith(uuid):
            return handle
    found: object | None = _ask("nvmlDeviceGetHandleByUUID", uuid) if handles else None
    return found
