"""Sends all that a trial prints, from Python or from C, to that trial's log, without its secrets."""

from __future__ import annotations

import io
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from tuner.core.files import trial_folder
from tuner.errors import StorageError
from tuner.planning.attempts import Attempt
from tuner.record.text import printable
from tuner.secrets.redaction import LineRedactor
from tuner.secrets.relay import Relay
from tuner.storage.store import LocalStore, Store

UPLOAD_SECONDS = 30
MAX_UPLOAD_BYTES = 1 << 25
MAX_ECHO_BYTES = 1 << 16


class _StandardStream:
    """`sys.stdout` or `sys.stderr` with its file descriptor, either of which a trial may close or replace."""

    def __init__(self, name: str, descriptor: int) -> None:
        self.name = name
        self.descriptor = descriptor
        self.original_descriptor = os.dup(descriptor)
        self._stream: Any = getattr(sys, name)
        self._replacements: list[object] = []

    def redirect(self, log: BinaryIO) -> None:
        """Points the file descriptor at the log."""
        self._stream = getattr(sys, self.name)
        os.dup2(log.fileno(), self.descriptor)

    def restore(self) -> None:
        """Puts back the stream that the trial was given, and the worker's own file behind it."""
        current = getattr(sys, self.name, None)
        _try_flush(current)
        _try_flush(self._stream)
        if current is not self._stream and self._is_on_descriptor(current):
            # Collecting it would close the descriptor or the buffer that it shares, in the middle of a later trial.
            self._replacements.append(current)
        setattr(sys, self.name, self._stream)
        self.repair()

    def repair(self) -> None:
        """Reopens the descriptor and the stream, if they are closed."""
        os.dup2(self.original_descriptor, self.descriptor)
        for name in (self.name, f"__{self.name}__"):
            if not _try_flush(getattr(sys, name, None)):
                setattr(sys, name, self._reopen())

    def _reopen(self) -> TextIO:
        return open(self.descriptor, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)

    def _is_on_descriptor(self, stream: object) -> bool:
        try:
            return isinstance(stream, io.IOBase) and stream.fileno() == self.descriptor
        except (OSError, ValueError):
            return False


def _try_flush(stream: Any) -> bool:
    """Flushes the stream, and tells whether it still works."""
    try:
        stream.flush()
        return not getattr(stream, "closed", False)
    except Exception:  # a trial may have put any object here
        return False


class _LogUploader:
    """Copies a growing log to an object store, which cannot append, as numbered parts that each hold new bytes."""

    def __init__(self, store: Store, stem: str) -> None:
        self._store = store
        self._stem = stem
        self._parts = 0
        self._uploaded_bytes = 0
        self._uploaded_at = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self._uploaded_at > UPLOAD_SECONDS

    def upload(self, log: BinaryIO) -> None:
        """Uploads the bytes that the log has gained since the last call."""
        self._uploaded_at = time.monotonic()
        size = os.fstat(log.fileno()).st_size
        while self._uploaded_bytes < size:
            part = os.pread(log.fileno(), MAX_UPLOAD_BYTES, self._uploaded_bytes)
            if not part:  # the trial has truncated its output meanwhile
                return
            self._store.write(f"{self._stem}-{self._parts:06d}.log", part)
            self._parts += 1
            self._uploaded_bytes += len(part)


class InlineLog:
    """The log of an attempt that prints to the user's own terminal. One that prints nothing leaves no file."""

    def __init__(self, store: Store, attempt: Attempt) -> None:
        self._store = store
        self._stem = f"{trial_folder(attempt.number)}/output"
        self._uploader = None if isinstance(store, LocalStore) else _LogUploader(store, f"{self._stem}-{attempt.id}")
        self._redactor = LineRedactor()
        self._file: BinaryIO | None = None
        self._process = os.getpid()

    def write(self, output: bytes) -> None:
        """Adds output, without its secrets. A log that cannot be written does not fail its trial."""
        self._append(self._redactor.feed(output), is_last=False)

    def close(self) -> None:
        """Writes what is left."""
        self._append(self._redactor.finish(), is_last=True)
        if self._file:
            self._file.close()

    def _append(self, output: bytes, *, is_last: bool) -> None:
        with suppress(OSError, StorageError):
            if output:
                self._file = self._file or self._open()
                self._file.write(output)
            is_forked = os.getpid() != self._process  # as a loader's worker is, whose parts would clash
            if self._file and self._uploader and not is_forked and (is_last or self._uploader.is_due()):
                self._uploader.upload(self._file)

    def _open(self) -> BinaryIO:
        if not isinstance(self._store, LocalStore):
            return tempfile.TemporaryFile(buffering=0)
        file = self._store.root / f"{self._stem}.log"
        file.parent.mkdir(parents=True, exist_ok=True)
        return file.open("ab", buffering=0)


class TrialOutput:
    """Redirects a worker's standard output and error to the log of whichever trial it runs.

    Args:
        store: The run's folder.
        rank: Which of a trial's ranks this worker is. Each has a log of its own.
    """

    def __init__(self, store: Store, rank: int) -> None:
        self._store = store
        self._rank = rank
        self._stdout = _StandardStream("stdout", 1)
        self._streams = (self._stdout, _StandardStream("stderr", 2))
        self._lock = threading.Lock()
        self._tail: BinaryIO | None = None
        self._uploader: _LogUploader | None = None
        self._prefix = ""
        self.last_words = ""  # the end of what the latest attempt has printed
        self._relay = Relay()

    @contextmanager
    def capture(self, attempt: Attempt) -> Iterator[BinaryIO]:
        """Sends all output to the attempt's log within the block, and yields that log."""
        file = self._prepare_log(attempt)
        for stream in self._streams:
            stream.repair()  # before the log is opened, which would otherwise get the number of a closed descriptor
        if not self._relay.is_alive:
            self._relay.close()
            self._relay = Relay()
        file.touch()
        self._relay.begin(file.absolute())
        with open(os.dup(self._relay.descriptor), "wb", buffering=0) as log, file.open("rb") as tail:
            start = tail.seek(0, os.SEEK_END)
            self._tail = tail
            for stream in self._streams:
                stream.redirect(log)
            try:
                yield log
            finally:
                for stream in self._streams:
                    stream.restore()
                self._relay.end()
                self.forward(is_last=True)
                tail.seek(max(start, tail.tell() - MAX_ECHO_BYTES))
                self.last_words = tail.read(MAX_ECHO_BYTES).decode(errors="replace")
                if self._uploader:
                    file.unlink()

    def forward(self, *, is_last: bool = False) -> None:
        """Repeats new lines in Ray's log of this worker, where the dashboard shows them, and uploads them if due."""
        with self._lock:
            tail = self._tail
            if tail is None:
                return
            self._echo(tail)
            if self._uploader and (is_last or self._uploader.is_due()):
                with suppress(OSError, StorageError):
                    self._uploader.upload(tail)
            if is_last:
                self._tail = None

    def _prepare_log(self, attempt: Attempt) -> Path:
        """Returns the local file for the attempt's output, and sets up its upload if the storage is remote."""
        stem = f"{trial_folder(attempt.number)}/output"
        self._prefix = f"[trial {attempt.number}] "
        if self._rank:
            stem += f"-rank{self._rank}"
            self._prefix = f"[trial {attempt.number} rank {self._rank}] "
        if isinstance(self._store, LocalStore):
            file = self._store.root / f"{stem}.log"
            file.parent.mkdir(parents=True, exist_ok=True)
            return file
        self._uploader = _LogUploader(self._store, f"{stem}-{attempt.id}")
        file = Path(tempfile.gettempdir(), f"tuner-output-{os.getpid()}.log")
        file.unlink(missing_ok=True)
        return file

    def _echo(self, tail: BinaryIO) -> None:
        lines = tail.read(MAX_ECHO_BYTES).splitlines()
        tail.seek(0, os.SEEK_END)
        text = "".join(f"{self._prefix}{line.decode(errors='replace')}\n" for line in lines)
        with suppress(OSError):
            os.write(self._stdout.original_descriptor, printable(text).encode())  # `ray logs` prints it as it is
