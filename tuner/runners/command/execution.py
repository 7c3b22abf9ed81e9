"""One run of a command: its processes, and all that they print, send and log."""

from __future__ import annotations

import os
import select
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tuner.runners.command.inbox import Inbox, Message
from tuner.runners.command.log_files.old_logs import OldLogs
from tuner.runners.command.log_files.watcher import LogFiles
from tuner.runners.command.process import CHUNK_BYTES, GRACE_SECONDS, ProcessTree
from tuner.runners.command.startup.tuner_connection import (
    METRIC_VARIABLE,
    OTHER_RANKS_VARIABLE,
    RANK_VARIABLES,
    SOCKET_VARIABLE,
    WAITING,
)

STARTUP_FOLDER = Path(__file__).with_name("startup")
POLL_SECONDS = 0.1
MAX_READS = 1000  # enough for all that a terminal, a pipe or a socket can hold
OTHER_RANKS = "other ranks"  # the stream of every process that is not the first rank


@dataclass(frozen=True)
class Launch:
    """How to start one trial's command.

    Attributes:
        arguments: The program and its arguments.
        folder: Its working directory.
        environment: Its environment variables, to which ours are added.
        outputs: The folders that only this trial writes to, in which its log files may appear.
        old_logs: What this worker knows of the logs that are there already.
    """

    arguments: Sequence[str]
    folder: Path
    environment: Mapping[str, str]
    outputs: Sequence[Path] = ()
    old_logs: OldLogs = field(default_factory=OldLogs)


class Output(NamedTuple):
    """A piece of what a command has written to one of its streams."""

    stream: str
    data: bytes


def _joined(*paths: str | Path | None) -> str:
    return os.pathsep.join(str(path) for path in paths if path)


def _with_our_variables(environment: Mapping[str, str]) -> dict[str, str]:
    # Only a launcher inside the command may silence a process by its rank.
    variables = {name: value for name, value in environment.items() if name not in RANK_VARIABLES}
    variables["PYTHONUNBUFFERED"] = "1"
    variables["PYTHONPATH"] = _joined(STARTUP_FOLDER, environment.get("PYTHONPATH"))
    # `python` is then found even where the virtual environment was never activated.
    variables["PATH"] = _joined(environment.get("PATH", os.defpath), Path(sys.executable).parent)
    return variables


class Execution:
    """Starts a command. Use it as a context manager, so that no process is left behind.

    Args:
        launch: What to start.
        metric: The objective's name.
        grace_seconds: How long its processes get to exit after SIGTERM.

    Attributes:
        log_files: Follows the files that it writes.

    Example:
        >>> with Execution(Launch(["echo", "loss=1"], Path(), os.environ), "loss") as execution:
        ...     list(filter(None, execution.events())), execution.exit_code()
        ([Output(stream='stdout', data=b'loss=1\\n')], 0)
    """

    def __init__(self, launch: Launch, metric: str, grace_seconds: float = GRACE_SECONDS) -> None:
        self.log_files = LogFiles(launch.outputs, metric, launch.old_logs)
        with ExitStack() as stack:
            self._inbox = Inbox()
            stack.callback(self._inbox.close)
            fifo = self._inbox.path.with_name("other-ranks")
            os.mkfifo(fifo)
            self._other_ranks = os.open(fifo, os.O_RDWR | os.O_NONBLOCK)  # with us as a writer too, it never ends
            stack.callback(os.close, self._other_ranks)

            variables = _with_our_variables(launch.environment)
            variables |= {SOCKET_VARIABLE: str(self._inbox.path), OTHER_RANKS_VARIABLE: str(fifo)}
            variables[METRIC_VARIABLE] = metric
            self._tree = ProcessTree(launch.arguments, launch.folder, variables, grace_seconds)
            stack.callback(self._tree.close)
            self._cleanup = stack.pop_all()
        self._open_streams = dict(self._tree.streams)

    def __enter__(self) -> Execution:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def events(self, patience: Callable[[], float] = lambda: POLL_SECONDS) -> Iterator[Output | Message | None]:
        """Yields the command's output and messages until every process is gone. The caller answers the messages.

        None is yielded in between, at least every `POLL_SECONDS`, so that the caller can stop a silent command.
        `patience` can shorten that wait.
        """
        while self._tree.control.fileno() not in self._wait(min(POLL_SECONDS, patience())):
            yield from self._receive()
            yield from self.log_files.poll()
            yield None
        for _ in range(MAX_READS):
            if self._wait(0) == {self._tree.control.fileno()}:
                break
            yield from self._receive()
        yield from self.log_files.finish()

    def stop(self) -> None:
        """Begins to stop every process, politely first. `events` ends when they are gone."""
        self._tree.stop()

    def exit_code(self) -> int:
        """Returns the exit code, or minus the signal that ended the command. Raises OSError if it could not start."""
        return self._tree.exit_code()

    def _wait(self, seconds: float) -> set[int]:
        """Returns the descriptors that have something to read, as soon as there are any."""
        poll = select.poll()
        sockets = [self._tree.control, *self._inbox.sockets]
        for descriptor in (*self._open_streams.values(), self._other_ranks, *(socket.fileno() for socket in sockets)):
            poll.register(descriptor, select.POLLIN)
        return {descriptor for descriptor, _ in poll.poll(seconds * 1000)}

    def _receive(self) -> Iterator[Output | Message]:
        """Yields what has arrived. A process that waits is heard last, after all that it gave before."""
        messages = list(self._inbox.receive())
        if messages:
            messages += self._inbox.receive()
        for name in list(self._open_streams):
            for _ in range(MAX_READS if messages else 1):
                data = self._tree.read(name)
                if data is None:
                    del self._open_streams[name]
                if not data:
                    break
                yield Output(name, data)
        with suppress(BlockingIOError):
            yield Output(OTHER_RANKS, os.read(self._other_ranks, CHUNK_BYTES))
        yield from sorted(messages, key=lambda message: message.source == WAITING)
