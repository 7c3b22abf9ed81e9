"""Sends all that a trial prints, from Python or from C, to that trial's log."""

from __future__ import annotations

import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tuner.errors import StorageError
from tuner.record.storage import LocalStore, Store
from tuner.record.trials import trial_folder
from tuner.search.legs import Leg

UPLOAD_SECONDS = 30
LONGEST_ECHO = 1 << 16


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


class TrialOutput:
    def __init__(self, store: Store, rank: int) -> None:
        self.store, self.rank = store, rank
        self._originals = os.dup(1), os.dup(2)
        self._lock = threading.Lock()
        self._tail: BinaryIO | None = None
        self._prefix, self._path, self._uploaded_at = b"", "", 0.0

    @contextmanager
    def of(self, leg: Leg) -> Iterator[BinaryIO]:
        rank = f"-rank{self.rank}" if self.rank else ""
        self._prefix = f"[trial {leg.number}{rank.replace('-rank', ' rank ')}] ".encode()
        if isinstance(self.store, LocalStore):
            file = self.store.root / trial_folder(leg.number) / f"output{rank}.log"
            file.parent.mkdir(parents=True, exist_ok=True)
        else:  # an object store cannot append, so each leg has a log of its own
            self._path = f"{trial_folder(leg.number)}/output{rank}-{leg.id}.log"
            file = Path(tempfile.gettempdir(), f"tuner-output-{os.getpid()}.log")
        with file.open("ab", buffering=0) as log, file.open("rb") as tail:
            tail.seek(0, os.SEEK_END)
            self._tail, self._uploaded_at = tail, time.monotonic()
            _flush()
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            try:
                yield log
            finally:
                _flush()
                os.dup2(self._originals[0], 1)
                os.dup2(self._originals[1], 2)
                self.pass_on(is_last=True)
                if self._path:
                    file.unlink()

    def pass_on(self, *, is_last: bool = False) -> None:
        """Repeats new lines in Ray's log of this worker, where the dashboard shows them, with the trial's number."""
        with self._lock:
            if (tail := self._tail) is None:
                return
            lines = tail.read(LONGEST_ECHO).splitlines()
            size = tail.seek(0, os.SEEK_END)
            with suppress(OSError, StorageError):
                if lines:
                    os.write(self._originals[0], b"".join(self._prefix + line + b"\n" for line in lines))
                if self._path and size and (is_last or time.monotonic() - self._uploaded_at > UPLOAD_SECONDS):
                    self._uploaded_at = time.monotonic()
                    self.store.write(self._path, Path(tail.name).read_bytes())
            if is_last:
                self._tail = None
