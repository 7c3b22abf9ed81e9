"""One state of one file, whose content is held on to while the script goes on."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from tuner.core.files import file_stamp
from tuner.runners.command.models.kinds import family_of
from tuner.runners.working_folder.leases import end_lease, is_wanted_by_writer


class LostVersion(Exception):
    """The script has overwritten or deleted a file before it was copied."""


@dataclass(eq=False)
class Version:
    """A file or a link as the script left it at some time, or its deletion.

    Its content stays in the script's own file, under a lease, until a writer asks for that file. Only then is it
    copied, and only if it is still needed. The lease's descriptor outlasts a renaming or a deletion.

    Attributes:
        path: Where the script wrote it.
        name: Its name in an export.
        status: What `lstat` gave, or None for a deletion.
        unseen_at: The last time at which it was known not to be there.
        began: When its writing began, as far as that was seen.
        found_at: When it was found whole.
        scores: How many scores had come by then.
        writes: How often its family of files had been written by then, where the system counts that.
        target: The absolute path to which it leads, if it is a link.
    """

    path: str
    name: str
    status: os.stat_result | None
    unseen_at: float
    began: float
    found_at: float
    scores: int = 0
    writes: int = 0
    target: str | None = None
    lease: int | None = None
    copy: Path | None = None
    family: str = field(init=False)

    def __post_init__(self) -> None:
        self.family = family_of(self.name)

    @property
    def size(self) -> int:
        return self.status.st_size if self.status else 0

    @property
    def ended(self) -> float:
        """When its writing ended."""
        return min(max(self.began, self.status.st_mtime if self.status else 0), self.found_at)

    @property
    def is_file(self) -> bool:
        return self.status is not None and self.target is None

    @property
    def is_held(self) -> bool:
        return self.lease is not None or self.copy is not None

    @property
    def has_waiting_writer(self) -> bool:
        return self.lease is not None and is_wanted_by_writer(self.lease)

    @contextmanager
    def reading(self) -> Iterator[BinaryIO]:
        """Yields its content.

        Raises:
            LostVersion: If that is gone, or has changed by the end of the block.
        """
        if self.copy:
            with self.copy.open("rb") as stream:
                yield stream
            return
        try:
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK) if self.lease is None else os.dup(self.lease)
        except OSError:
            raise LostVersion(self.path) from None
        with open(descriptor, "rb") as stream:
            self._check(descriptor)
            stream.seek(0)
            try:
                yield stream
            finally:
                self._check(descriptor)

    def copy_into(self, folder: Path) -> None:
        """Copies its content, if that is still there and there is room, and lets writers have the file."""
        with suppress(OSError):
            descriptor, copy = tempfile.mkstemp(dir=folder)
            try:
                with open(descriptor, "wb") as written, self.reading() as stream:
                    shutil.copyfileobj(stream, written, 1 << 22)
                self.copy = Path(copy)
            except (OSError, LostVersion):
                os.unlink(copy)
        self._end_lease()

    def let_go(self) -> None:
        """Stops holding its content."""
        self._end_lease()
        if self.copy:
            self.copy.unlink(missing_ok=True)
            self.copy = None

    def _end_lease(self) -> None:
        if self.lease is not None:
            end_lease(self.lease)
            self.lease = None

    def _check(self, descriptor: int) -> None:
        if self.status is None or file_stamp(os.fstat(descriptor)) != file_stamp(self.status):
            raise LostVersion(self.path)
