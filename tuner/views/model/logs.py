"""Reads what a trial printed, piece by piece as its log grows."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tuner.core.files import trial_folder
from tuner.record.text import printable
from tuner.runners.command.scores.printed.terminal import plain_text
from tuner.secrets.redaction import redact
from tuner.storage.store import Store

CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class LogChunk:
    """A stretch of a log as a terminal would leave it: without colours, and with each progress bar's last drawing."""

    text: str  # whole lines
    unfinished: str  # a last line that has no line break yet, which the next read gives again
    start: int  # these three are in bytes
    end: int  # the offset for the next read
    size: int  # of the whole log
    has_more: bool  # the limit cut this read short


def _parts(store: Store, number: int, rank: int) -> dict[str, int]:
    """Returns the size of each of a log's files, in the order of writing. An object store has several."""
    folder = trial_folder(number)
    stem = f"{folder}/output-rank{rank}" if rank else f"{folder}/output"
    sizes = store.sizes(folder)
    paths = [path for path in sizes if re.fullmatch(rf"{stem}(-[\d.]+-\d+)?\.log", path)]
    paths.sort(key=lambda path: [int(digits) for digits in re.findall(r"\d+", path)])
    return {path: sizes[path] for path in paths}


def _read(store: Store, parts: dict[str, int], start: int, limit: int) -> bytes:
    data = b""
    for path, size in parts.items():
        if start < size and len(data) < limit:
            with store.reading(path) as file, file.open("rb") as stream:
                stream.seek(start)
                data += stream.read(min(limit - len(data), size - start))
        start = max(0, start - size)
    return data


def _as_shown(data: bytes) -> str:
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in plain_text(data).split("\n"))
    return printable(redact("\n".join(lines)))


def read_log(store: Store, number: int, offset: int = 0, *, rank: int = 0, limit: int = CHUNK_BYTES) -> LogChunk:
    """Returns a trial's log from an offset on. A trial that has printed nothing has an empty one.

    Args:
        store: The run's folder.
        number: The trial's.
        offset: The `end` of the previous read. A negative one gives the whole lines among that many last bytes.
        rank: Which of a distributed trial's processes.
        limit: The most bytes to read.

    Example:
        >>> chunk = read_log(run.store, 3)
        >>> read_log(run.store, 3, chunk.end).text
        'epoch 2: loss 0.31\\n'
    """
    parts = _parts(store, number, rank)
    size = sum(parts.values())
    start = min(offset, size) if offset >= 0 else max(0, size + offset)
    data = _read(store, parts, start, limit)
    has_more = start + len(data) < size
    if offset < 0 < start:
        skipped = data.find(b"\n") + 1
        start += skipped
        data = data[skipped:]
    whole = data.rfind(b"\n") + 1
    if has_more and not whole:  # a line that is longer than the limit is broken there
        return LogChunk(_as_shown(data + b"\n"), "", start, start + len(data), size, has_more)
    unfinished = "" if has_more else _as_shown(data[whole:])
    return LogChunk(_as_shown(data[:whole]), unfinished, start, start + whole, size, has_more)
