"""Samples a worker's cards, and the memory that its attempt takes on them."""

from __future__ import annotations

import math
import os
import re
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache

import psutil

from tuner.core.cards import CardReading
from tuner.core.usage import Activity, UsageMeter
from tuner.runners.command.startup.tuner_hooks.probe import SAMPLE_SECONDS, activity_of, torch_cuda, torch_peak_bytes

MAX_UNSENT_SAMPLES = 10_000  # an inline function may not report for days
FULL_CARD_WORDS = re.compile(  # libraries word a full card in many ways
    r"\bOOM\b|(?i:resource_?exhausted|out ?of ?memory)|unable to find an engine|CU(BLAS|DNN)_STATUS_|CUDA error"
)


def refused_allocations() -> int:
    """Returns how often torch has run out of a card's memory in this process, whoever has caught the error."""
    if cuda := torch_cuda():
        with suppress(RuntimeError):  # a failed kernel breaks every later call
            return sum(cuda.memory_stats(device).get("num_ooms", 0) for device in range(cuda.device_count()))
    return 0


def _brought_forward(reading: CardReading, now: float) -> CardReading:
    """Returns a reading as of a later time. Its energy moves with it, or the power between two readings would jump."""
    if reading.joules is None or reading.watts is None:
        return replace(reading, time=now)
    return replace(reading, time=now, joules=reading.joules + reading.watts * (now - reading.time))


@lru_cache(maxsize=1024)  # walking up the tree would take the interpreter from training twice a second
def _is_of_this_process(pid: int) -> bool:
    """Returns whether a process is this one, or one of its descendants."""
    with suppress(psutil.Error):
        return pid == os.getpid() or any(parent.pid == os.getpid() for parent in psutil.Process(pid).parents())
    return False


class CardMonitor:
    """Reads the cards that this process holds, in a thread, so that neither training nor a report waits for NVML.

    Args:
        gpus: How many it holds, which are the first of those that it can see. A fraction holds one.
        is_optional: Whether nothing has counted the cards, so that only those that NVML knows are held.
    """

    def __init__(self, gpus: float, *, is_optional: bool = False) -> None:
        self._held_since = time.monotonic()
        self._readers = []
        self._usage = UsageMeter()
        self._is_listed = False  # by NVML, among a card's processes
        self._training_thread: int | None = None
        self._is_closed = threading.Event()
        if gpus:
            from tuner.engine.cards.nvml import CardReader, visible_cards

            chosen = os.environ.get("TUNER_DEVICE", "").removeprefix("cuda:")
            first = int(chosen) if chosen.isdecimal() else 0
            self._readers = visible_cards()[first : first + math.ceil(gpus)]
            if is_optional:
                self._readers = [reader for reader in self._readers if reader.card.uuid]
            elif "CUDA_VISIBLE_DEVICES" not in os.environ and not self._readers:
                self._readers = [CardReader(None, index) for index in range(math.ceil(gpus))]
        self._latest = self._read()
        self._unsent = deque([self._latest], maxlen=MAX_UNSENT_SAMPLES)
        if self._readers:
            threading.Thread(target=self._sample, name="cards", daemon=True).start()

    def collect(self) -> list[CardReading]:
        """Returns the readings since the last call, oldest first. The latest are repeated with the present time."""
        readings = []
        while self._unsent:
            readings += self._unsent.popleft()
        return readings + [_brought_forward(reading, time.monotonic()) for reading in self._latest]

    @property
    def is_resident(self) -> bool:
        """Whether this process itself is seen to hold some of a card."""
        return self._is_listed or torch_cuda() is not None

    @contextmanager
    def measuring(self, usage: UsageMeter) -> Iterator[None]:
        """Credits the GPU memory of this process and its descendants to an attempt, within the block."""
        if self._readers and (cuda := torch_cuda()):
            with suppress(RuntimeError):  # a failed kernel breaks every later call, which the attempt will report
                cuda.empty_cache()  # or what an earlier attempt has reserved would count
                for device in range(cuda.device_count()):
                    cuda.reset_peak_memory_stats(device)
        self._usage = usage
        self._training_thread = threading.get_ident()
        try:
            yield
        finally:
            self._usage = UsageMeter()
            if self._readers:
                self._note_memory(usage)

    def close(self) -> None:
        """Stops the sampling."""
        self._is_closed.set()

    def _read(self) -> list[CardReading]:
        return [reader.read(self._held_since) for reader in self._readers]

    def _sample(self) -> None:
        while not self._is_closed.wait(SAMPLE_SECONDS):
            self._latest = self._read()
            self._unsent.append(self._latest)
            usage = self._usage
            self._note_memory(usage)
            if usage.activity is Activity.OTHER and (seen := activity_of(self._training_thread)):
                usage.attribute(SAMPLE_SECONDS, Activity(seen))

    def _note_memory(self, usage: UsageMeter) -> None:
        """NVML sees every library's memory, but only now and then, and seldom in a container. torch misses no peak."""
        for reader in self._readers:
            by_process = reader.memory_by_process()
            self._is_listed = os.getpid() in by_process
            usage.note_memory(sum(size for pid, size in by_process.items() if _is_of_this_process(pid)))
        usage.note_memory(torch_peak_bytes())
