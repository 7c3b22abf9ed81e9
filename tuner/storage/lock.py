"""One driver at a time: the operating system's lock where every machine sees it, and a lease elsewhere."""

from __future__ import annotations

import errno
import fcntl
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

from tuner.errors import InputError, StorageError
from tuner.storage.store import LocalStore, Store

logger = logging.getLogger(__name__)

LOCK = "lock"
LEASE_SECONDS = 30.0
RENEW_EVERY = 3.0
READ_TRIES = 3
TRUSTED_SHARE = 0.8  # of a lease; the rest is a margin for clocks that differ and for a write that is under way
# On these, `flock` may fail, or hold on one machine only, and each machine may have mounted them differently.
LEASED_FILE_SYSTEMS = {"lustre", "gpfs", "beegfs", "fuse"}
LOCAL_LOCK_OPTIONS = {"nolock", "local_lock=flock", "local_lock=all", "nobrl"}  # of NFS and SMB mounts
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_TAKEN_OVER = "another driver took over this run's lease"
_EXPIRED = "this run's lease ran out while its driver was suspended or cut off, and another driver may have taken over"


def _lease_lost(store: Store, why: str) -> StorageError:
    return StorageError(
        f"{store}: {why}. This driver stops, and writes nothing more. "
        "`tuner status` shows the run, and the same command resumes it."
    )


class _Deadline:
    """Reads two clocks: the monotonic one stands still while a machine sleeps, and the other can be set back."""

    def __init__(self, seconds: float) -> None:
        self._monotonic = time.monotonic() + seconds
        self._wall = time.time() + seconds

    def has_passed(self) -> bool:
        return time.monotonic() >= self._monotonic or time.time() >= self._wall


def _this_process() -> dict[str, Any]:
    return {"host": socket.gethostname(), "pid": os.getpid()}


def _holder(store: Store) -> dict[str, Any]:
    """Returns what the lock file says of its holder, which is nothing if it is missing or damaged."""
    for _ in range(READ_TRIES):
        try:
            return dict(json.loads(store.read(LOCK)))
        except (FileNotFoundError, NotADirectoryError, PermissionError, TypeError):
            break
        except ValueError:
            # Arrow asks for an object's size and then for that many bytes, so a renewal in between garbles the text.
            continue
    return {}


def _already_running(store: Store) -> InputError:
    holder = _holder(store)
    who = ""
    if "pid" in holder:
        who = f" (process {holder['pid']} on {holder['host']})"
    return InputError(
        f"{store}: another driver is already running this search{who} and holds its lock. "
        "Watch it with `tuner status`, stop it first, or start a separate run with --name."
    )


class FileLock:
    """An `flock` on the run's lock file, which the operating system releases when its holder dies."""

    takeovers = 0

    def __init__(self, store: LocalStore) -> None:
        self.store = store
        self._file: IO[str] | None = None

    def acquire(self, say: Callable[[str], None]) -> None:
        """Takes the lock, or raises InputError if another driver has it."""
        self.store.root.mkdir(parents=True, exist_ok=True)
        self._file = (self.store.root / LOCK).open("a+")
        for _ in range(10):  # a reader holds it for an instant, to learn whether a driver is alive
            with suppress(BlockingIOError):
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._file.truncate(0)
                os.write(self._file.fileno(), json.dumps(_this_process()).encode())
                return
            time.sleep(0.05)
        self.release()
        raise _already_running(self.store)

    def is_held(self) -> bool:
        """Returns whether a live driver has the lock."""
        try:
            with (self.store.root / LOCK).open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def check(self) -> None:
        """Does nothing: a suspended process keeps this lock."""

    def release(self) -> None:
        """Gives up the lock."""
        if self._file:
            self._file.close()


class Lease:
    """A claim on the run that expires unless a thread keeps renewing it.

    `pyarrow.fs` has no conditional write, so the lease is written and then read back.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.takeovers = 0  # how many drivers in a row have found the lease unreleased
        self._predecessor: str | None = None
        self._why_lost: str | None = None
        self._deadline = _Deadline(0)
        self._owner = uuid.uuid4().hex
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def acquire(self, say: Callable[[str], None]) -> None:
        """Takes the lease, once an earlier one has expired. Raises InputError if that one is being renewed."""
        first = _holder(self.store)
        if self.is_held():
            self._wait_for_expiry(first, say)
        if "owner" in first:
            self._predecessor = first["owner"]
            self.takeovers = first.get("takeovers", 0) + 1
        self._deadline = self._write(self.store)
        time.sleep(0.5)  # of two drivers that started together, the later write stands
        if _holder(self.store).get("owner") != self._owner:
            raise _already_running(self.store)
        self._renewer.start()

    def _wait_for_expiry(self, lease: dict[str, Any], say: Callable[[str], None]) -> None:
        seconds = min(LEASE_SECONDS, lease["expires"] - time.time())
        say(f"A driver on {lease['host']} holds this run's lease. Waiting up to {seconds:.0f} s to see if it lives.")
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            current = _holder(self.store)
            if not current:
                return
            if current != lease:
                raise _already_running(self.store)
            time.sleep(0.5)

    def is_held(self) -> bool:
        """Returns whether the lease is unexpired and its holder, as far as this machine can tell, is alive."""
        holder = _holder(self.store)
        if holder.get("expires", 0) < time.time():
            return False
        if holder["host"] != socket.gethostname():
            return True
        import psutil

        try:
            return bool(psutil.Process(holder["pid"]).status() != psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return False

    @property
    def lost(self) -> bool:
        """Whether the lease is lost. Once true it stays true, even if a renewal that was under way then succeeds."""
        if self._why_lost is None and self._deadline.has_passed():
            self._why_lost = _EXPIRED
        return self._why_lost is not None

    def check(self) -> None:
        """Raises StorageError unless the lease still holds. It goes by the clock, so it needs no other thread."""
        if self.lost:
            raise _lease_lost(self.store, str(self._why_lost))

    def _write(self, store: Store) -> _Deadline:
        deadline = _Deadline(LEASE_SECONDS * TRUSTED_SHARE)
        lease = {"owner": self._owner, "expires": time.time() + LEASE_SECONDS, "takeovers": self.takeovers}
        store.write(LOCK, json.dumps(_this_process() | lease).encode())
        return deadline

    def _is_still_ours(self, store: Store) -> bool:
        holder = _holder(store)
        owner = holder.get("owner", self._owner)
        if owner == self._predecessor and holder["expires"] < time.time():
            # The predecessor was suspended in the middle of a renewal, which has now arrived. It makes no other.
            self._predecessor = None
            return True
        return bool(owner == self._owner)

    def _keep_renewing(self) -> None:
        store = self.store.without_waiting()  # a long pause between tries would outlast the lease
        store.check_lease = self.check
        while not self._released.wait(RENEW_EVERY) and not self.lost:
            with suppress(StorageError, OSError):
                if self._is_still_ours(store):
                    deadline = self._write(store)
                    self.check()
                    self._deadline = deadline
                else:
                    self._why_lost = _TAKEN_OVER

    def release(self) -> None:
        """Stops renewing the lease, and deletes it if it is still this driver's."""
        self._released.set()
        if self._renewer.is_alive():
            self._renewer.join()
        with suppress(StorageError, OSError):
            if not self.lost and self._is_still_ours(self.store):
                self.store.delete(LOCK)


def follow_lease(store: Store) -> None:
    """Ties a helper process to the driver that holds the lease now: once that one is replaced, its writes fail."""
    owner = _holder(store).get("owner")
    if not owner:
        return
    trusted = _Deadline(0)

    def check() -> None:
        nonlocal trusted
        if not trusted.has_passed():
            return
        holder = _holder(store)
        if holder.get("owner") != owner:
            raise _lease_lost(store, _TAKEN_OVER)
        trusted = _Deadline(min(RENEW_EVERY, holder["expires"] - time.time()))

    store.check_lease = check


def _has_shared_locks(store: LocalStore) -> bool:
    """Returns whether every machine that mounts the folder would see an `flock` there."""
    import psutil  # here, since a command that only reads a run can do without its slow import

    folder = store.root.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    if not mounts:
        return True
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))  # a later one hides an earlier one
    file_system = mount.fstype.partition(".")[0]
    return file_system not in LEASED_FILE_SYSTEMS and LOCAL_LOCK_OPTIONS.isdisjoint(mount.opts.split(","))


def is_locked(store: Store) -> bool:
    """Returns whether a live driver holds the run."""
    if isinstance(store, LocalStore) and "owner" not in _holder(store):
        return FileLock(store).is_held()
    return Lease(store).is_held()


def lock_for(store: Store) -> FileLock | Lease:
    """Returns the kind of lock that the next driver should take."""
    if isinstance(store, LocalStore) and _has_shared_locks(store) and "owner" not in _holder(store):
        return FileLock(store)
    return Lease(store)


def acquire_lock(store: Store, say: Callable[[str], None]) -> FileLock | Lease:
    """Takes the run's lock, or raises InputError if another driver has it.

    Args:
        store: The run's folder.
        say: Tells the user when an earlier driver's lease has to be waited for.
    """
    lock = lock_for(store)
    try:
        lock.acquire(say)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        lock.release()
        lock = Lease(store)
        lock.acquire(say)
    logger.debug("Holding %s with a %s", store, type(lock).__name__)
    return lock
