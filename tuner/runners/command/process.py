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
import threading
import tty
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tuner.runners.processes.leftovers import Descendants
from tuner.runners.processes.reaper import kill_all, wait_for_all

GRACE_SECONDS = 10.0  # between SIGTERM and SIGKILL
ORPHANED_GRACE_SECONDS = 2.0  # if the worker dies, since the trial may soon start again elsewhere
LINGER_SECONDS = 1.0  # for helpers such as `tee` to finish by themselves once the command has exited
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
    """Starts a command. No shell runs, and the command's input is empty.

    Its stdout is a terminal, because programs in most languages hold their output back when it is a pipe.

    Args:
        arguments: The program and its arguments.
        folder: Its working directory.
        environment: All of its environment variables.
        grace_seconds: How long its processes get to exit after SIGTERM.

    Attributes:
        streams: The descriptors to read, by the names `stdout` and `stderr`.
        control: A socket that is closed from the other end once every process is gone.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        folder: Path,
        environment: Mapping[str, str],
        grace_seconds: float = GRACE_SECONDS,
    ) -> None:
        self._grace_seconds = grace_seconds
        self._is_ending = threading.Event()
        self._start_error: OSError | None = None
        with ExitStack() as stack, ExitStack() as theirs:
            programs = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tuner-bin-")))
            self._descendants = Descendants(ORPHANED_GRACE_SECONDS)
            stack.callback(self._descendants.close)
            self.control, self._all_gone = map(stack.enter_context, socket.socketpair())
            (stdout, their_stdout), (stderr, their_stderr) = _open_terminal(), os.pipe()
            self.streams = {"stdout": stdout, "stderr": stderr}
            for ours, other_end in ((stdout, their_stdout), (stderr, their_stderr)):
                os.set_blocking(ours, False)
                stack.callback(os.close, ours)
                theirs.callback(os.close, other_end)
            environment = {**_with_stty(environment, their_stdout, programs), **self._descendants.mark}
            try:
                self._start(arguments, folder, environment, their_stdout, their_stderr)
            except OSError as error:
                self._start_error = error
                self._all_gone.close()
            else:
                supervisor = threading.Thread(target=self._supervise, name="command", daemon=True)
                supervisor.start()
                stack.callback(supervisor.join)
            self._cleanup = stack.pop_all()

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
        self._is_ending.set()

    def exit_code(self) -> int:
        """Waits until every process is gone, and returns the command's exit code, or minus the signal that ended it.

        Raises:
            OSError: If the program could not be started.
        """
        if self._start_error:
            raise self._start_error
        self.control.recv(1)
        code = self._command.returncode
        return -signal.SIGKILL if code is None else code  # it may hang in the kernel

    def close(self) -> None:
        """Ends whatever still runs, and waits for that."""
        self._grace_seconds = min(self._grace_seconds, ORPHANED_GRACE_SECONDS)
        self.stop()
        self._cleanup.close()

    def _start(
        self, arguments: Sequence[str], folder: Path, environment: Mapping[str, str], stdout: int, stderr: int
    ) -> None:
        blocked = signal.pthread_sigmask(signal.SIG_SETMASK, [])  # an embedded Ray blocks SIGTERM, which is inherited
        try:
            self._command = subprocess.Popen(
                arguments,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[self._descendants.reaper.pipe],
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        self._process = psutil.Process(self._command.pid)
        self._descendants.spare(self._process)

    def _supervise(self) -> None:
        """Waits for the command's exit or for `stop`, and then ends every process."""
        with self._all_gone:
            threading.Thread(target=self._wait_for_exit, name="command's exit", daemon=True).start()
            while not self._is_ending.wait(LINGER_SECONDS):
                with suppress(OSError):
                    self._descendants.strays()  # collects the orphans that have ended
            if self._command.returncode is not None:
                wait_for_all(self._running, LINGER_SECONDS)
            kill_all(self._running, self._grace_seconds)
            if sys.platform != "linux":  # where orphans are not adopted
                with suppress(OSError):
                    os.killpg(self._command.pid, signal.SIGKILL)

    def _wait_for_exit(self) -> None:
        self._command.wait()
        self._is_ending.set()

    def _running(self) -> set[psutil.Process]:
        command = {self._process} if self._command.returncode is None else set()
        return command | self._descendants.strays()
