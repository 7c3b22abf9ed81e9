"""An append-only log of events: JSON Lines in numbered segments, each line numbered and checksummed."""

from __future__ import annotations

import json
import os
import re
import time
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from tuner.errors import StorageError
from tuner.record.storage import LocalStore, Store

Event = dict[str, Any]
EVENTS = "ledger"  # all that a search decides from
CURVES = "curves"  # training metrics, apart because only the views need them
UPLOAD_EVERY = 2.0
LARGEST_UPLOAD = 1 << 20
_SEAL = len(',"crc":"00000000"}')


def sealed(event: Event) -> bytes:
    body = json.dumps(event, separators=(",", ":"), allow_nan=False).encode()[:-1]
    return b'%s,"crc":"%08x"}\n' % (body, zlib.crc32(body))


def unsealed(line: bytes) -> Event | None:
    line = line.rstrip(b"\r")
    body = line[:-_SEAL]
    if line[-_SEAL:] != b',"crc":"%08x"}' % zlib.crc32(body) or not body:
        return None
    event: Event = json.loads(body.decode() + "}")
    return event


def segment_path(stream: str, number: int) -> str:
    return f"{stream}/{number:06d}.jsonl"


class LedgerReader:
    """Reads a stream from its start, and on each later call what has been added since."""

    def __init__(self, store: Store, stream: str = EVENTS) -> None:
        self.store, self.stream = store, stream
        self.damage: list[str] = []
        self.count = 0
        self.segment = 0
        self._offset = self._line = 0

    def read(self) -> Iterator[Event]:
        sizes = {
            int(match[1]): size
            for path, size in self.store.sizes(self.stream).items()
            if (match := re.fullmatch(rf"{self.stream}/(\d+)\.jsonl", path))
        }
        for number in sorted(number for number in sizes if number >= self.segment):
            if number > self.segment:
                self.segment, self._offset, self._line = number, 0, 0
            if sizes[number] > self._offset:
                yield from self._read_segment(segment_path(self.stream, number))

    def _read_segment(self, path: str) -> Iterator[Event]:
        # What follows the last line break is a line that a crash tore, or that is being written: it does not count.
        *lines, _ = self.store.read(path, self._offset).split(b"\n")
        unreadable = 0
        for line in lines:
            self._offset += len(line) + 1
            self._line += 1
            event = unsealed(line)
            if event is None:
                self.damage.append(f"{self.store.address(path)}:{self._line}: this line is damaged and was left out")
                unreadable += 1
                continue
            if (missing := event["n"] - self.count - unreadable) > 0:
                where = f"{self.store.address(path)}:{self._line}"
                self.damage.append(f"{where}: {missing} earlier line(s) of the ledger are missing")
            if event["n"] >= self.count:
                self.count, unreadable = event["n"] + 1, 0
                yield event


class LedgerWriter:
    """Writes a new segment after those that `reader` has read."""

    def __init__(self, reader: LedgerReader) -> None:
        self.store, self.stream = reader.store, reader.stream
        self.count, self.segment = reader.count, reader.segment + 1
        self._file: BinaryIO | None = None
        self._segment_so_far = bytearray()
        self._unsynced = False
        self._synced_at = 0.0
        self._failure: StorageError | None = None

    def append(self, event: Event) -> None:
        if self._failure:
            raise self._failure  # a line after a torn one would turn it into damage
        line = sealed({"n": self.count, **event})
        if isinstance(self.store, LocalStore):
            self._append_to_file(self.store, line)
        else:
            self._segment_so_far += line
        self.count += 1
        self._unsynced = True

    def _append_to_file(self, store: LocalStore, line: bytes) -> None:
        path = segment_path(self.stream, self.segment)
        try:
            if self._file is None:
                (store.root / self.stream).mkdir(parents=True, exist_ok=True)
                self._file = (store.root / path).open("xb", buffering=0)
                store.make_durable(path)
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            self._failure = StorageError(f"Cannot write {store.address(path)}: {error.strerror}.")
            raise self._failure from error

    def sync(self) -> None:
        """Returns once all that was appended would survive the loss of this machine's power."""
        if not self._unsynced:
            return
        if self._file is not None:
            os.fsync(self._file.fileno())
        else:
            self.store.write(segment_path(self.stream, self.segment), bytes(self._segment_so_far))
            if len(self._segment_so_far) > LARGEST_UPLOAD:
                self.segment += 1
                self._segment_so_far.clear()
        self._unsynced, self._synced_at = False, time.monotonic()

    def sync_if_due(self) -> None:
        if time.monotonic() - self._synced_at > UPLOAD_EVERY:
            self.sync()

    def close(self) -> None:
        try:
            self.sync()
        finally:
            if self._file is not None:
                self._file.close()
