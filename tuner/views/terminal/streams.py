"""Writes text to the two standard streams."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import TextIO

from tuner.record.text import printable
from tuner.secrets.redaction import redact


def write(text: str, stream: TextIO) -> None:
    """Prints the text without secrets, control characters, or characters that the stream cannot encode."""
    encoding = stream.encoding or "utf-8"
    text = printable(redact(text))
    print(text.encode(encoding, "replace").decode(encoding), file=stream, flush=True)


def say(text: str = "") -> None:
    """Prints a line to standard output."""
    write(text, sys.stdout)


def warn(text: str) -> None:
    """Prints a warning to standard error."""
    with suppress(OSError):
        write(f"warning: {text}", sys.stderr)


def drop_output() -> None:
    """Sends standard output nowhere, for when its reader, such as `head`, has gone."""
    with suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
