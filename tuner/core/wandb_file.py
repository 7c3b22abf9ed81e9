"""Reads and writes a `.wandb` file, which holds W&B's protobuf records in LevelDB's log format.

W&B's Python package can do neither. Its own writer cannot take an event's time, and loses its last seconds to a kill.
"""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress

MAGIC = b":W&B\xe1\xbe\x00"
BLOCK_BYTES = 32768
VALUE_FIELD = 16  # `value_json`, which follows the key in an item of a config, a summary or a row
_CHUNK = struct.Struct("<IHB")  # the checksum, the length and the kind of a piece of a record
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4
_VARINT, _WITH_LENGTH = 0, 2  # protobuf's wire types
_FIXED_BYTES = {1: 8, 5: 4}  # of the other ones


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


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """Returns the number at a position, and the position after it."""
    number = shift = 0
    while data[position] & 0x80:
        number |= (data[position] & 0x7F) << shift
        position, shift = position + 1, shift + 7
    return number | data[position] << shift, position + 1


def texts_in(message: bytes) -> list[tuple[int, bytes]]:
    """Returns the strings of a record, each after its field's number. This needs neither W&B nor its schema.

    Raises:
        ValueError: If this is no protobuf message.
    """
    texts = []
    position = 0
    with suppress(IndexError, KeyError):
        while position < len(message):
            tag, position = _varint(message, position)
            if tag & 7 == _VARINT:
                _, position = _varint(message, position)
            elif tag & 7 == _WITH_LENGTH:
                length, start = _varint(message, position)
                position = start + length
                field, value = tag >> 3, message[start:position]
                try:
                    # A short text may happen to read as a message too.
                    is_text = (field == VALUE_FIELD and value[:1] in b'"[{') or re.fullmatch(rb"[\w./-]+", value)
                    texts += [(field, value)] if is_text else texts_in(value)
                except ValueError:
                    texts.append((field, value))
            else:
                position += _FIXED_BYTES[tag & 7]
        if position == len(message):
            return texts
    raise ValueError("not a protobuf message")
