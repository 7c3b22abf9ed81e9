"""Ctrl-C, SIGTERM and SIGHUP: the first asks the search to save and stop, and a second Ctrl-C leaves at once.

`timeout`, systemd and Slurm signal a whole group of processes. Trials can only save if Ray outlives that signal, so an
embedded Ray starts with these signals blocked, and each worker takes one as a request to pause its trial.
"""

from __future__ import annotations

import io
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from tuner.errors import Interrupted

TERMINATING = (signal.SIGTERM, signal.SIGHUP)  # Ray itself blocks SIGINT in its processes


def _can_handle(number: int) -> bool:
    """Returns whether this thread may set a handler. Under `nohup`, SIGHUP stays ignored."""
    if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
        return False
    return threading.current_thread() is threading.main_thread()


def _drop_dead_terminal() -> None:
    """Sends output nowhere if its terminal has hung up, since every write would fail."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


@contextmanager
def children_shielded() -> Iterator[None]:
    """Blocks SIGTERM and SIGHUP for good in the processes that this thread starts within the block, and in theirs."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, TERMINATING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


class Interruption:
    """Within its block, records the first signal that the driver gets, so that the search can stop in good order."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._earlier_handlers: dict[int, Any] = {}

    def __enter__(self) -> Interruption:
        self.listen()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def listen(self) -> None:
        """Installs the handlers. Call it again after `ray.init`, which takes SIGTERM for itself."""
        for number in filter(_can_handle, (signal.SIGINT, *TERMINATING)):
            earlier = signal.signal(number, self._handle)
            self._earlier_handlers.setdefault(number, earlier)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGHUP:
            _drop_dead_terminal()
        if self.signal and number == signal.SIGINT:  # schedulers repeat SIGTERM, and mean no more by it
            raise Interrupted(self.signal)
        self.signal = self.signal or number

    def check(self) -> None:
        """Raises Interrupted if a signal has come."""
        if self.signal:
            raise Interrupted(self.signal)


_wakeup_owners: set[int] = set()  # the id of the process that has a `SharedSignals` open


def _stop_waking_parent() -> None:
    """A fork inherits the wakeup descriptor, and its own SIGTERM, as from its pool, would pass for its parent's."""
    if _wakeup_owners:
        _wakeup_owners.clear()
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_stop_waking_parent)


class SharedSignals:
    """Lets the driver hear of SIGTERM and SIGHUP although the user's code in its process may set handlers of its own.

    Python writes the number of each signal to the wakeup descriptor, whichever handler takes it.
    """

    def __enter__(self) -> SharedSignals:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self._writer, False)
        self._received: set[int] = set()
        self._heard: set[int] = set()  # by the driver's own handler
        handlers = {number: signal.getsignal(number) for number in filter(_can_handle, TERMINATING)}
        self._drivers: dict[int, Callable[[int, FrameType | None], object]] = {
            number: handler for number, handler in handlers.items() if callable(handler)
        }
        for number in self._drivers:
            signal.signal(number, self._handle)
        if self._drivers:
            self._earlier_wakeup = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
            _wakeup_owners.add(os.getpid())
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._drivers.items():
            signal.signal(number, handler)
        if self._drivers:
            _wakeup_owners.clear()
            signal.set_wakeup_fd(self._earlier_wakeup)
        os.close(self._reader)
        os.close(self._writer)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._heard.add(number)
        self._drivers[number](number, frame)

    def pass_on(self) -> bool:
        """Tells the driver of the signals so far, and returns whether there were any."""
        with suppress(BlockingIOError):
            while True:
                self._received |= self._drivers.keys() & set(os.read(self._reader, io.DEFAULT_BUFFER_SIZE))
        for number in self._received:
            self._drivers[number](number, None)
        return bool(self._received or self._heard)

    def was_intercepted(self) -> bool:
        """Returns whether a handler of the user's code has taken a signal, and so may have ended that code early."""
        self.pass_on()
        return any(number not in self._heard or signal.getsignal(number) != self._handle for number in self._received)


class WorkerSignals:
    """Records SIGTERM and SIGHUP in a worker, instead of dying. What the task starts can be terminated as usual.

    Args:
        on_signal: Is called in the main thread after each signal.
    """

    def __init__(self, on_signal: Callable[[], None]) -> None:
        self.signal: int | None = None
        self._on_signal = on_signal
        self._handled = list(filter(_can_handle, TERMINATING))
        for number in self._handled:
            signal.signal(number, self._handle)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self._handled)
        os.register_at_fork(after_in_child=self._restore_defaults)

    def _handle(self, number: int, _: FrameType | None) -> None:
        self.signal = number
        self._on_signal()

    def _restore_defaults(self) -> None:
        for number in self._handled:
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL)
