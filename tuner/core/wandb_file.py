"""Reads and writes a `.wandb` file, which holds W&B's protobuf records in LevelDB's log format.

W&B's Python package can do neither. Its own writer cannot take an event's time, and loses its last seconds to a kill.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Iterator

MAGIC = b":W&B\xe1\xbe\x00"
BLOCK_BYTES = 32768
_CHUNK = struct.Struct("<IHB")  # the checksum, the length and the kind of a piece of a record
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4


def _checksum(kind: int, data: bytes) -> int:
    return zlib.crc32(bytes([kind]) + data)


def _padding(position: int) -> int:
    """Returns the bytes that stay empty at the end of a block, since no chunk fits there."""
    left = -position % BLOCK_BYTES
    return left if left < _CHUNK.size else 0


def pack(records: Iterable[bytes]) -> bytes:
    """Returns the file that holds these records."""
    file = bytearray(MAGIC)
    for rest in records:
        is_first = True
        while rest or is_first:
            file += bytes(_padding(len(file)))
            room = BLOCK_BYTES - len(file) % BLOCK_BYTES - _CHUNK.size
            data, rest = rest[:room], rest[room:]
            kinds = (_FIRST, _MIDDLE) if rest else (_WHOLE, _LAST)
            kind = kinds[not is_first]
            file += _CHUNK.pack(_checksum(kind, data), len(data), kind) + data
            is_first = False
    return bytes(file)


def unpack(file: bytes) -> Iterator[bytes]:
    """Yields a file's records, up to where it is cut off or damaged."""
    position = len(MAGIC)
    record = b""
    while (position := position + _padding(position)) + _CHUNK.size <= len(file):
        checksum, length, kind = _CHUNK.unpack_from(file, position)
        position += _CHUNK.size + length
        data = file[position - length : position]
        if checksum != _checksum(kind, data):
            return
        record += data
        if kind in (_WHOLE, _LAST):
            yield record
            record = b""
