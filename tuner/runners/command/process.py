"""A running command, with all the processes that it starts."""

from __future__ import annotations

import errno
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import termios
import tty
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tuner.runners.processes.leftovers import WORKER_MARK

REAPER = Path(__file__).with_name("reaper.py")
GRACE_SECONDS = 10.0  # between SIGTERM and SIGKILL
TERMINAL_SIZE = (50, 240)  # wide, so that programs neither wrap nor cut their lines of metrics
CHUNK_BYTES = 1 << 16


def _open_terminal() -> tuple[int, int]:
    """Returns the two ends of a pseudo-terminal that passes bytes on unchanged."""
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    termios.tcsetwinsize(theirs, TERMINAL_SIZE)
    return ours, theirs


def _with_stty(environment: Mapping[str, str], terminal: int, folder: Path) -> Mapping[str, str]:
    """Puts an `stty` on the path that looks at the command's terminal, where the real one looks at its input.

    Scripts ask it for their width. With a terminal as their input, they would also start to ask questions.
    """
    path = environment.get("PATH", os.defpath)
    stty = shutil.which("stty", path=path)
    if stty is None:
        return environment
    wrapper = folder / "stty"
    wrapper.write_text(f'#!/bin/sh\n[ -t 0 ] || exec <{os.ttyname(terminal)}\nexec {shlex.quote(stty)} "$@"\n')
    wrapper.chmod(0o755)
    return {**environment, "PATH": f"{folder}{os.pathsep}{path}"}


class ProcessTree:
    """Starts a command under the reaper. No shell runs, and the command's input is empty.

    Its stdout is a terminal, because programs in most languages hold their output back when it is a pipe.

    Args:
        arguments: The program and its arguments.
        folder: Its working directory.
        environment: All of its environment variables.
        grace_seconds: How long its processes get to exit after SIGTERM.

    Attributes:
        streams: The descriptors to read, by the names `stdout` and `stderr`.
        control: A socket that becomes readable once every process is gone.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        folder: Path,
        environment: Mapping[str, str],
        grace_seconds: float = GRACE_SECONDS,
    ) -> None:
        # If the worker dies, the command gets SIGTERM and a moment from its own parent, and not the worker's SIGKILL.
        environment = {name: value for name, value in environment.items() if name != WORKER_MARK}
        self._program = arguments[0]
        self._is_stopping = False
        self._programs = tempfile.TemporaryDirectory(prefix="tuner-bin-")
        self.control, their_control = socket.socketpair()
        stdout, their_stdout = _open_terminal()
        stderr, their_stderr = os.pipe()
        self.streams = {"stdout": stdout, "stderr": stderr}
        for descriptor in self.streams.values():
            os.set_blocking(descriptor, False)
        try:
            self._reaper = subprocess.Popen(
                [sys.executable, "-I", "-S", REAPER, str(their_control.fileno()), str(grace_seconds), *arguments],
                cwd=folder,
                env=_with_stty(environment, their_stdout, Path(self._programs.name)),
                stdin=subprocess.DEVNULL,
                stdout=their_stdout,
                stderr=their_stderr,
                pass_fds=[their_control.fileno()],
                start_new_session=True,
            )
        except BaseException:
            self._close_descriptors()
            self._programs.cleanup()
            raise
        finally:
            their_control.close()
            os.close(their_stdout)
            os.close(their_stderr)

    def read(self, stream_name: str) -> bytes | None:
        """Returns the output that is waiting, which may be none, or None if the stream has ended."""
        try:
            return os.read(self.streams[stream_name], CHUNK_BYTES) or None
        except BlockingIOError:
            return b""
        except OSError as error:
            if error.errno == errno.EIO:  # how a terminal ends
                return None
            raise

    def stop(self) -> None:
        """Has every process sent SIGTERM, and SIGKILL after the grace period. This returns at once."""
        if not self._is_stopping:
            self._is_stopping = True
            with suppress(OSError):  # they are gone already
                self.control.send(b"s")

    def exit_code(self) -> int:
        """Waits until every process is gone, and returns the command's exit code, or minus the signal that ended it.

        Raises:
            OSError: If the program could not be started.
        """
        try:
            kind, _, number = self.control.recv(64).decode().partition(" ")
        except ConnectionResetError:
            kind = ""
        if kind == "error":
            raise OSError(int(number), os.strerror(int(number)), self._program)
        if kind == "exit":
            return int(number)
        return -signal.SIGKILL  # the reaper itself was killed

    def close(self) -> None:
        """Ends whatever still runs, and waits for that."""
        self._close_descriptors()
        self._reaper.wait()
        self._programs.cleanup()

    def _close_descriptors(self) -> None:
        self.control.close()
        for descriptor in self.streams.values():
            os.close(descriptor)
