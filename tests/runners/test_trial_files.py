"""Functions and tasks run in a working folder too, so their relative files are each trial's own."""

import os
import subprocess
import sys
from contextlib import nullcontext
from importlib import import_module

import pytest

import tuner
from tests.runners.test_working_folder import files_in, scores, write, write_large
from tests.support import runs_of
from tuner.api import load
from tuner.cli.train import Options, train
from tuner.engine.provenance import import_checked
from tuner.errors import InputError, SearchFailed
from tuner.runners.working_folder.changes import WatchedFolder, listing_of

SEARCH = {"base": {"x": 0}, "objective": {"metric": "score", "mode": "max"}, "search": {"method": "queue"}}
RESUMING = {"task": "writing.py:keeps_its_best", "base": {"fault": None}}
DOWNLOADING = {
    "task": "downloading.py:Downloading",
    "loop": {"length": "1 steps"},
    "runs": runs_of({"x": 1}, {"x": 2}),
    "search": {"verify": False, "concurrency": 1},
}


@pytest.mark.parametrize("has_inotify", [True, False])
def test_each_trial_finds_the_folder_as_it_was_and_its_own_files_are_kept(project, monkeypatch, has_inotify):
    if not has_inotify:
        monkeypatch.setattr("tuner.runners.working_folder.changes.IN_ANY_CHANGE", 0)  # which the kernel refuses
    mine = {"mine": "the user's", "gone": "the user's"}
    write(project, mine)
    before = os.getcwd()
    run = project.write(SEARCH, task="writing.py:careless", runs=runs_of({"x": 2}, {"x": -1}, {"x": 1})).inline()
    assert [found["files"] for found in project.notes("found")] == [mine] * 3
    for number, x in enumerate(["2", "-1", "1"]):
        assert files_in(project.run / f"trials/000{number}/work") == {"last": x, "out/best": x, "mine": x}
    assert files_in(tuner.load_best(run)) == {"best": "2"}
    assert {name: (project.folder / name).read_text() for name in mine} == mine
    assert not (project.folder / "out").exists()
    assert os.getcwd() == before


def test_a_trial_that_writes_nothing_keeps_nothing(project):
    run = project.write(SEARCH, task="functions.py:draws", runs=runs_of({"x": 1})).inline()
    assert run.best() and not list(project.run.glob("trials/*/work"))


def test_the_whole_folder_is_no_checkpoint(project):
    base = {"reports": [{"score": 1}], "checkpoint": "."}
    run = project.write(SEARCH, task="functions.py:echo", base=base, runs=runs_of({"x": 1})).inline()
    assert "whole working folder" in run.status()["trials"][0]["reason"]


def test_a_log_handler_ends_with_its_trial_and_its_file_is_pointed_out(project):
    run = project.write(SEARCH, task="writing.py:adds_a_handler", runs=runs_of({"x": 1}, {"x": 2})).inline()
    assert scores(run) == [1, 2]
    with pytest.raises(SearchFailed, match=r"left no checkpoint.* trials/0001/work"):
        tuner.load_best(run)


def test_a_loaded_task_finds_its_trials_files_and_leaves_the_users(project):
    write(project, {"notes": "mine"})
    run = project.write(SEARCH, **DOWNLOADING | {"task": "downloading.py:Preprocessing"}).inline()
    task = tuner.load_best(run)
    assert task.evaluate(task.trial) == {"score": 2}
    assert (project.folder / "notes").read_text() == "mine"


def test_a_watched_folder_lists_what_a_fresh_look_would(tmp_path):
    watched = WatchedFolder()
    steps = ["mkdir -p a/b c; echo > a/b/x", "mv a d; echo 1 > d/b/x", "echo 22 > d/b/x; rmdir c; ln -s d c", "rm -r d"]
    for step in ["", *steps]:
        subprocess.run(step, shell=True, cwd=tmp_path, check=True)
        assert watched.listing(tmp_path) == listing_of(tmp_path)
    watched.close()


@pytest.mark.parametrize("mode", ["a", "w"])
def test_a_log_that_a_library_holds_open_gives_each_trial_its_own_lines(project, mode):
    project.write(SEARCH, task="writing.py:logs", base={"mode": mode}, runs=runs_of({"x": 1}, {"x": 2})).inline()
    vars(sys).pop("library_log").close()
    assert [file.read_text() for file in sorted(project.run.glob("trials/*/work/train.log"))] == ["1\n", "2\n"]


@pytest.mark.parametrize("storage", ["disk", pytest.param("s3", marks=pytest.mark.slow)])
def test_a_resumed_trial_finds_its_own_files_at_the_same_paths(project, request, storage):
    changes = {"storage": request.getfixturevalue("s3")} if storage == "s3" else {}
    run = project.write(SEARCH, **RESUMING, runs=runs_of({"x": 10, "fault": "transient"}), **changes).inline()
    assert project.notes("resumes")
    assert run.best()["scores"] == [11, 12, 13, 14]


@pytest.mark.slow
def test_a_trial_whose_worker_is_killed_gets_the_files_of_its_checkpoint(project, cluster):
    project.write(SEARCH, **RESUMING, runs=runs_of({"x": 10, "fault": "death"}))
    project.tune(cluster)
    assert tuner.open_run(project.run).best()["scores"] == [11, 12, 13, 14]


def test_a_write_to_a_file_that_is_too_large_to_copy_stops_the_search(project):
    write_large(project.folder / "data/large")
    run = project.write(SEARCH, task="writing.py:appends_to_data", runs=runs_of({"x": 1}, {"x": 2})).inline()
    assert (run.phase, scores(run)) == ("failed", [None])
    assert str(project.folder / "data/large") in run.status()["reason"]


def test_a_cached_value_keeps_its_files(project):
    assert scores(project.write(SEARCH, **DOWNLOADING).inline()) == [10, 20]
    assert len(project.notes("downloads")) == 1
    assert [read["scale"] for read in project.notes("read")] == ["1", "2"]
    assert not (project.folder / "data").exists()


CLEARING = """
import os, shutil, tuner
shutil.rmtree("out")
open("../data/x", "w").close()
def train(config): return 1
class NoTask: pass
"""


@pytest.mark.parametrize("how", ["import check", "train", "train a task"])
def test_an_import_outside_a_worker_leaves_the_users_files_too(project, how):
    mine = {"out/model": "mine", "../data/x": "mine"}
    write(project, {**mine, "clearing.py": CLEARING})
    loop = {"loop": {"length": "1 steps"}, "task": "clearing.py:NoTask"} if how == "train a task" else {}
    project.write(SEARCH, **{"task": "clearing.py:train", "runs": runs_of({"x": 1}), **loop})
    if how == "import check":
        with import_checked(load(project.file, [])):
            pass
    else:
        with pytest.raises(InputError, match="NoTask is not a") if loop else nullcontext():
            train(str(project.file), [], Options(output=project.folder / "trained"))
    sys.modules.pop("clearing", None)
    assert {name: (project.folder / name).read_text() for name in mine} == mine


@pytest.mark.parametrize("how", ["child_writes_here", "child_reads_here", "writes_here", "saves_here", "reads_here"])
def test_a_file_that_is_written_in_one_folder_and_read_in_the_other_stops_the_search(project, how):
    if how == "saves_here":
        import_module("torch")  # as the top of a module would
    write(project, {"score": "0"})
    run = project.write(SEARCH, task=f"mixing.py:{how}", runs=runs_of({"x": 1}, {"x": 2})).inline()
    assert (run.phase, len(run.status()["trials"])) == ("failed", 1)
    assert "wrote score in" in run.status()["reason"]


def test_a_path_that_only_the_other_folder_has_gets_a_hint(project):
    run = project.write(SEARCH, task="mixing.py:makes_the_other_folder", runs=runs_of({"x": 1})).inline()
    assert "out is only in the trial's working folder" in run.status()["trials"][0]["reason"]


def test_a_log_at_an_absolute_path_and_the_users_edit_stop_no_search(project):
    write(project, {"score": "10"})
    run = project.write(SEARCH, task="mixing.py:keeps_them_apart", runs=runs_of({"x": 1}, {"x": 2})).inline()
    assert scores(run) == [11, 12]
