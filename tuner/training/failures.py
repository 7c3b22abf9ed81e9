"""How an exception ends a leg."""

from __future__ import annotations

import re
import traceback
from pathlib import Path

import torch

from tuner.errors import StorageError, TaskError
from tuner.record.ledger import Event
from tuner.record.storage import is_disk_full
from tuner.search.faults import DAMAGED_FILE, OUT_OF_MEMORY, STORAGE
from tuner.training.files import DamagedFile

LONGEST_TEXT = 8000
_OWN_CODE = str(Path(__file__).parents[1])
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|_ALLOC_FAILED", re.IGNORECASE)


def users_traceback(error: BaseException) -> str:
    """From the first frame that is not the loop's own."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith((_OWN_CODE, "<frozen")):
        frames = frames.tb_next
    frames = frames or (None if isinstance(error, TaskError) else error.__traceback__)
    return "".join(traceback.format_exception(type(error), error, frames))[-LONGEST_TEXT:]


def ending_for(error: BaseException) -> Event:
    if isinstance(error, DamagedFile):
        return {"state": "paused", "reason": str(error), "cause": DAMAGED_FILE, "path": error.file["path"]}
    if isinstance(error, StorageError) or is_disk_full(error):
        reason = str(error) if isinstance(error, StorageError) else "the disk is full (no space left on the device)"
        return {"state": "paused", "reason": reason, "cause": STORAGE}
    message = str(error)[: LONGEST_TEXT // 8]
    reason = message if isinstance(error, TaskError) else f"{type(error).__name__}: {message}"
    ending = {"state": "failed", "reason": reason, "cause": "exception", "traceback": users_traceback(error)}
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and _NO_MEMORY.search(message)
    ):
        ending |= {"reason": f"out of memory: {reason}", "cause": OUT_OF_MEMORY}
    return ending
