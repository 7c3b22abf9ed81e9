"""A process beside each worker, which redacts what trials print on its way into their logs.

A thread could not do this: it would stall a trial that prints while it holds the interpreter, and would lose the last
words of one that crashes.
"""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuner.secrets.redaction import LineRedactor, know, known

PIPE_BYTES = 1 << 20  # the most that a pipe can hold
LENGTH_BYTES = 4  # before each order
ORDERS = 0  # the descriptor on which they arrive


class Relay:
    """Starts the process, which ends with this one.

    Attributes:
        descriptor: Where to write.
    """

    def __init__(self) -> None:
        reading, self.descriptor = os.pipe()
        start = f"import sys; sys.path[0:0] = sys.argv[2:]; import {__name__} as relay; relay.main(int(sys.argv[1]))"
        self._process = subprocess.Popen(
            [sys.executable, "-S", "-P", "-c", start, str(reading), str(Path(__file__).parents[2])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            pass_fds=[reading],
            process_group=0,  # Ray kills the group of a worker that has died
        )
        os.close(reading)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        """Ends the process."""
        os.close(self.descriptor)
        self._process.communicate()

    def begin(self, log: Path) -> None:
        """Has all that is written from now on go to a log. It does not wait for the process."""
        self._order({"log": str(log), "known": known()})

    def end(self) -> None:
        """Waits until all that was written is in the log. What follows is dropped."""
        assert self._process.stdout
        self._order(None)
        self._process.stdout.read(1)

    def _order(self, order: dict[str, Any] | None) -> None:
        assert self._process.stdin
        text = json.dumps(order).encode()
        data = len(text).to_bytes(LENGTH_BYTES) + text
        with suppress(BrokenPipeError):
            while data:
                data = data[self._process.stdin.write(data) :]


def _append(log: int, data: bytes) -> None:
    with suppress(OSError):  # on a full disk, a trial that saves anything finds that out for itself
        while data:
            data = data[os.write(log, data) :]


def _receive(count: int) -> bytes:
    """Reads exactly that much, since `select` would not see an order that lies in a buffer. Exits with the worker."""
    data = b""
    while len(data) < count:
        data += os.read(ORDERS, count - len(data)) or sys.exit()
    return data


def _next_order() -> Any:
    return json.loads(_receive(int.from_bytes(_receive(LENGTH_BYTES))))


def _next_output(source: int) -> bytes:
    """Waits for output or an order, and returns the output that there is."""
    select.select([source, ORDERS], [], [])
    with suppress(BlockingIOError):
        return os.read(source, PIPE_BYTES)
    return b""


def _has_order() -> bool:
    return bool(select.select([ORDERS], [], [], 0)[0])


def _relay_attempt(source: int) -> None:
    output = b""
    while not _has_order():
        output = _next_output(source)  # the last piece may be the attempt's, which begins without waiting
    order = _next_order()
    for spelling, name in order["known"].items():
        if spelling not in known():
            know(name, spelling)
    log = os.open(order["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    redactor = LineRedactor()
    while not _has_order():
        _append(log, redactor.feed(output))
        output = _next_output(source)
    _append(log, redactor.feed(output + _next_output(source)) + redactor.finish())
    os.close(log)
    _next_order()
    os.write(sys.stdout.fileno(), b"\n")


def main(source: int) -> None:
    """Copies from a pipe to the log of one attempt after another, until the worker is gone."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the trial goes on printing while it saves
        signal.signal(number, signal.SIG_IGN)
    os.set_blocking(source, False)
    while True:
        _relay_attempt(source)
