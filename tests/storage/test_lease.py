"""A driver that has lost its lease on an object store."""

import json
import signal
import time
from types import SimpleNamespace

import pytest

import tuner
from tests.search.simulated import QUICK
from tests.support import outcomes, tune_run_with, wait_for
from tuner.errors import StorageError
from tuner.record.events import Logged
from tuner.record.ledger.segments import LedgerReader, LedgerWriter
from tuner.record.recorder import Recorder
from tuner.storage import lock
from tuner.storage.store import LocalStore, joined, open_store


def logged(name):
    return Logged(trial=0, repeat=0, metrics={name: 1})


def contents(store):
    return {path: store.read(path) for path in store.sizes("")}


def test_a_suspended_driver_changes_nothing_once_it_wakes(project, cluster, s3):
    project.write(QUICK, base={"sleep": 0.5}, search={"concurrency": 1}, keep={"best": 1}, storage=s3)
    store = open_store(joined(s3, "project"))
    with_a_short_lease = tune_run_with("tuner.storage.lock", LEASE_SECONDS=8, RENEW_EVERY=0.5)
    first = project.start(*with_a_short_lease, "search.yaml", "--address", cluster.address)
    wait_for(lambda: store.size("run.json") and tuner.open_run(store).state.winner())
    first.send_signal(signal.SIGSTOP)
    expected = outcomes(project.inline().status())
    before = contents(store)

    first.send_signal(signal.SIGCONT)
    error = project.finish(first, code=1).stderr
    assert "lease ran out" in error
    assert "Traceback" not in error
    after = contents(store)
    # Requests that were under way at the signal still arrive, and the first driver's worker was never suspended.
    changed = {path for path in before if after.get(path) != before[path]}
    assert len({path for path in changed if not path.endswith(".log")}) <= 1
    run = tuner.open_run(store)
    assert outcomes(run.status()) == expected
    assert all("clash" in damage for damage in run.damage)
    assert (tuner.load_best(run) / "model.txt").read_text() == f"{run.best()['params']['x']} after 2"


@pytest.mark.parametrize("clock", ["time", "monotonic"])
def test_every_change_is_refused_once_either_clock_has_passed_the_lease(s3, monkeypatch, clock):
    monkeypatch.setattr(lock, "RENEW_EVERY", 0.05)
    recorder = Recorder(open_store(s3), "run", print)
    store = recorder.store
    store.write("trials/0000/weights-1.1-1.pt", b"the other driver's")
    recorder.write(logged("first"))
    real = getattr(time, clock)
    monkeypatch.setattr(time, clock, lambda: real() + lock.LEASE_SECONDS)

    def upload():
        with store.writing("trials/0000/file") as file:
            file.write_bytes(b"late")

    recorder._lock._renewer.join()
    before = contents(store)
    for change in (recorder.flush, recorder.delete_orphans, lambda: store.write("report.html", b""), upload):
        with pytest.raises(StorageError, match="lease ran out"):
            change()
    with pytest.raises(StorageError, match="lease ran out"):
        recorder.close()
    assert contents(store) == before


def test_a_helper_stops_writing_when_its_driver_is_replaced(s3):
    store = open_store(s3)
    store.write("lock", json.dumps({"owner": "first", "expires": time.time()}).encode())
    helper = open_store(s3)
    lock.follow_lease(helper)
    helper.write("tensorboard/events", b"first")
    store.write("lock", json.dumps({"owner": "second", "expires": time.time() + 30}).encode())
    with pytest.raises(StorageError, match="took over"):
        helper.delete("tensorboard/events")
    assert store.read("tensorboard/events") == b"first"


def renew_during_the_next_read(store, monkeypatch, growth):
    """Rewrites the lease, `growth` bytes longer, once Arrow has asked for its size and before it fetches the bytes."""
    files = store._files
    driver = open_store(store.location)
    lease = driver.read(lock.LOCK)
    driver.write(lock.LOCK, b" " * 2 + lease)

    def open_and_renew(path, compression):
        stream = files.open_input_stream(path, compression=compression)
        monkeypatch.setattr(store, "_files", files)
        driver.write(lock.LOCK, b" " * (2 + growth) + lease)
        return stream

    monkeypatch.setattr(store, "_files", SimpleNamespace(open_input_stream=open_and_renew))


def leased_store(location):
    store = open_store(location)
    lease = {"owner": "first", "host": "elsewhere", "pid": 1, "expires": time.time() + 600}
    store.write(lock.LOCK, json.dumps(lease).encode())
    return store


@pytest.mark.parametrize("growth", [1, 0, -1])
def test_a_lease_that_is_renewed_while_it_is_read_still_holds(s3, monkeypatch, growth):
    store = leased_store(s3)
    renew_during_the_next_read(store, monkeypatch, growth)
    assert lock.Lease(store).is_held()


@pytest.mark.parametrize("growth", [1, 0, -1])
def test_a_helper_writes_on_when_the_lease_is_renewed_while_it_reads_it(s3, monkeypatch, growth):
    store = leased_store(s3)
    lock.follow_lease(store)
    renew_during_the_next_read(store, monkeypatch, growth)
    store.write("checkpoint", b"saved")
    assert store.read("checkpoint") == b"saved"


def test_requests_that_were_under_way_do_the_next_driver_no_harm(s3, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_EVERY", 0.05)
    store = open_store(s3)
    Recorder(open_store(s3), "run", print).close()
    expired = json.dumps({"owner": "first", "expires": time.time() - 1}).encode()
    store.write("lock", expired)
    late = LedgerWriter(LedgerReader(store, "curves"))
    late.append(logged("first"))

    second = Recorder(open_store(s3), "run", print)
    second.write(logged("second"))
    second.flush(now=True)
    late.close()
    store.write("lock", expired)
    wait_for(lambda: store.read("lock") != expired)
    second.flush(now=True)
    second.close()
    assert names(LedgerReader(store, "curves")) == ["second"]


def append(writer, *names):
    for name in names:
        writer.append(logged(name))
    writer.sync()


def names(reader):
    return [name for event in reader.read() for name in event.metrics]


@pytest.mark.parametrize("late_events", [1, 5])
def test_clashing_events_are_reported_and_the_later_driver_counts(tmp_path, late_events):
    store = LocalStore(str(tmp_path))
    first = LedgerWriter(LedgerReader(store))
    append(first, "a", "b")
    watcher = LedgerReader(store)
    assert names(watcher) == ["a", "b"]
    second = LedgerWriter(watcher)
    append(second, "c", "d")
    assert names(watcher) == ["c", "d"]
    append(first, *["late"] * late_events)
    first.close()
    second.close()

    fresh = LedgerReader(store)
    assert names(fresh) == ["a", "b", "c", "d"]
    (damage,) = fresh.damage
    assert f"000001.jsonl:3: {late_events} event(s) from here on clash" in damage
    assert names(watcher) == names(watcher) == []
    (damage,) = watcher.damage
    assert "000001.jsonl: another driver changed" in damage


def test_a_reader_that_has_passed_the_clash_reports_it_too(tmp_path):
    store = LocalStore(str(tmp_path))
    first = LedgerWriter(LedgerReader(store))
    append(first, "a")
    reader = LedgerReader(store)
    names(reader)
    second = LedgerWriter(reader)
    append(first, "late")
    assert names(reader) == ["late"]
    append(second, "b", "c")
    first.close()
    second.close()
    assert names(reader) == ["c"]
    assert "000002.jsonl:1: 1 event(s) from here on clash" in reader.damage[0]
