"""An append-only log of events: JSON Lines in numbered segments, each line numbered and checksummed."""

from __future__ import annotations

import json
import math
import os
import re
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import BinaryIO

from tuner.errors import StorageError
from tuner.record.events import Event
from tuner.record.formats.ledger import LedgerUpgrade
from tuner.record.ledger.codec import Json, decode_event, encode_event
from tuner.storage.store import LocalStore, Store

EVENTS = "ledger"  # all that a search decides from
CURVES = "curves"  # training metrics, apart because only the views need them
SYNC_SECONDS = 2.0
MAX_UPLOAD_BYTES = 1 << 20
_CHECKSUM_LENGTH = len(',"crc":"00000000"}')
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
_LINES_AT_ONCE = 200  # parsing lines together is faster, and lets their objects share the names of their keys


def encode_line(event: Json) -> bytes:
    """Returns the JSON object as a line that ends with its checksum."""
    body = _ENCODER.encode(event).encode()[:-1]
    return b'%s,"crc":"%08x"}\n' % (body, zlib.crc32(body))


def _checked(line: bytes) -> bytes:
    """Returns the JSON of a line without its checksum, or `null` if that does not match."""
    line = line.rstrip(b"\r")
    body = line[:-_CHECKSUM_LENGTH]
    if line[-_CHECKSUM_LENGTH:] != b',"crc":"%08x"}' % zlib.crc32(body) or not body:
        return b"null"
    return body + b"}"


def decode_lines(lines: list[bytes]) -> Iterator[Json | None]:
    """Yields the JSON object of each line, or None if its checksum does not match."""
    for start in range(0, len(lines), _LINES_AT_ONCE):
        yield from json.loads(b"[%s]" % b",".join(map(_checked, lines[start : start + _LINES_AT_ONCE])))


def segment_path(stream: str, number: int) -> str:
    """Returns the path of one segment within the run."""
    return f"{stream}/{number:06d}.jsonl"


@dataclass(frozen=True)
class _Segment:
    number: int
    lines: list[bytes]  # those not read yet

    def first_number(self) -> float:
        events = filter(None, decode_lines(self.lines))
        return next((event["n"] for event in events), math.inf)


class LedgerReader:
    """Reads a stream from its start, and on each later call what has been added since.

    Where two drivers wrote events under the same numbers, the later driver's count, since it went on without the
    others and may have deleted their files. Whatever is left out is named in `damage`.
    """

    def __init__(self, store: Store, stream: str = EVENTS) -> None:
        self.store = store
        self.stream = stream
        self.damage: list[str] = []
        self.count = 0
        self.segment = 0
        self._offset = 0
        self._line = 0
        self._bytes_seen: dict[int, int] = {}
        self._upgrade = LedgerUpgrade(str(store))

    def read(self) -> Iterator[Event]:
        """Yields the events that have been added since the last call."""
        return (self._upgrade.upgraded(decode_event(line), line) for line in self._read_objects())

    def skip_to_end(self) -> None:
        """Counts the stream's events without decoding them, so that a writer can go on after them."""
        for _ in self._read_objects():
            pass

    def _read_objects(self) -> Iterator[Json]:
        sizes = {
            int(match[1]): size
            for path, size in self.store.sizes(self.stream).items()
            if (match := re.fullmatch(rf"{self.stream}/(\d+)\.jsonl", path))
        }
        self._report_rewritten(sizes)
        segments = (self._load(number, sizes[number]) for number in sorted(sizes) if number >= self.segment)
        for segment, following in pairwise(chain(segments, [None])):
            assert segment
            yield from self._events_of(segment, following)

    def _address(self, segment: int) -> str:
        return self.store.address(segment_path(self.stream, segment))

    def _report_rewritten(self, sizes: dict[int, int]) -> None:
        """Reports segments that changed behind this reader: an earlier one that grew, or any that shrank."""
        for number, size in sorted(sizes.items()):
            seen = self._bytes_seen.get(number, 0)
            if size < seen or (size > seen and number < self.segment):
                self._bytes_seen[number] = size
                self.damage.append(
                    f"{self._address(number)}: another driver changed this part of the ledger after it was read, "
                    "and its clashing events were left out"
                )

    def _load(self, number: int, size: int) -> _Segment:
        offset = self._offset if number == self.segment else 0
        if size <= offset:
            return _Segment(number, [])
        data = self.store.read(segment_path(self.stream, number), offset)
        self._bytes_seen[number] = offset + len(data)
        # What follows the last line break is a line that a crash tore, or that is being written: it does not count.
        return _Segment(number, data.split(b"\n")[:-1])

    def _events_of(self, segment: _Segment, following: _Segment | None) -> Iterator[Json]:
        if segment.number > self.segment:
            self.segment = segment.number
            self._offset = 0
            self._line = 0
        end = following.first_number() if following else math.inf
        if end < self.count:
            end = math.inf  # it clashes with events that were handed out already, and is reported in its turn
        address = self._address(segment.number)
        unreadable = 0
        clashing_lines = []
        for line, event in zip(segment.lines, decode_lines(segment.lines), strict=True):
            self._offset += len(line) + 1
            self._line += 1
            if event is None:
                self.damage.append(f"{address}:{self._line}: this line is damaged and was left out")
                unreadable += 1
                continue
            if not self.count <= event["n"] < end:
                clashing_lines.append(self._line)
                continue
            if (missing := event["n"] - self.count - unreadable) > 0:
                self.damage.append(f"{address}:{self._line}: {missing} earlier line(s) of the ledger are missing")
            self.count = event["n"] + 1
            unreadable = 0
            yield event
        if clashing_lines:
            self.damage.append(
                f"{address}:{clashing_lines[0]}: {len(clashing_lines)} event(s) from here on clash with others "
                "of the same numbers, as when two drivers write at once, and were left out"
            )


class LedgerWriter:
    """Writes a new segment after those that `reader` has read, leaving `skip` segment numbers unused."""

    def __init__(self, reader: LedgerReader, skip: int = 0) -> None:
        self.store = reader.store
        self.stream = reader.stream
        self.count = reader.count
        self.segment = reader.segment + 1 + skip
        self._file: BinaryIO | None = None
        self._segment_so_far = bytearray()
        self._unsynced = False
        self._synced_at = 0.0
        self._failure: StorageError | None = None

    def append(self, event: Event) -> None:
        """Adds the event. On an object store, it gets there with the next `sync`."""
        if self._failure:
            raise self._failure  # a line after a torn one would turn it into damage
        line = encode_line({"n": self.count, **encode_event(event)})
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
            if len(self._segment_so_far) > MAX_UPLOAD_BYTES:
                self.segment += 1
                self._segment_so_far.clear()
        self._unsynced = False
        self._synced_at = time.monotonic()

    def sync_if_due(self) -> None:
        if time.monotonic() - self._synced_at > SYNC_SECONDS:
            self.sync()

    def close(self) -> None:
        try:
            self.sync()
        finally:
            if self._file is not None:
                self._file.close()
