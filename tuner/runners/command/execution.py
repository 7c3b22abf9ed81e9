"""One run of a command: its processes, its output and its evaluations."""

from __future__ import annotations

import os
import select
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tuner.runners.command.inbox import Inbox, Message
from tuner.runners.command.printed import PrintedScores
from tuner.runners.command.process import GRACE_SECONDS, ProcessTree
from tuner.runners.command.sources import PRINTED, ScoreSources
from tuner.runners.command.startup.tuner_connection import GET_CHECKPOINT, SOCKET_VARIABLE

STARTUP_FOLDER = Path(__file__).with_name("startup")
POLL_SECONDS = 0.1
MAX_FINAL_READS = 1000  # far more than a terminal or a pipe can hold


@dataclass(frozen=True)
class Launch:
    """How to start one trial's command.

    Attributes:
        arguments: The program and its arguments.
        folder: Its working directory.
        environment: Its environment variables, to which ours are added.
        outputs: The folders that only this trial writes to, in which its log files may appear.
    """

    arguments: Sequence[str]
    folder: Path
    environment: Mapping[str, str]
    outputs: Sequence[Path] = ()


def _joined(*paths: str | Path | None) -> str:
    return os.pathsep.join(str(path) for path in paths if path)


def _with_our_variables(environment: Mapping[str, str], socket: Path) -> dict[str, str]:
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **environment}
    variables.pop("RANK", None)  # only a launcher inside the command may silence a process by its rank
    variables[SOCKET_VARIABLE] = str(socket)
    variables["PYTHONUNBUFFERED"] = "1"
    variables["PYTHONPATH"] = _joined(STARTUP_FOLDER, environment.get("PYTHONPATH"))
    # `python` is then found even where the virtual environment was never activated.
    variables["PATH"] = _joined(environment.get("PATH", os.defpath), Path(sys.executable).parent)
    return variables


class Execution:
    """Starts a command. Use it as a context manager, so that no process is left behind.

    Args:
        arguments: The program and its arguments.
        folder: Its working directory.
        environment: Its environment variables, to which ours are added.
        printed: Reads scores from its output.
        sources: Chooses between those and the metrics that it sends.
        echo: Called with each piece of its output.
        grace_seconds: How long its processes get to exit after SIGTERM.

    Example:
        >>> with Execution(["echo", "loss=1"], Path(), os.environ, PrintedScores("loss"), ScoreSources("loss")) as run:
        ...     [message.metrics for message in run.messages() if message], run.exit_code()
        ([{'loss': 1.0}], 0)
    """

    def __init__(
        self,
        arguments: Sequence[str],
        folder: Path,
        environment: Mapping[str, str],
        printed: PrintedScores,
        sources: ScoreSources,
        echo: Callable[[bytes], object] = len,
        grace_seconds: float = GRACE_SECONDS,
    ) -> None:
        self._printed = printed
        self._sources = sources
        self._echo = echo
        with ExitStack() as stack:
            self._inbox = Inbox()
            stack.callback(self._inbox.close)
            variables = _with_our_variables(environment, self._inbox.path)
            self._tree = ProcessTree(arguments, folder, variables, grace_seconds)
            stack.callback(self._tree.close)
            self._cleanup = stack.pop_all()
        self._open_streams = dict(self._tree.streams)

    def __enter__(self) -> Execution:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def messages(self) -> Iterator[Message | None]:
        """Yields each evaluation and each call of `get_checkpoint`, until every process is gone. The caller answers.

        None is yielded in between, at least every `POLL_SECONDS`, so that the caller can stop a silent command.
        """
        while self._tree.control.fileno() not in self._wait(POLL_SECONDS):
            yield from self._receive()
            yield None
        for _ in range(MAX_FINAL_READS):
            if self._wait(0) == {self._tree.control.fileno()}:
                break
            yield from self._receive()
        yield from self._chosen(self._printed.finish())
        yield from self._sources.finish()

    def stop(self) -> None:
        """Begins to stop every process, politely first. `messages` ends when they are gone."""
        self._tree.stop()

    def exit_code(self) -> int:
        """Returns the exit code, or minus the signal that ended the command. Raises OSError if it could not start."""
        return self._tree.exit_code()

    def _wait(self, seconds: float) -> set[int]:
        """Returns the descriptors that have something to read, as soon as there are any."""
        poll = select.poll()
        sockets = [self._tree.control, *self._inbox.sockets]
        for descriptor in (*self._open_streams.values(), *(each.fileno() for each in sockets)):
            poll.register(descriptor, select.POLLIN)
        return {descriptor for descriptor, _ in poll.poll(seconds * 1000)}

    def _receive(self) -> Iterator[Message]:
        printed = []
        for name in list(self._open_streams):
            data = self._tree.read(name)
            if data is None:
                del self._open_streams[name]
            elif data:
                self._echo(data)
                printed += self._printed.feed(name, data)
        # Messages are read after the output and handled before it, so that a source's announcement is never overtaken.
        for message in self._inbox.receive():
            if message.source == GET_CHECKPOINT:
                yield message
            else:
                yield from self._sources.add(message)
        yield from self._chosen(printed)

    def _chosen(self, printed: list[dict[str, float]]) -> Iterator[Message]:
        for metrics in printed:
            yield from self._sources.add(Message(PRINTED, metrics))
