"""The worker's end of the socket on which a command's processes send metrics."""

from __future__ import annotations

import json
import socket
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

CHUNK_BYTES = 1 << 20
SAME_STEP_SECONDS = 0.25  # a script may log the metrics of one step in several calls, one right after the other
MAX_FOLDER_BYTES = 70  # the whole path of a Unix socket has to fit in about 100


@dataclass(frozen=True)
class Message:
    """Metrics from a command, or its question for a checkpoint.

    Attributes:
        source: The call that sent it.
        metrics: The numbers by name, or None if the source only announces itself.
        checkpoint: The file or folder that came with a report.
        resume_state: What a resume from that checkpoint needs besides, such as the random generators.
        step: The source's own step, if it has one.
        context: Words that tell the source's series apart, such as a file's path or a row's `split`.
        is_part: Whether the metrics cover only a part of the trial, such as one fold.
        given_at: When the script gave it, where a log file says so.
        sender: The connection on which the call waits for its answer.
    """

    source: str
    metrics: dict[str, float] | None = None
    checkpoint: str | None = None
    step: float | None = None
    context: str = ""
    is_part: bool = False
    resume_state: dict[str, Any] | None = None
    given_at: float | None = field(default=None, compare=False)
    sender: socket.socket | None = None

    def answer(self, value: bool | str | None) -> None:
        """Tells `tuner.report` whether the trial continues, or `tuner.get_checkpoint` its folder."""
        if self.sender is None:
            return
        with suppress(OSError):  # the process has ended meanwhile
            self.sender.sendall(json.dumps(value).encode() + b"\n")


class Inbox:
    """Accepts connections at `path`, which only this user can reach."""

    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        if len(parent.encode()) > MAX_FOLDER_BYTES:
            parent = "/tmp"
        self._folder = tempfile.TemporaryDirectory(prefix="tuner-", dir=parent)
        self.path = Path(self._folder.name, "socket")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self.path))
        self._listener.listen()
        self._listener.setblocking(False)
        self._unfinished: dict[socket.socket, bytes] = {}
        self._run_numbers: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)

    @property
    def sockets(self) -> list[socket.socket]:
        """The sockets that become readable when there is something to receive."""
        return [self._listener, *self._unfinished]

    def receive(self) -> Iterator[Message]:
        """Yields the messages that have arrived, without waiting for more."""
        with suppress(BlockingIOError):
            while True:
                sender, _ = self._listener.accept()
                sender.setblocking(False)
                self._unfinished[sender] = b""
        for sender in list(self._unfinished):
            for line in self._read_lines(sender):
                fields = json.loads(line)
                run = fields.pop("run", None)
                message = Message(**fields, sender=sender)
                if run:
                    message = self._numbered(message, *run)
                yield message

    def _numbered(self, message: Message, kind: str, run_id: str) -> Message:
        """Names a message's run in its context, as in `run 2`. Ids differ from trial to trial, and numbers do not."""
        library = message.source.partition(".")[0]
        numbers = self._run_numbers[library, kind]
        number = numbers.setdefault(run_id, len(numbers) + 1)
        if number == 1 and not message.is_part:
            return message
        return replace(message, context=f"{kind} {number} {message.context}".strip())

    def _read_lines(self, sender: socket.socket) -> list[bytes]:
        try:
            data = sender.recv(CHUNK_BYTES)
        except BlockingIOError:
            return []
        except ConnectionResetError:
            data = b""
        if not data:
            del self._unfinished[sender]
            sender.close()
            return []
        *lines, self._unfinished[sender] = (self._unfinished[sender] + data).split(b"\n")
        return lines

    def close(self) -> None:
        """Closes every connection, and removes the socket."""
        for connection in self.sockets:
            connection.close()
        self._folder.cleanup()
