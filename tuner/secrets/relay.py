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

from tuner.secrets.redaction import LineRedactor, know, known

PIPE_BYTES = 1 << 20  # the most that a pipe can hold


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

    def send_to(self, log: Path | None) -> None:
        """Waits until all that was written is in the present log, and sends what follows to another, or nowhere."""
        assert self._process.stdin and self._process.stdout
        order = json.dumps({"log": str(log or os.devnull), "known": known()}).encode() + b"\n"
        with suppress(BrokenPipeError):
            while order:
                order = order[self._process.stdin.write(order) :]
            self._process.stdout.read(1)


def _append(log: int, data: bytes) -> None:
    with suppress(OSError):  # on a full disk, a trial that saves anything finds that out for itself
        while data:
            data = data[os.write(log, data) :]


def main(source: int) -> None:
    """Copies from a pipe to the log that the latest order has named, until the worker is gone."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the trial goes on printing while it saves
        signal.signal(number, signal.SIG_IGN)
    os.set_blocking(source, False)
    log = os.open(os.devnull, os.O_WRONLY)
    redactor = LineRedactor()
    while True:
        ready, _, _ = select.select([source, sys.stdin], [], [])
        with suppress(BlockingIOError):
            _append(log, redactor.feed(os.read(source, PIPE_BYTES)))
        if sys.stdin not in ready:
            continue
        _append(log, redactor.finish())
        line = sys.stdin.readline()
        if not line:
            return
        order = json.loads(line)
        for spelling, name in order["known"].items():
            if spelling not in known():
                know(name, spelling)
        os.close(log)
        log = os.open(order["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        os.write(sys.stdout.fileno(), b"\n")
