"""`keep.disk` bounds what scripts write by themselves."""

import os
from unittest import mock

import pytest

from tests.support import runs_of
from tuner.record.retention.script_files import ScriptFiles

pytestmark = pytest.mark.slow

SCRIPT = """
import os, pathlib, sys

out, loss = pathlib.Path(sys.argv[1]), float(sys.argv[2])
(out / "model.pt").write_bytes(os.urandom(100_000))
(out / "notes.yaml").write_text("small")
(out / "train.log").write_bytes(b"." * 20_000)
pathlib.Path("samples.mp4").write_bytes(os.urandom(300_000))
print("val_loss:", loss)
"""


def search(project, *losses, **changes):
    (project.folder / "writer.py").write_text(SCRIPT)
    settings = {
        "command": "python writer.py ${trial_dir} ${x}",
        "objective": {"metric": "val_loss", "mode": "min"},
        "search": {"method": "queue"},
        "runs": runs_of(*({"x": loss} for loss in losses)),
    }
    return project.write(settings, **changes).inline()


def holders(run, name):
    return sorted(int(path.split("/")[1]) for path in run.store.sizes("trials") if path.endswith(name))


@pytest.mark.parametrize("storage", ["disk", "s3"])
def test_the_losers_largest_files_go_first_and_only_above_the_limit(project, request, storage):
    changes = {"storage": request.getfixturevalue("s3")} if storage == "s3" else {}
    run = search(project, 3, 1, 4, 2, keep={"best": 1, "disk": "1.6 MB"}, **changes)
    assert 1_300_000 < sum(run.store.sizes("trials").values()) <= 1_600_000
    assert 1 in holders(run, "work/samples.mp4")
    assert holders(run, "files/model.pt") == [0, 1, 2, 3]
    deleted = [path for trial in run.state.trials.values() for path in trial.deleted]
    assert len(deleted) == 4 - len(holders(run, "work/samples.mp4"))
    assert all(path.endswith("samples.mp4") and run.store.size(path) is None for path in deleted)

    run = project.inline(("keep.disk", "10 kB"))
    assert holders(run, "work/samples.mp4") == holders(run, "files/model.pt") == [1]
    assert holders(run, "train.log") == holders(run, "notes.yaml") == [0, 1, 2, 3]


def test_files_that_were_logged_to_a_tracker_go_last(project, monkeypatch):
    monkeypatch.setattr("tuner.engine.driver.Follower", mock.Mock())
    search(project, 1, 2, tracking={"wandb": {"offline": True}})
    logged = project.run / "trials/0001/files/wandb/offline-run-1-a/files/media/large.mp4"
    logged.parent.mkdir(parents=True)
    logged.write_bytes(os.urandom(900_000))

    run = project.inline(("keep", {"best": 1, "disk": "1.8 MB"}))
    assert (holders(run, "large.mp4"), holders(run, "samples.mp4")) == ([1], [0])
    assert holders(project.inline(("keep.disk", "10 kB")), "large.mp4") == []


def test_twins_count_once_and_go_together_and_a_set_aside_attempt_is_a_loser(project):
    run = search(project, 1, 2, 3)
    trials = project.run / "trials"
    before = ScriptFiles(run.state, run.store).size
    for name, size, twin in (("needed", 900_000, "0000"), ("spare", 800_000, "0002")):
        (trials / "0001/work" / name).write_bytes(bytes(size))
        os.link(trials / "0001/work" / name, trials / twin / "work" / name)
    (trials / "0000/files-before-0.9").mkdir()
    (trials / "0000/files-before-0.9/model.pt").write_bytes(bytes(700_000))
    files = ScriptFiles(run.state, run.store)
    assert files.size - before == 2_400_000
    assert [(event.paths, event.trial) for event in files.free(1_500_000, lambda trial: trial == 0, 0)] == [
        (["trials/0000/files-before-0.9/model.pt"], 0),
        (["trials/0001/work/spare"], 1),
        (["trials/0002/work/spare"], 2),
    ]
