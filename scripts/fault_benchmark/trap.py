"""Steers `trap.c`, which stops a process in the middle of a write so that a fault can land exactly there."""

from __future__ import annotations

import ctypes
import mmap
import os
import subprocess
from pathlib import Path

# The writes to wait for, as patterns of their paths.
STEP = "*/progress.txt"
SAVE = "*@(model|checkpoint|weights)*"  # the code's own, and tuner's copies
RECORD = "*/ledger/*"
ANY_WRITE = "*"
UNPACKING = ("/tuner-code-", "/tuner-checkpoint-")  # in the paths of files that have a save's name, and are not one


class _Shared(ctypes.Structure):
    """The struct of `trap.c`."""

    _fields_ = (
        ("countdown", ctypes.c_int),
        ("holder", ctypes.c_int),
        ("error", ctypes.c_int),
        ("refusals", ctypes.c_int),
        ("disk", ctypes.c_char * 1024),
        ("pattern", ctypes.c_char * 1024),
        ("held_path", ctypes.c_char * 4096),
    )


class Trap:
    """Builds the library in `folder`, for the files under `disk`.

    Attributes:
        variables: What a process needs in its environment to be subject to the trap.
    """

    def __init__(self, folder: Path, disk: Path) -> None:
        library = folder / "trap.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c"), "-ldl"], check=True)
        file = folder / "trap"
        file.write_bytes(bytes(ctypes.sizeof(_Shared)))
        with file.open("r+b") as stream:
            self._shared = _Shared.from_buffer(mmap.mmap(stream.fileno(), 0))
        self._shared.disk = os.fsencode(disk)
        self.variables = {"LD_PRELOAD": str(library), "FAULT_TRAP": str(file)}

    def arm(self, pattern: str, count: int) -> None:
        """Has the last of the next `count` writes to such paths held halfway."""
        self._shared.pattern = pattern.encode()
        self._shared.countdown = count

    @property
    def holder(self) -> int:
        """The id of the process that is held, or 0."""
        return self._shared.holder

    @property
    def held_path(self) -> str:
        return os.fsdecode(self._shared.held_path.removeprefix(self._shared.disk))

    def release(self) -> None:
        """Lets the held write go on, and holds no other."""
        self._shared.countdown = 0
        self._shared.holder = 0

    def break_disk(self, error: int) -> None:
        """Has every write fail with this error number."""
        self._shared.refusals = 0
        self._shared.error = error

    def has_refused(self) -> bool:
        """Returns whether a write has failed since the disk last broke."""
        return self._shared.refusals > 0

    def mend_disk(self) -> None:
        """Lets writes succeed again."""
        self._shared.error = 0
