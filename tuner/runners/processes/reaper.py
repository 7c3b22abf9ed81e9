"""The reaper, which kills what a process has started once that process has died, however that came about.

Orphans cannot be traced to their parent, so they are known by a mark: an environment variable, or, in a fork that runs
no new program, the reaper's pipe. Until that pipe closes, the reaper is only a shell that waits, and so costs nothing.
It then runs this file as a script.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

# In the background, since Ray kills a worker's direct children as the worker exits.
_WAIT_AND_RUN = """trap '' HUP INT TERM; exec 3<&0; (read -r dismissal <&3 || exec "$@") &"""
_DELETE = 'mv "$0" "$0.gone" && rm -rf "$0.gone"'  # so that a worker that lives on never sees half of it
KILL_SECONDS = 5  # a process that hangs in the kernel, as on a lost NFS server, outlasts SIGKILL

_lifelines: set[int] = set()


def _close_lifelines() -> None:
    """Keeps a fork from holding a reaper's pipe open after its parent has died."""
    while _lifelines:
        with suppress(OSError):
            os.close(_lifelines.pop())


os.register_at_fork(after_in_child=_close_lifelines)


class _Waiter:
    """A shell that runs a command once this process has died."""

    def __init__(self) -> None:
        self._pipe, self._lifeline = os.pipe()
        _lifelines.add(self._lifeline)

    def start(self, *command: str) -> None:
        subprocess.run(
            ["/bin/sh", "-c", _WAIT_AND_RUN, "reaper", *command],
            cwd="/",
            stdin=self._pipe,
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
        os.close(self._pipe)
        return True


class Reaper(_Waiter):
    """Starts a reaper for this process.

    Args:
        variable: The name of the environment variable that marks the processes to kill.
        value: Its value in them.
        folder: A folder to delete once they are gone.
    """

    def __init__(self, variable: str, value: str, folder: str = "") -> None:
        super().__init__()
        pipe = f"pipe:[{os.fstat(self._pipe).st_ino}]"
        self.start(sys.executable, "-P", __file__, variable, value, folder, str(os.getpid()), str(self._pipe), pipe)


@contextmanager
def deleted_afterwards(folder: str) -> Iterator[None]:
    """Deletes a folder when the block ends, or when this process dies."""
    waiter = _Waiter()
    waiter.start("/bin/sh", "-c", _DELETE, folder)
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


def kill_all(find: Callable[[], set[psutil.Process]]) -> None:
    """Kills what `find` returns, with its descendants, until it finds nothing. A process may fork as it is killed."""
    deadline = time.monotonic() + KILL_SECONDS
    while (found := find()) and time.monotonic() < deadline:
        for process in with_descendants(found):
            with suppress(psutil.Error):  # psutil also refuses a process id that has been given out again
                process.kill()
        time.sleep(0.005)


def _forks_of(owner: int, descriptor: str, pipe: str) -> set[psutil.Process]:
    """Returns the processes that have inherited the owner's descriptor of the pipe. Only Linux shows them."""
    found = set()
    for process in psutil.process_iter():
        with suppress(OSError):
            if process.pid not in (owner, os.getpid()) and os.readlink(f"/proc/{process.pid}/fd/{descriptor}") == pipe:
                found.add(process)
    return found


def main(variable: str, value: str, folder: str, owner: str, descriptor: str, pipe: str) -> None:
    """Clears up after an owner that has died."""
    kill_all(lambda: marked_with(variable, value) | _forks_of(int(owner), descriptor, pipe))
    if folder:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
