"""Notices two trials that save their checkpoints at one path side by side, so that each may report the other's model.

A relative path is each trial's own, but an absolute one is not.
"""

from __future__ import annotations

import errno
import hashlib
import os
import socket
import sys
import weakref
from pathlib import Path

_holders: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _let_go_in_fork() -> None:
    for holder in _holders:
        holder.close()


os.register_at_fork(after_in_child=_let_go_in_fork)


class CheckpointPath:
    """An attempt's claim to the path of its latest checkpoint, among the processes of one Linux machine.

    The claim is an abstract socket's name, which needs no file and ends with its process.

    Args:
        since: When the attempt began, by the wall clock. What nobody has written since then may be shared.
    """

    def __init__(self, since: float) -> None:
        self._since = since
        self._holder: socket.socket | None = None

    def claim(self, checkpoint: str) -> str | None:
        """Returns what is wrong, if another running trial has written its latest checkpoint to the same path."""
        self.release()
        path = Path(checkpoint).resolve()
        if sys.platform != "linux":
            return None
        try:
            if all(file.lstat().st_mtime < self._since for file in (path, *path.rglob("*"))):
                return None
            name = hashlib.sha256(os.fsencode(f"{path.stat().st_dev} {path}")).hexdigest()
            self._holder = socket.socket(socket.AF_UNIX)
            _holders.add(self._holder)
            self._holder.bind(f"\0tuner-checkpoint-{name}")
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return (
                    f"two trials that run side by side both save their checkpoints as {path}, so each may report the "
                    "other's model. Save them under a relative path, or set search.concurrency=1"
                )
        return None

    def release(self) -> None:
        """Gives up the claim, if there is one."""
        if self._holder:
            self._holder.close()
            self._holder = None
