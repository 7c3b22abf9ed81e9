"""Helper processes, which do the work of tracking where it cannot hold the driver up."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tuner.storage.store import Store


def start_helper(
    module: str, store: Store, environment: dict[str, str] | None = None, folder: str | None = None
) -> subprocess.Popen[str]:
    """Runs a module as a process that Ctrl-C does not reach.

    The helper reads the run's location from its input, and ends when that closes. The location is not an argument,
    since a URI may hold credentials.
    """
    process = subprocess.Popen(
        [sys.executable, "-m", module],
        cwd=folder,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env=environment,
        process_group=0,  # in a session of its own, Linux would give it a full share of the CPU, however nice it is
    )
    print(store.location, file=process.stdin, flush=True)
    return process


def kill_helper(process: subprocess.Popen[str]) -> None:
    """Kills a helper, and the processes that it has started in its group."""
    if process.returncode is None:  # until it is waited for, no other process can have its id
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


def stop_helper(process: subprocess.Popen[str]) -> None:
    """Kills a helper, and closes its pipes."""
    kill_helper(process)
    process.wait()
    for pipe in filter(None, (process.stdin, process.stdout)):
        with suppress(OSError):
            pipe.close()
