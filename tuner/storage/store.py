"""Files by relative path, in a local folder or behind a URI."""

from __future__ import annotations

import copy
import errno
import logging
import os
import shutil
import stat
import tempfile
import time
import uuid
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import parse_qs, unquote, urlsplit

from tuner.errors import InputError, StorageError
from tuner.storage.uris import is_uri, joined, reason_without_secrets, with_encoded_credentials, without_secrets

logger = logging.getLogger(__name__)

T = TypeVar("T")
RETRY_PAUSES = (0.5, 1, 2, 4, 8, 15)
FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
GCS_SCHEMES = ("gs://", "gcs://")
GCS_RETRY_SECONDS = 5  # Google's client retries within each of our tries, by default for 15 minutes
GCS_REWRITE_SECONDS = 1.0  # Google Cloud Storage allows one write a second to a name


def is_disk_full(error: BaseException | None) -> bool:
    """Returns whether the error, or one that led to it, says that a disk or a quota is full."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in FULL_DISK:
            return True
        error = error.__cause__ or error.__context__
    return False


def checksum(file: Path) -> int:
    """Returns the file's CRC-32."""
    total = 0
    with file.open("rb", buffering=0) as stream:
        while chunk := stream.read(1 << 16):  # a larger buffer would be mapped anew for each read
            total = zlib.crc32(chunk, total)
    return total


def closed_modes(sources: Iterable[Path]) -> int:
    """Returns a umask that shuts out the group and the others, each unless they may read all of these files."""
    closed = 0
    for source in sources:
        with suppress(OSError):
            mode = source.stat().st_mode
            if not mode & stat.S_IROTH:
                closed |= stat.S_IRWXO if mode & stat.S_IRGRP else stat.S_IRWXO | stat.S_IRWXG
    return closed


class Store(ABC):
    """Reads and writes files by their path within one folder or URI.

    Only whole files are written, since an object store can neither append nor rename.

    Args:
        location: The folder or the URI.
    """

    def __init__(self, location: str) -> None:
        self.location = location
        self.check_lease: Callable[[], None] | None = None  # is called before each write and delete

    def __str__(self) -> str:
        return without_secrets(self.location)

    def address(self, path: str) -> str:
        """Returns the file's full path or URI, without secrets, for showing to the user."""
        return joined(str(self), path)

    @abstractmethod
    def read(self, path: str, offset: int = 0) -> bytes:
        """Returns the file's bytes from the offset on, or raises FileNotFoundError."""

    @abstractmethod
    def write(self, path: str, data: bytes) -> None:
        """Replaces the file in one step, so that no reader sees a part of it."""

    @abstractmethod
    def write_durably(self, path: str, data: memoryview) -> None:
        """Like `write`, for a file that several processes may write at once. It survives a power cut."""

    @abstractmethod
    def size(self, path: str) -> int | None:
        """Returns the file's size in bytes, or None if there is no such file."""

    @abstractmethod
    def sizes(self, folder: str) -> dict[str, int]:
        """Returns the size of every file under the folder, at any depth, by its path."""

    @abstractmethod
    def folders(self) -> list[str]:
        """Returns the names of the folders that lie directly in this one."""

    @abstractmethod
    def delete(self, path: str) -> None:
        """Deletes the file, if it exists."""

    @abstractmethod
    def writing(self, path: str) -> AbstractContextManager[Path]:
        """Yields a local file to fill, which is at `path` once the block ends."""

    @abstractmethod
    def reading(self, path: str) -> AbstractContextManager[Path]:
        """Yields a local file with the content of `path`."""

    def make_durable(self, path: str) -> None:  # noqa: B027
        """Returns once the file would survive a power cut."""

    def restrict_to(self, sources: Iterable[Path], path: str = "") -> None:  # noqa: B027
        """Closes a file, by default the whole folder, to all who may not read every source. A bucket has no modes."""

    def without_waiting(self) -> Store:
        """Returns the same store, for a caller that tries again by itself instead of waiting out a transient error."""
        return self

    def _check_lease(self) -> None:
        if self.check_lease:
            self.check_lease()


class LocalStore(Store):
    """A folder on a local disk or a network file system."""

    def __init__(self, location: str) -> None:
        super().__init__(os.path.abspath(os.path.expanduser(location)))
        self.root = Path(self.location)

    def read(self, path: str, offset: int = 0) -> bytes:
        with (self.root / path).open("rb") as stream:
            stream.seek(offset)
            return stream.read()

    def write(self, path: str, data: bytes) -> None:
        with self.writing(f"{path}.{os.getpid()}.part") as part:
            part.write_bytes(data)
        part.replace(self.root / path)

    def write_durably(self, path: str, data: memoryview) -> None:
        with self.writing(f"{path}.{uuid.uuid4().hex}.part") as part, part.open("wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())  # before the renaming, since it may replace a copy that others rely on
        part.replace(self.root / path)
        self.make_durable(path)

    def size(self, path: str) -> int | None:
        try:
            return (self.root / path).stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            return None

    def sizes(self, folder: str) -> dict[str, int]:
        found = {}
        for parent, _, names in os.walk(self.root / folder):
            for name in names:
                path = os.path.relpath(os.path.join(parent, name), self.root)
                if (size := self.size(path)) is not None:
                    found[path] = size
        return found

    def folders(self) -> list[str]:
        return next(os.walk(self.root), ("", [], []))[1]

    def delete(self, path: str) -> None:
        self._check_lease()
        file = self.root / path
        file.unlink(missing_ok=True)
        if file.parent.name.startswith("checkpoint-"):
            with suppress(OSError):
                file.parent.rmdir()

    @contextmanager
    def writing(self, path: str) -> Iterator[Path]:
        self._check_lease()
        file = self.root / path
        if not os.path.isdir(os.path.dirname(file)):  # which is quicker to ask than to try
            file.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield file
        except BaseException:
            file.unlink(missing_ok=True)
            raise

    @contextmanager
    def reading(self, path: str) -> Iterator[Path]:
        yield self.root / path

    def restrict_to(self, sources: Iterable[Path], path: str = "") -> None:
        target = self.root / path
        if closed := closed_modes(sources):
            with suppress(OSError):  # it is another user's, or the disk has no permissions
                target.chmod(stat.S_IMODE(target.stat().st_mode) & ~closed)

    def make_durable(self, path: str) -> None:
        file = self.root / path
        for target in (file, file.parent):
            with suppress(FileNotFoundError):
                descriptor = os.open(target, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)


def _with_retry_limit(uri: str) -> str:
    """Returns the URI with a limit on how long Google's client retries, unless it has one or is not Google's."""
    query = urlsplit(uri).query
    if not uri.startswith(GCS_SCHEMES) or "retry_limit_seconds" in parse_qs(query):
        return uri
    separator = "&" if query else "?"
    return f"{uri.removesuffix('?')}{separator}retry_limit_seconds={GCS_RETRY_SECONDS}"


class _RewriteLimit:
    """Spaces out the changes to each name, for a service that throttles them."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._free_at: dict[str, float] = {}

    @contextmanager
    def turn(self, name: str) -> Iterator[None]:
        """Waits until the name may be changed again, and counts the block as a change."""
        time.sleep(max(0, self._free_at.get(name, 0) - time.monotonic()))
        try:
            yield
        finally:
            now = time.monotonic()
            self._free_at[name] = now + self._seconds
            for other, free_at in self._free_at.copy().items():  # a copy, since other threads write too
                if free_at <= now:
                    self._free_at.pop(other, None)


class ObjectStore(Store):
    """A prefix in S3, Google Cloud Storage or another of `pyarrow.fs`'s services. It retries transient errors."""

    def __init__(self, location: str) -> None:
        from pyarrow import fs

        super().__init__(location)
        self._arrow = fs
        try:
            self._files, self._root = fs.FileSystem.from_uri(_with_retry_limit(with_encoded_credentials(location)))
        except (OSError, ValueError) as error:
            reason = reason_without_secrets(error, location)
            raise InputError(f"{self}: cannot be opened: {reason}. Give a folder, or an s3:// or gs:// URI.") from None
        self._root = self._root.rstrip("/")
        self._has_answered = False
        self._is_patient = True
        self._rewrites = _RewriteLimit(GCS_REWRITE_SECONDS if location.startswith(GCS_SCHEMES) else 0)

    def without_waiting(self) -> Store:
        store = copy.copy(self)
        store._is_patient = False
        return store

    def _change(self, action: Callable[[str], None], path: str) -> None:
        """Writes or deletes. The lease is checked before every try, since it may run out during a pause."""

        def checked(target: str) -> None:
            with self._rewrites.turn(target):
                self._check_lease()
                action(target)

        self._retried(checked, path)

    def _retried(self, action: Callable[[str], T], path: str) -> T:
        """Calls the action with the file's full path until it succeeds, or raises StorageError."""
        pauses = list(RETRY_PAUSES[:1])
        if self._has_answered and self._is_patient:  # a store that never answered is more likely misnamed than busy
            pauses = list(RETRY_PAUSES)
        while True:
            try:
                result = action(f"{self._root}/{path}".rstrip("/"))
            except FileNotFoundError:
                raise
            except OSError as error:
                reason = reason_without_secrets(error, self.location)
                if not pauses:
                    raise StorageError(f"The storage failed at {self.address(path)}: {reason}") from None
                logger.debug("Trying %s again in %g s: %s", self.address(path), pauses[0], reason)
                time.sleep(pauses.pop(0))
            else:
                self._has_answered = True
                return result

    def read(self, path: str, offset: int = 0) -> bytes:
        def fetch(target: str) -> bytes:
            with self._files.open_input_stream(target, compression=None) as stream:
                return bytes(stream.read()[offset:])

        return self._retried(fetch, path)

    def write(self, path: str, data: bytes) -> None:
        self.write_durably(path, memoryview(data))

    def write_durably(self, path: str, data: memoryview) -> None:
        def put(target: str) -> None:
            with self._files.open_output_stream(target, compression=None) as stream:
                stream.write(data)

        self._change(put, path)

    def size(self, path: str) -> int | None:
        info = self._retried(self._files.get_file_info, path)
        return info.size if info.is_file else None

    def sizes(self, folder: str) -> dict[str, int]:
        def listing(target: str) -> dict[str, int]:
            found = self._files.get_file_info(self._arrow.FileSelector(target, allow_not_found=True, recursive=True))
            return {info.path[len(self._root) + 1 :]: info.size for info in found if info.is_file}

        return self._retried(listing, folder)

    def folders(self) -> list[str]:
        def listing(target: str) -> list[str]:
            found = self._files.get_file_info(self._arrow.FileSelector(target, allow_not_found=True))
            return [info.base_name for info in found if not info.is_file]

        return self._retried(listing, "")

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._change(self._files.delete_file, path)

    @contextmanager
    def writing(self, path: str) -> Iterator[Path]:
        def upload(target: str) -> None:
            with file.open("rb") as source, self._files.open_output_stream(target, compression=None) as stream:
                shutil.copyfileobj(source, stream, 1 << 23)

        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, Path(path).name)
            yield file
            self._change(upload, path)

    @contextmanager
    def reading(self, path: str) -> Iterator[Path]:
        def download(target: str) -> None:
            with self._files.open_input_stream(target, compression=None) as stream, file.open("wb") as local:
                shutil.copyfileobj(stream, local, 1 << 23)

        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, Path(path).name)
            self._retried(download, path)
            yield file


def open_store(location: str | os.PathLike[str]) -> Store:
    """Returns the store for a folder or a URI. Nothing is read or written yet."""
    text = os.fspath(location)
    if text.startswith("file://"):
        return LocalStore(unquote(urlsplit(text).path))
    if is_uri(text):
        return ObjectStore(text)
    return LocalStore(text)
