"""Turns the bytes of one output stream into the lines that a terminal would draw."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

MAX_LINE_BYTES = 1 << 17  # a longer line loses its middle

_ESCAPE_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|\(B)")
_TO_FIRST_COLUMN = re.compile(rb"\x1b\[[01]?G")
_DRAWING = re.compile(rb"([^\r\n]*)(\r*\n|\r+)")
_ERASE_LINE = b"\x1b[2K"  # Rich redraws several lines at once, and starts with this


class Line(NamedTuple):
    """The text between two carriage returns or line breaks.

    Attributes:
        is_redrawn: Whether it takes the place of an earlier drawing, or a later one takes its place.
        is_final: Whether it stays on the screen.
    """

    text: str
    is_redrawn: bool = False
    is_final: bool = True


def plain_text(output: bytes | bytearray) -> str:
    """Returns output as text, without colours and other escape codes."""
    return _ESCAPE_CODE.sub("", output.decode(errors="replace"))


def _overtyped(text: str) -> str:
    """Returns a line as it looks once its backspaces have moved the cursor."""
    shown = ""
    cursor = 0
    for piece in re.split("(\b+)", text):
        if piece.startswith("\b"):
            cursor = max(0, cursor - len(piece))
        else:
            shown = shown[:cursor] + piece + shown[cursor + len(piece) :]
            cursor += len(piece)
    return shown


class Terminal:
    """Collects a stream's output, which arrives in arbitrary pieces, in constant memory."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def take(self, data: bytes) -> bytes:
        """Returns the drawings that these bytes complete."""
        # A carriage return stays behind, since a line break may follow it, and since it marks the next as a redrawing.
        self._partial += data
        cut = self._partial.rfind(b"\n") + 1
        complete = bytes(self._partial[:cut])
        rest = _TO_FIRST_COLUMN.sub(b"\r", self._partial[cut:])
        last_return = rest.rstrip(b"\r").rfind(b"\r")
        if last_return > 0:
            complete += rest[: last_return + 1]
            rest = rest[last_return:]
        self._partial = bytearray(rest)
        if len(self._partial) > MAX_LINE_BYTES:
            self._partial[MAX_LINE_BYTES // 4 : -MAX_LINE_BYTES // 4] = b" ... "
        return complete


def lines_of(drawings: bytes) -> Iterator[Line]:
    """Yields the lines of what `Terminal.take` has returned."""
    follows_return = False
    for drawn, end in _DRAWING.findall(_TO_FIRST_COLUMN.sub(b"\r", drawings)):
        ends_line = end.endswith(b"\n")
        is_final = ends_line and _ERASE_LINE not in drawn
        if drawn or ends_line:
            text = plain_text(drawn)
            if "\b" in text:
                text = _overtyped(text)
            yield Line(text, follows_return or not is_final or b"\b" in drawn, is_final)
        follows_return = not ends_line
