"""Keeps the start and the end of a command's output, for error messages."""

from __future__ import annotations

import re

from tuner.runners.command.scores.fields import metrics_in
from tuner.runners.command.scores.terminal import plain_text
from tuner.secrets.redaction import redact

KEPT_BYTES = 1 << 16  # at each end
MAX_SHOWN_LINE = 400


class Transcript:
    """The two ends of all that a command has written."""

    def __init__(self) -> None:
        self._start = bytearray()
        self._end = bytearray()

    def add(self, data: bytes) -> None:
        """Takes the next piece of output."""
        self._start += data[: KEPT_BYTES - len(self._start)]
        self._end += data
        del self._end[:-KEPT_BYTES]

    def last_lines(self, count: int) -> list[str]:
        """Returns the end of the output, as a terminal would show it."""
        lines = []
        for line in redact(plain_text(self._end)).split("\n"):
            drawings = [drawing for drawing in re.split(r"[\r\x08]+", line) if drawing.strip()]
            if drawings:
                lines.append(drawings[-1].rstrip()[:MAX_SHOWN_LINE])
        return lines[-count:]

    def names(self) -> list[str]:
        """Returns the names of the numbers near the output's end and start, the latest first."""
        lines = redact(plain_text(self._start + b"\n" + self._end)).splitlines()
        return list(dict.fromkeys(name for line in reversed(lines) for name in metrics_in(line)))
