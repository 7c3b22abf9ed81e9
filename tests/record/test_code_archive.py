import random

import pytest

import tuner
from tests.support import NOISY
from tuner.errors import InputError
from tuner.record.code.archive import store_snapshot, unpack_snapshot
from tuner.record.code.snapshot import take_snapshot
from tuner.storage.store import LocalStore


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def stored_bytes(store):
    return sum(store.sizes("code").values())


@pytest.mark.parametrize("data_files", [1, 500])
def test_each_copy_grows_by_what_changed_and_unpacks_whole(tmp_path, data_files):
    source = tmp_path / "source"
    source.mkdir()
    for index in range(data_files):
        (source / f"{index}.bin").write_bytes(random.Random(index).randbytes(1_000_000 // data_files))
    (source / "task.py").write_text("first = 1")
    store = LocalStore(str(tmp_path / "run"))
    path = store_snapshot(store, take_snapshot(source), None)
    copies = {path: contents(source)}
    changes = [
        lambda: (source / "train.log").write_text("one"),
        lambda: (source / "train.log").write_text("two"),
        lambda: (source / "task.py").write_text("second = 2"),
        lambda: (source / "train.log").unlink(),
    ]
    for change in changes:
        before = stored_bytes(store)
        change()
        path = store_snapshot(store, take_snapshot(source), path)
        copies[path] = contents(source)
        assert 0 < stored_bytes(store) - before < 5000
    assert store_snapshot(store, take_snapshot(source), path) == path
    for path, expected in copies.items():
        unpack_snapshot(store, path, tmp_path / path)
        assert contents(tmp_path / path / "project") == expected


def test_a_damaged_archive_is_named_and_not_built_on(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    (source / "task.py").write_text("first = 1")
    store = LocalStore(str(tmp_path / "run"))
    first = store_snapshot(store, take_snapshot(source), None)
    (source / "train.log").write_text("one")
    second = store_snapshot(store, take_snapshot(source), first)
    store.write(first, b"torn")
    with pytest.raises(InputError, match=f"{first}: .* damaged"):
        unpack_snapshot(store, second, tmp_path / "unpacked")
    unpack_snapshot(store, store_snapshot(store, take_snapshot(source), second), tmp_path / "unpacked")
    assert contents(tmp_path / "unpacked" / "project") == contents(source)


def test_a_resumed_search_does_not_store_its_data_again(project):
    (project.folder / "data.bin").write_bytes(random.Random(0).randbytes(1_000_000))
    project.write(NOISY, loop={"length": "1 epoch"})
    sizes = []
    for trials in (1, 2, 3):
        (project.folder / "train.log").write_text(f"{trials} trials")
        run = project.inline(("search.trials", trials))
        sizes.append(stored_bytes(run.store))
    assert 1_000_000 < sizes[0] <= sizes[-1] < 1_200_000  # the rest is the other tasks, which lie beside this one
    assert sizes[-1] - sizes[0] < 5000
    task = tuner.load_best(run)
    assert task.evaluate(task.trial)["loss"] == run.best()["score"]
