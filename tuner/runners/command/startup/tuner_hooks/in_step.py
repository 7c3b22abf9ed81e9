"""Keeps a script in step with the worker, which then knows whether a file was saved before or after a score."""

from __future__ import annotations

import _signal
import os
import sys

from tuner_connection import SOCKET_VARIABLE, is_first_rank, pacer

TYPE_CHECKING = False  # this file is imported at every start
if TYPE_CHECKING:
    from typing import Any


def wait_after_lines() -> None:
    """Makes each printed line wait until the worker has read it, unless another program is in between."""
    if SOCKET_VARIABLE in os.environ and is_first_rank() and os.isatty(1):
        for stream in filter(None, (sys.stdout, sys.stderr)):
            _wrap(stream)


def _wrap(stream: Any) -> None:
    write_at_once = stream.write

    def write(text: str) -> int:
        written: int = write_at_once(text)
        if "\n" in text:
            pacer.wait()
        return written

    stream.write = write


class _Noting:
    """A script's handler of SIGTERM, which first tells the worker. Such a script often goes on to exit with 0."""

    def __init__(self, handler: Any) -> None:
        self.handler = handler

    def __call__(self, *arguments: Any) -> Any:
        pacer.note_termination()
        return self.handler(*arguments)


def note_termination() -> None:
    """Has the worker told of a SIGTERM that the script handles. The script still sees its own handler."""
    set_handler, get_handler = _signal.signal, _signal.getsignal

    def own(handler: Any) -> Any:
        return handler.handler if isinstance(handler, _Noting) else handler

    def signal(number: int, handler: Any) -> Any:
        return own(
            set_handler(number, _Noting(handler) if number == _signal.SIGTERM and callable(handler) else handler)
        )

    if SOCKET_VARIABLE in os.environ:
        _signal.signal = signal
        _signal.getsignal = lambda number: own(get_handler(number))
