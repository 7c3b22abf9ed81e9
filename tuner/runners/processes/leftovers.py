"""Ends the processes that a trial leaves behind, so that none of them runs beside a later one.

A process is spared for as long as code holds its handle. That keeps what is meant for later trials, such as
joblib's workers or W&B's service, whose owners would hang or fail without it.
"""

from __future__ import annotations

import gc
import io
import multiprocessing.process
import os
import secrets
import subprocess
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil

from tuner.runners.processes.reaper import Reaper, adopting_orphans, kill_all

MARK = "TUNER_WORKER"
# Python and torch keep only the ids of these helpers, and share them among all that runs in a process.
SHARED_HELPERS = ("resource_tracker", "multiprocessing.forkserver", "torch_shm_manager")


def _children_of_thread(thread: str) -> bytes:
    with io.FileIO(f"/proc/self/task/{thread}/children") as file:  # unbuffered, as a Ray worker has dozens of threads
        return file.readall()


def _children() -> set[psutil.Process]:
    """Returns this process's children. psutil reads every process on the machine for that, which takes milliseconds."""
    try:
        lists = map(_children_of_thread, os.listdir("/proc/self/task"))
        return {psutil.Process(int(pid)) for pid in b" ".join(lists).split()}
    except (OSError, psutil.Error):  # outside Linux, or one of them has just ended
        return set(psutil.Process().children())


def _collect(child: psutil.Process) -> bool:
    """Collects a child if it has ended, and returns whether it has."""
    try:
        return os.waitpid(child.pid, os.WNOHANG) != (0, 0)
    except ChildProcessError:
        return True


def _is_shared_helper(process: psutil.Process) -> bool:
    command = " ".join(process.cmdline())
    return any(name in command for name in SHARED_HELPERS)


def _held_pids() -> set[int | None]:
    """Returns the ids of the children whose `Popen` or `Process` is still in use."""
    # multiprocessing holds every running child itself, so it has to let go while the collector looks.
    running: set[multiprocessing.process.BaseProcess] = getattr(multiprocessing.process, "_children", set())
    still_held = weakref.WeakSet(running)
    running.clear()
    gc.collect()
    running.update(still_held)
    # A `Popen` that is dropped while it runs is finalised, and then kept by the subprocess module.
    handles = [found for found in gc.get_objects() if issubclass(type(found), subprocess.Popen)]
    held = [*still_held, *(handle for handle in handles if not gc.is_finalized(handle))]
    return {getattr(handle, "pid", None) for handle in held}


class Descendants:
    """Answers for the processes that this one starts from now on, even if it is killed.

    Args:
        grace_seconds: How long they get to exit after SIGTERM in that case.

    Attributes:
        mark: The environment variable that they have to be given.
        reaper: Ends them in that case.
    """

    def __init__(self, grace_seconds: float = 0) -> None:
        self.mark = {MARK: secrets.token_hex(8)}
        self.reaper = Reaper(MARK, self.mark[MARK], grace_seconds=grace_seconds)
        self._cleanup = ExitStack()
        self._cleanup.callback(self.reaper.dismiss)
        self._cleanup.enter_context(adopting_orphans())
        self._spared = _children()
        self._seen: set[psutil.Process] = set()
        self._held: set[int | None] = set()  # as of the last child that was new

    def spare(self, child: psutil.Process) -> None:
        """Leaves a child to the caller."""
        self._spared.add(child)

    def strays(self) -> set[psutil.Process]:
        """Returns the running children whose handles no code holds, after collecting those that have ended."""
        while True:  # a child that has ended may have left children of its own
            children = _children() - self._spared
            if children - self._seen:
                self._held = _held_pids()
                self._seen = children
            children = {child for child in children if child.pid not in self._held}
            if not list(filter(_collect, children)):
                break
        strays: set[psutil.Process] = set()
        for child in children:
            with suppress(psutil.Error):
                strays.update(child.children() if _is_shared_helper(child) else [child])  # a fork server's children
        return {stray for stray in strays if stray.pid not in self._held}

    def close(self) -> None:
        """Leaves this process as it was, for a caller that lives on."""
        self._cleanup.close()


class Leftovers(Descendants):
    """Answers for all that a worker's trials start."""

    def __init__(self) -> None:
        super().__init__()
        os.environ.update(self.mark)
        self._cleanup.callback(os.environ.pop, MARK, None)

    @contextmanager
    def ended_afterwards(self) -> Iterator[None]:
        """Kills what the block leaves running. An error has to be handled within it, as a traceback holds handles."""
        try:
            yield
        finally:
            self._seen = set()  # since the trial may have let go of a handle
            with suppress(OSError):  # with no descriptor left to look with, the worker is replaced and reaped
                kill_all(self.strays)
