"""Tells the worker how much GPU memory torch has taken, and what the script is seen to spend its time on."""

from __future__ import annotations

import atexit
import os
import threading
from typing import Any

from tuner_connection import SOCKET_VARIABLE, USAGE, Connection, is_first_rank

from .probe import SAMPLE_SECONDS, activity_of, torch_peak_bytes


def hook_cuda(module: Any) -> None:
    """Starts to sample once the script first uses CUDA, so that a process that never does gets no thread."""
    if SOCKET_VARIABLE in os.environ and hasattr(module, "_lazy_call"):
        module._lazy_call(_start)


def _start() -> None:
    is_exiting = threading.Event()
    thread = threading.Thread(target=_sample, args=(is_exiting,), name="tuner-usage", daemon=True)
    thread.start()
    atexit.register(thread.join, SAMPLE_SECONDS)  # these run in reverse, and leave time for one last sample
    atexit.register(is_exiting.set)


def _sample(is_exiting: threading.Event) -> None:
    try:
        worker = Connection()
        is_last = False
        while not is_last:
            is_last = is_exiting.wait(SAMPLE_SECONDS)
            activity = activity_of(threading.main_thread().ident) if is_first_rank() else None
            worker.send(source=USAGE, metrics={"peak_bytes": torch_peak_bytes()}, context=activity or "")
    except (OSError, KeyError):  # the trial is over, or the script has cleared its environment
        return
