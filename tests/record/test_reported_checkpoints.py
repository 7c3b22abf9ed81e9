"""A function's checkpoints in storage."""

import json
import os

import pytest

import tuner
from tests.runners.function.test_functions import one_trial
from tuner.errors import ReportError
from tuner.planning.attempts import Attempt
from tuner.runners.reports import checkpoints
from tuner.spec.settings.blocks import Loop
from tuner.storage.store import LocalStore

ATTEMPT = Attempt(0, {}, Loop(length=None), seed=0)


@pytest.mark.parametrize("as_file", [False, True])
def test_a_function_resumes_from_s3_and_leaves_only_its_best_checkpoint(project, s3, as_file):
    config = {"scores": {"value": [1, 5, 2, 3]}, "epochs": 4, "as_file": as_file}
    one_trial(project, "saving", config, storage=s3)
    assert project.crash_inline(lambda event: event["event"] == "checkpoint" and event["at"]["steps"] == 3)
    run = project.inline()
    assert [epoch for _, epoch in project.notes("epochs")] == [1, 2, 3, 4]
    best = run.weights(run.winner()).path
    assert sorted(run.store.sizes("trials")) == [best, f"{best}.resume"]
    assert json.loads(next(tuner.load_best(run).rglob("state.json")).read_text())["epoch"] == 2


@pytest.mark.parametrize("name", ["model.tar", "modèle 1 #?.pt", ".hidden"])
def test_a_file_comes_back_under_its_own_name(tmp_path, name):
    (tmp_path / name).write_bytes(b"weights")
    store = LocalStore(str(tmp_path / "run"))
    folder = tmp_path / "unpacked"
    checkpoints.unpack_checkpoint(store, checkpoints.store_checkpoint(store, ATTEMPT, 1, tmp_path / name), folder)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == {name: b"weights"}


def test_a_checkpoint_that_another_trial_overwrites_is_refused(tmp_path, monkeypatch):
    source = tmp_path / "model.pt"
    source.write_bytes(bytes(2_000_000))
    copy = checkpoints.shutil.copyfile
    monkeypatch.setattr(checkpoints.shutil, "copyfile", lambda *paths: (copy(*paths), os.utime(source, (1, 1))))
    store = LocalStore(str(tmp_path / "run"))
    with pytest.raises(ReportError, match="changed while it was being copied"):
        checkpoints.store_checkpoint(store, ATTEMPT, 1, source)
    assert not store.sizes("trials")
