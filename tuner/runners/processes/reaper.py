"""The reaper, which ends what a process has started once that process has died, however that came about.

Orphans cannot be traced to their parent, so they are known by a mark: an environment variable, or the reaper's pipe,
which a fork or a command inherits. Until that pipe closes, the reaper is only a shell that waits, and so costs nothing.
It then runs this file as a script.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import psutil

# In the background, since Ray kills a worker's direct children as the worker exits.
_WAIT_AND_RUN = """trap '' HUP INT TERM; exec 3<&0; (read -r dismissal <&3 || exec "$@") &"""
_DELETE = 'mv "$0" "$0.gone" && rm -rf "$0.gone"'  # so that a worker that lives on never sees half of it
KILL_SECONDS = 5  # a process that hangs in the kernel, as on a lost NFS server, outlasts SIGKILL
POLL_SECONDS = 0.005
PR_SET_CHILD_SUBREAPER = 36
PR_GET_CHILD_SUBREAPER = 37

Find = Callable[[], set[psutil.Process]]

_lifelines: set[int] = set()


def _close_lifelines() -> None:
    """Keeps a fork from holding a reaper's pipe open after its parent has died."""
    while _lifelines:
        with suppress(OSError):
            os.close(_lifelines.pop())


os.register_at_fork(after_in_child=_close_lifelines)


@contextmanager
def adopting_orphans(*, is_on: bool = True) -> Iterator[None]:
    """Makes this process the parent of its descendants that lose theirs, as daemons do. Only Linux can."""
    if sys.platform != "linux":
        yield
        return
    prctl = ctypes.CDLL(None).prctl
    was_on = ctypes.c_int()
    prctl(PR_GET_CHILD_SUBREAPER, ctypes.byref(was_on), 0, 0, 0)
    prctl(PR_SET_CHILD_SUBREAPER, int(is_on), 0, 0, 0)
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, was_on.value, 0, 0, 0)


class _Waiter:
    """A shell that runs a command once this process has died.

    Attributes:
        pipe: The end of the pipe that it waits on.
    """

    def __init__(self) -> None:
        self.pipe, self._lifeline = os.pipe()
        _lifelines.add(self._lifeline)

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        with adopting_orphans(is_on=False):
            subprocess.run(
                ["/bin/sh", "-c", _WAIT_AND_RUN, "reaper", *command],
                cwd="/",
                env=environment,
                stdin=self.pipe,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                check=True,
            )

    def dismiss(self) -> bool:
        """Has the shell exit without doing anything. Returns False in a fork, which cannot."""
        if self._lifeline not in _lifelines:
            return False
        _lifelines.remove(self._lifeline)
        os.write(self._lifeline, b"\n")
        os.close(self._lifeline)
        os.close(self.pipe)
        return True


class Reaper(_Waiter):
    """Starts a reaper for this process.

    Args:
        variable: The name of the environment variable that marks the processes to kill.
        value: Its value in them.
        folder: A folder to delete once they are gone.
        grace_seconds: How long they get to exit after SIGTERM.
    """

    def __init__(self, variable: str, value: str, folder: str = "", grace_seconds: float = 0) -> None:
        super().__init__()
        arguments = [variable, value, folder, grace_seconds, os.getpid(), self.pipe, os.fstat(self.pipe).st_ino]
        unmarked = os.environ | {variable: ""}  # or an earlier reaper of this process would kill this one
        self.start([sys.executable, "-P", __file__, *map(str, arguments)], unmarked)


@contextmanager
def deleted_afterwards(folder: str) -> Iterator[None]:
    """Deletes a folder when the block ends, or when this process dies."""
    waiter = _Waiter()
    waiter.start(["/bin/sh", "-c", _DELETE, folder], os.environ)
    try:
        yield
    finally:
        if waiter.dismiss():
            shutil.rmtree(folder, ignore_errors=True)


def with_descendants(parents: set[psutil.Process]) -> set[psutil.Process]:
    """Returns these processes, and all that descend from them."""
    family = set(parents)
    for parent in parents:
        with suppress(psutil.Error):
            family.update(parent.children(recursive=True))
    return family


def marked_with(variable: str, value: str) -> set[psutil.Process]:
    """Returns the other processes that were started with this value in their environment."""
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and process.environ().get(variable) == value:
                found.add(process)
    return found


def _living(processes: set[psutil.Process]) -> set[psutil.Process]:
    living = set()
    for process in processes:
        with suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                living.add(process)
    return living


def wait_for_all(find: Find, seconds: float) -> None:
    """Returns when `find` finds nothing, or after this long."""
    deadline = time.monotonic() + seconds
    while find() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


def kill_all(find: Find, grace_seconds: float = 0) -> None:
    """Kills what `find` returns, with its descendants. With a grace period, they get SIGTERM and that long first."""
    asked = with_descendants(find()) if grace_seconds else set()
    for process in asked:
        with suppress(psutil.Error):  # psutil also refuses a process id that has been given out again
            process.terminate()

    def left() -> set[psutil.Process]:
        return _living(asked) | find()

    if asked:
        wait_for_all(left, grace_seconds)
    deadline = time.monotonic() + KILL_SECONDS
    while (found := left()) and time.monotonic() < deadline:  # a process may fork as it is killed
        for process in with_descendants(found):
            with suppress(psutil.Error):
                process.kill()
        time.sleep(POLL_SECONDS)


def _heirs_of(owner: int, descriptor: str, inode: str) -> set[psutil.Process]:
    """Returns the processes that have inherited the owner's descriptor of a pipe. Only Linux shows them."""
    found = set()
    for process in psutil.process_iter():
        with suppress(OSError):
            has_pipe = os.readlink(f"/proc/{process.pid}/fd/{descriptor}") == f"pipe:[{inode}]"
            if has_pipe and process.pid not in (owner, os.getpid()):
                found.add(process)
    return found


def main(variable: str, value: str, folder: str, grace_seconds: str, owner: str, descriptor: str, inode: str) -> None:
    """Clears up after an owner that has died."""
    kill_all(lambda: marked_with(variable, value) | _heirs_of(int(owner), descriptor, inode), float(grace_seconds))
    if folder:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
