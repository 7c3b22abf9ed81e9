"""A run on a local S3."""

import json
import os
import shutil
import signal

import pytest

import tuner
from tests.support import NOISY, outcomes, wait_for
from tuner.errors import InputError
from tuner.storage import lock
from tuner.storage import store as storage


def test_a_search_on_s3_resumes_on_ray_is_killed_and_loads_anywhere(project, cluster, s3, tmp_path, monkeypatch):
    project.write(
        NOISY,
        base={"sleep": 0.15},
        search={"trials": 2, "concurrency": 1},
        loop={"checkpoint_every": "8 steps"},
        keep={"best": 1},
        storage=s3,
    )
    expected = outcomes(project.inline(("storage", str(tmp_path / "alone")), ("base.sleep", 0)).status())
    (project.folder / ".steps").unlink()
    assert project.crash_inline(lambda event: event["event"] == "checkpoint")
    location = storage.joined(s3, "project")
    store = storage.open_store(location)
    process = project.start_on(cluster)
    wait_for(lambda: project.notes("steps")[-1]["trial"] == 1 and tuner.open_run(store).trial(0).state == "completed")
    assert tuner.open_run(store).phase == "running"
    process.send_signal(signal.SIGKILL)
    process.wait()
    on_ray = [step["step"] for step in project.notes("steps") if step["trial"] == 0 and step["pid"] != os.getpid()]
    assert on_ray == [*range(8, 24)]
    project.inline()

    assert outcomes(project.json("status", location)) == expected
    assert [path for path in store.sizes("trials") if path.endswith(".pt")] == [
        tuner.open_run(store).weights(tuner.open_run(store).winner()).path
    ]
    shutil.rmtree(project.folder)
    monkeypatch.chdir(tmp_path)
    task = tuner.load_best(location)
    assert task.evaluate(task.trial)["loss"] == tuner.open_run(store).best()["score"]


def test_a_lease_refuses_while_it_is_renewed_and_yields_once_it_expires(s3, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 2)
    monkeypatch.setattr(lock, "RENEW_EVERY", 0.2)
    store = storage.open_store(storage.joined(s3, "leased"))
    first, second = lock.Lease(store), lock.Lease(store)
    first.acquire(print)
    with pytest.raises(InputError, match="another driver"):
        second.acquire(print)
    abandoned = json.loads(store.read("lock")) | {"host": "elsewhere"}
    first.release()
    store.write("lock", json.dumps(abandoned).encode())
    second.acquire(print)
    store.write("lock", json.dumps(abandoned).encode())
    wait_for(lambda: store.write("lock", json.dumps(abandoned).encode()) or second.lost, 10)
    second.release()


def test_a_passing_storage_error_is_retried(s3, monkeypatch):
    monkeypatch.setattr(storage, "RETRY_PAUSES", (0, 0, 0))
    store = storage.open_store(storage.joined(s3, "flaky"))
    store.write("file", b"first")

    class Flaky:
        failures, real = 2, store._files

        def __getattr__(self, name):
            self.failures -= 1
            if self.failures >= 0:
                raise OSError("SlowDown")
            return getattr(self.real, name)

    store._files = Flaky()
    store.write("file", b"second")
    assert store.read("file") == b"second"
    store._files.failures = 9
    with pytest.raises(tuner.SearchFailed, match="SlowDown"):
        store.read("file")
