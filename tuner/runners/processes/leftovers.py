"""Ends the processes that a function or a task leaves behind, so that none of them runs beside a later trial.

A process is spared for as long as code holds its handle. That keeps what is meant for later trials, such as
joblib's workers or W&B's service, whose owners would hang or fail without it.
"""

from __future__ import annotations

import ctypes
import gc
import multiprocessing.process
import os
import secrets
import subprocess
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from tuner.runners.processes.reaper import Reaper, kill_all

WORKER_MARK = "TUNER_WORKER"
PR_SET_CHILD_SUBREAPER = 36
# Python and torch keep only the ids of these helpers, and share them among all that runs in a process.
SHARED_HELPERS = ("resource_tracker", "multiprocessing.forkserver", "torch_shm_manager")


def adopt_orphans(*, is_on: bool = True) -> None:
    """Makes this process the parent of its descendants that lose theirs, as daemons do. Only Linux can."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, int(is_on), 0, 0, 0)


def _children() -> set[psutil.Process]:
    return set(psutil.Process().children())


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


class Leftovers:
    """Answers for the processes that this one starts from now on, even if it is killed."""

    def __init__(self) -> None:
        mark = secrets.token_hex(8)
        self._reaper = Reaper(WORKER_MARK, mark)
        os.environ[WORKER_MARK] = mark
        adopt_orphans()
        self._earlier = _children()

    @contextmanager
    def ended_afterwards(self) -> Iterator[None]:
        """Kills what the block leaves running. An error has to be handled within it, as a traceback holds handles."""
        try:
            yield
        finally:
            with suppress(OSError):  # with no descriptor left to look with, the worker is replaced and reaped
                self._end()

    def close(self) -> None:
        """Leaves this process as it was, for a caller that lives on after the search."""
        adopt_orphans(is_on=False)
        os.environ.pop(WORKER_MARK, None)
        self._reaper.dismiss()

    def _end(self) -> None:
        if not _children() - self._earlier:
            return
        held = _held_pids()
        kill_all(lambda: self._left_running(held))

    def _left_running(self, held: set[int | None]) -> set[psutil.Process]:
        running: set[psutil.Process] = set()
        for child in _children() - self._earlier:
            if child.pid in held:
                continue
            with suppress(ChildProcessError, psutil.Error):
                if _is_shared_helper(child):
                    running.update(fork for fork in child.children() if fork.pid not in held)  # a fork server's
                elif os.waitpid(child.pid, os.WNOHANG) == (0, 0):
                    running.add(child)
        return running
