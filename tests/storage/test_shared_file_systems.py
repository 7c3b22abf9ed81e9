"""One driver at a time on file systems whose locks are missing, or hold on one machine only."""

import errno
import fcntl
import json
import os
import time
from types import SimpleNamespace

import psutil
import pytest

from tuner.errors import InputError, StorageError
from tuner.record.recorder import Recorder
from tuner.record.run import Run
from tuner.storage import lock
from tuner.storage.store import LocalStore


def mount(monkeypatch, folder, fstype, options):
    table = [("/", "ext4", "rw"), (folder, "autofs", "rw"), (folder, fstype, options), (f"{folder}/r", "ext4", "rw")]
    mounts = [SimpleNamespace(mountpoint=str(point), fstype=kind, opts=opts) for point, kind, opts in table]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)


@pytest.mark.parametrize(
    ("fstype", "options", "kind"),
    [
        ("lustre", "rw,localflock", lock.Lease),
        ("lustre", "rw,lazystatfs", lock.Lease),
        ("gpfs", "rw", lock.Lease),
        ("fuse.gcsfuse", "rw", lock.Lease),
        ("nfs", "rw,vers=3,nolock,local_lock=all", lock.Lease),
        ("nfs4", "rw,local_lock=none", lock.FileLock),
        ("xfs", "rw", lock.FileLock),
    ],
)
def test_the_mount_decides_the_kind_of_lock_also_through_a_link(tmp_path, monkeypatch, fstype, options, kind):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "link").symlink_to("scratch")
    mount(monkeypatch, tmp_path / "scratch", fstype, options)
    assert type(lock.lock_for(LocalStore(str(tmp_path / "link" / "run")))) is kind
    assert type(lock.lock_for(LocalStore(str(tmp_path / "elsewhere")))) is lock.FileLock


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["localflock", "noflock"])
def test_a_second_driver_is_refused_and_a_replaced_one_stops_writing(tmp_path, monkeypatch, fault):
    def flock(file, operation):  # under localflock it succeeds, as it would on each of two machines
        if fault == "noflock":
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lock, "RENEW_EVERY", 0.05)
    if fault == "localflock":
        mount(monkeypatch, tmp_path, "lustre", "rw,localflock")
    folder = str(tmp_path / "run")
    first = Recorder(LocalStore(folder), "run", print)
    assert Run(folder).is_live
    with pytest.raises(InputError, match="another driver is already running"):
        Recorder(LocalStore(folder), "run", print)
    first.close()
    assert not Run(folder).is_live

    second = Recorder(LocalStore(folder), "run", print)
    taken_over = json.dumps({"owner": "other", "host": "other", "expires": time.time() + 30})
    while not second._lock.lost:
        (tmp_path / "run" / "lock").write_text(taken_over)
        time.sleep(0.01)
    with pytest.raises(StorageError, match="took over"):
        second.store.delete("run.json")
    second.close()
    assert Run(folder).is_live
