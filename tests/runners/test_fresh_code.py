"""What a trial leaves in the user's modules does not reach the next trial on its worker."""

import os
import sys

import pytest

import tuner
from tests.support import COUNTING, runs_of

CODE = """
import functools
import numpy as np
from functions import note

note("imports", 1)
TABLE = np.ones(3)
COUNT = 0

class Settings:
    seen = []

@functools.cache
def load():
    return [1]

def remember(seen=[]):
    seen.append(1)
    return len(seen)

def train(config):
    global COUNT
    {body}
"""


@pytest.mark.parametrize(
    ("body", "imports"),
    [
        ("return TABLE[0]", 1),
        ("TABLE[0] *= 2; return TABLE[0] / 2", 3),
        ("COUNT += 1; return COUNT", 3),
        ("Settings.seen.append(1); return len(Settings.seen)", 3),
        ("load().append(1); return len(load()) - 1", 3),
        ("return remember()", 3),
        ("import late; late.CALLS.append(1); return len(late.CALLS)", 1),
        ("return int(np.seterr(divide='raise')['divide'] == 'warn')", 1),
        pytest.param(
            "import torch; size = torch.ones(1).itemsize; torch.set_default_dtype(torch.double); return size / 4",
            1,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_each_trial_finds_the_modules_as_they_were_imported(project, body, imports):
    (project.folder / "stateful.py").write_text(CODE.format(body=body))
    (project.folder / "late.py").write_text("CALLS = []")
    search = {
        "task": "stateful.py:train",
        "objective": {"metric": "score", "mode": "max"},
        "space": {"allocate|x": [1, 2, 3]},
        "search": {"method": "grid"},
    }
    assert [trial["score"] for trial in project.write(search).inline().status()["trials"]] == [1, 1, 1]
    assert len(project.notes("imports")) == imports


DRAWS_ON_IMPORT = "import random, numpy, torch\nrandom.random(), numpy.random.rand(), torch.rand(1)"
IMPORTS_LATE = """
import random
import numpy
import tuner

def draw():
    import drawing_package, torch
    return random.random() + numpy.random.rand() + torch.rand(1).item()

def train(config):
    return draw()
"""
TASK_IMPORTS_LATE = """
from late import draw
from scripted import Scripted

class Late(Scripted):
    def setup(self, config, trial):
        self.drawn = draw()
        super().setup(config, trial)

    def evaluate(self, trial):
        return {"score": self.drawn}
"""


@pytest.fixture
def drawing_package(project, tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/drawing_package.py").write_text(DRAWS_ON_IMPORT)
    (project.folder / "late.py").write_text(IMPORTS_LATE)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"), prepend=os.pathsep)
    yield
    sys.modules.pop("drawing_package", None)


def test_a_package_that_draws_as_setup_first_imports_it_changes_no_trial(project, drawing_package):
    (project.folder / "late_task.py").write_text(TASK_IMPORTS_LATE)
    run = project.write(task="late_task.py:Late", runs=runs_of({"x": 1}, {"x": 2}), loop={"seed": 3}).inline()
    assert run.trial(0).scores == run.trial(1).scores

    del sys.modules["drawing_package"]
    assert tuner.load_best(run).drawn == run.best()["score"]


@pytest.mark.slow
def test_a_function_that_is_the_first_to_import_torch_is_seeded_like_a_later_one(project, drawing_package):
    project.write(COUNTING, task="late.py:train", runs=runs_of({"x": 1}, {"x": 2}), loop={"seed": 3})
    project.call("tune-run", "search.yaml", "--address", "inline")
    first, second = project.status()["trials"]
    assert first["score"] == second["score"] > 0
