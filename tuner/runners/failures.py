"""How an exception ends an attempt."""

from __future__ import annotations

import errno
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

from tuner.core.decisions import Outcome
from tuner.core.states import Cause, TrialState
from tuner.errors import DamagedFile, ReportError, StorageError, TaskError
from tuner.secrets.redaction import redact
from tuner.storage.store import is_disk_full

MAX_TRACEBACK_LENGTH = 8000
MAX_MESSAGE_LENGTH = 1000
_OWN_CODE = str(Path(__file__).parents[1])
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|_ALLOC_FAILED", re.IGNORECASE)
# What a network file system or a remote data source raises while it is briefly away.
_TRANSIENT_ERRNOS = (
    errno.ESTALE,
    errno.EIO,
    errno.EAGAIN,
    errno.EBUSY,
    errno.EINTR,
    errno.ETIMEDOUT,
    errno.ECONNRESET,
    errno.ECONNABORTED,
    errno.ENOTCONN,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
)
# A DataLoader raises its worker's error anew from the text alone, so the number survives only there.
_TRANSIENT_TEXT = re.compile(
    rf"(\[Errno|\(os error) ({'|'.join(map(str, _TRANSIENT_ERRNOS))})[\])]"  # as Python and Rust write it
    r"|Stale file handle|is killed by signal: (Killed|Terminated)"
)
# torch.save and safetensors say only that a write has failed.
FULL_DISK_TEXT = re.compile(
    r"(?i:no space left on device|disk quota exceeded|disk is full)|ENOSPC|StorageFull"
    r"|PytorchStreamWriter failed writing|inline_container.*unexpected pos|basic_ios::clear: iostream error"
)
_TRANSIENT_CLASSES = {"ConnectionError", "TimeoutError", "Timeout", "TimeoutException"}  # by name, for HTTP clients


def users_traceback(error: BaseException) -> str:
    """From the first frame that is not the loop's own."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith((_OWN_CODE, "<frozen")):
        frames = frames.tb_next
    frames = frames or (None if isinstance(error, TaskError) else error.__traceback__)
    return redact("".join(traceback.format_exception(type(error), error, frames)))[-MAX_TRACEBACK_LENGTH:]


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error and those that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def is_transient(error: BaseException) -> bool:
    """Returns whether the error may well be gone when the same work is tried again."""
    for link in _chain(error):
        if isinstance(link, OSError) and link.errno in _TRANSIENT_ERRNOS:
            return True
        if _TRANSIENT_TEXT.search(str(link)):
            return True
        if isinstance(link, BrokenPipeError):
            continue  # a ConnectionError by class, but nearly always a local pipe
        if any(kind.__name__ in _TRANSIENT_CLASSES for kind in type(link).__mro__):
            return True
    return False


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)[:MAX_MESSAGE_LENGTH]) is not None


def outcome_of(error: BaseException) -> Outcome:
    """Returns how an attempt ends that has raised this error."""
    if isinstance(error, DamagedFile):
        return Outcome(TrialState.PAUSED, str(error), Cause.DAMAGED_FILE, damaged_path=error.path)
    if isinstance(error, StorageError):
        return Outcome(TrialState.PAUSED, str(error), Cause.STORAGE)
    if is_disk_full(error) or any(FULL_DISK_TEXT.search(str(link)) for link in _chain(error)):
        return Outcome(TrialState.PAUSED, "the disk is full (no space left on the device)", Cause.STORAGE)
    reason = redact(str(error))[:MAX_MESSAGE_LENGTH]
    if not isinstance(error, TaskError):
        reason = f"{type(error).__name__}: {reason}"
    cause = Cause.EXCEPTION
    if isinstance(error, ReportError):
        cause = Cause.BAD_REPORT
    elif _is_out_of_memory(error):
        reason = f"out of memory: {reason}"
        cause = Cause.OUT_OF_MEMORY
    elif is_transient(error):
        cause = Cause.TRANSIENT
    return Outcome(TrialState.FAILED, reason, cause, users_traceback(error))
