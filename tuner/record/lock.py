"""One driver at a time: the operating system's lock on a disk, a lease on an object store."""

from __future__ import annotations

import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

from tuner.errors import InputError, StorageError
from tuner.record.storage import LocalStore, Store

LOCK = "lock"
LEASE_SECONDS = 30.0
RENEW_EVERY = 3.0


def _this_process() -> dict[str, Any]:
    return {"host": socket.gethostname(), "pid": os.getpid()}


def _holder(store: Store) -> dict[str, Any]:
    try:
        return dict(json.loads(store.read(LOCK)))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _refusal(store: Store) -> InputError:
    holder = _holder(store)
    who = f" (process {holder['pid']} on {holder['host']})" if "pid" in holder else ""
    return InputError(
        f"{store}: another driver is already running this search{who} and holds its lock. "
        "Watch it with `tuner status`, stop it first, or start a separate run with --name."
    )


class FileLock:
    lost = False

    def __init__(self, store: LocalStore) -> None:
        self.store = store
        self._file: IO[str] | None = None

    def acquire(self, say: Callable[[str], None]) -> None:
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
        raise _refusal(self.store)

    def is_held(self) -> bool:
        try:
            with (self.store.root / LOCK).open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def release(self) -> None:
        if self._file:
            self._file.close()


class Lease:
    """Object stores offer no conditional write here, so the lease is written, read back and then renewed."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.lost = False
        self._owner = uuid.uuid4().hex
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def acquire(self, say: Callable[[str], None]) -> None:
        first = _holder(self.store)
        if self.is_held():
            left = min(LEASE_SECONDS, first["expires"] - time.time())
            say(f"A driver on {first['host']} holds this run's lease. Waiting up to {left:.0f} s to see if it lives.")
            deadline = time.monotonic() + left
            while time.monotonic() < deadline and (now := _holder(self.store)):
                if now != first:
                    raise _refusal(self.store)
                time.sleep(0.5)
        self._write()
        time.sleep(0.5)  # of two drivers that started together, the later write stands
        if _holder(self.store).get("owner") != self._owner:
            raise _refusal(self.store)
        self._renewer.start()

    def is_held(self) -> bool:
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

    def _write(self) -> None:
        lease = {**_this_process(), "owner": self._owner, "expires": time.time() + LEASE_SECONDS}
        self.store.write(LOCK, json.dumps(lease).encode())

    def _keep_renewing(self) -> None:
        while not self.lost and not self._released.wait(RENEW_EVERY):
            with suppress(StorageError):
                self.lost = _holder(self.store).get("owner", self._owner) != self._owner
                if not self.lost:
                    self._write()

    def release(self) -> None:
        self._released.set()
        if self._renewer.is_alive():
            self._renewer.join()
        if not self.lost:
            with suppress(StorageError):
                self.store.delete(LOCK)


def lock_for(store: Store) -> FileLock | Lease:
    return FileLock(store) if isinstance(store, LocalStore) else Lease(store)
