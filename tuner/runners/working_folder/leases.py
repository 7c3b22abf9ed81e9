"""Linux's file leases. The kernel holds a writer's `open` back, for up to 45 s, until the lease's holder lets go."""

from __future__ import annotations

import fcntl
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

MAX_LEASES = 200  # each takes a descriptor


def take_lease(file: str | Path) -> int | None:
    """Returns a descriptor with a lease.

    There is none while the file is open for writing, for another user's file, on NFS, or outside Linux.
    """
    if sys.platform != "linux":
        return None
    try:
        descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # which is ignored, while SIGIO would end this process
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


def is_wanted_by_writer(descriptor: int) -> bool:
    """Returns whether something waits to write to the leased file."""
    return fcntl.fcntl(descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK


def end_lease(descriptor: int) -> None:
    """Lets writers have the file, and closes the descriptor."""
    with suppress(OSError):  # the kernel may have taken the lease away
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    os.close(descriptor)
