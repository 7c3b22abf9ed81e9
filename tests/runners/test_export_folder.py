"""An export replaces the earlier one whole, and touches nobody else's files."""

import errno
import itertools
import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from tuner.cli.main import app
from tuner.errors import InputError
from tuner.runners.export.folder import MANIFEST, ExportFolder

OLD = {"model/a.pt": "old a", "epoch=1.ckpt": "old", "head": "old head", "config.yaml": "old config"}
NEW = {"model": "new", "head/b.pt": "new b", "latest": Path("head/b.pt"), "config.yaml": "new config"}


def export(folder, files):
    with ExportFolder(folder).replacing({"score": 1}) as new:
        for name, content in files.items():
            (new / name).parent.mkdir(exist_ok=True)
            if isinstance(content, Path):
                (new / name).symlink_to(content)
            else:
                (new / name).write_text(content)


def contents(folder):
    paths = (path for path in folder.rglob("*") if not path.is_dir() and path.name != MANIFEST)
    found = {
        str(path.relative_to(folder)): path.readlink() if path.is_symlink() else path.read_text() for path in paths
    }
    return {name: content for name, content in found.items() if not name.startswith(".")}


@pytest.fixture(params=["alone", "shared", "current"])
def earlier(request, tmp_path, monkeypatch):
    """A folder with an export in it, and the user's files there."""
    folder = tmp_path / "out/best"
    export(folder, OLD)
    mine = {"notes.txt": "mine"} if request.param == "shared" else {}
    for name, text in mine.items():
        (folder / name).write_text(text)
    if request.param == "current":
        monkeypatch.chdir(folder)
        folder = Path()
    return folder, mine


def test_a_new_export_leaves_nothing_of_the_old_one(earlier, tmp_path):
    folder, mine = earlier
    export(folder, NEW)
    assert contents(folder) == NEW | mine
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_export_that_is_cut_short_at_any_move_mixes_nothing_and_is_undone(earlier, monkeypatch, is_killed):
    folder, mine = earlier
    rename = Path.rename
    for last in itertools.count():
        moves = itertools.count()

        def fail(source, target, moves=moves, last=last):
            if next(moves) == last:
                raise OSError(errno.ENOSPC, "No space left on device")
            return rename(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", fail)
            if is_killed:
                patch.setattr(ExportFolder, "_clean_up", lambda _: None)
            try:
                export(folder, NEW)
            except OSError:
                pass
            else:
                if next(moves) <= last:
                    break
        left = contents(folder)
        assert left.items() <= (OLD | mine).items() or left.items() <= (NEW | mine).items()
        if (folder / MANIFEST).exists() or not is_killed:
            assert left in (OLD | mine, NEW | mine)
        export(folder, OLD)
        assert contents(folder) == OLD | mine


@pytest.mark.parametrize("name", ["latest", "model/mine.txt", "config.yaml", "epoch=1.ckpt", MANIFEST])
def test_a_file_that_the_user_wrote_or_changed_stops_the_export(earlier, name):
    folder, _ = earlier
    (folder / name).write_text("mine")
    before = contents(folder)
    with pytest.raises(InputError, match="Nothing was written"):
        export(folder, NEW)
    assert contents(folder) == before
    assert (folder / name).read_text() == "mine"


def test_an_equal_file_stays_the_users_and_their_link_is_not_followed(tmp_path):
    (tmp_path / "data.csv").write_text("rows")
    export(tmp_path, {"data.csv": "rows", "a.pt": "a"})
    export(tmp_path, {"b.pt": "b"})
    assert contents(tmp_path) == {"data.csv": "rows", "b.pt": "b"}
    (tmp_path / "head").symlink_to(os.curdir)
    with pytest.raises(InputError, match="head: this is in the way"):
        export(tmp_path, NEW)


def test_the_export_states_the_score_of_its_own_model_and_not_the_mean(project):
    project.write(runs=[{}], repeats={"folds": 3}).inline()
    output = CliRunner().invoke(app, ["best", str(project.run), "--export", str(project.folder / "best")]).stdout
    statement = json.loads((project.folder / "best" / MANIFEST).read_text())
    assert (statement["repeat"], statement["score"]) == (2, pytest.approx(0.73))
    assert list(statement["files"]) == ["config.yaml", "weights.safetensors"]
    assert "trial 0, repeat 2, and scored score 0.73." in output
