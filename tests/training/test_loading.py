import importlib.util
import sys

import pytest

import tuner
from tests.support import NOISY
from tuner.api import export_best
from tuner.errors import InputError


def test_a_random_evaluation_gives_its_score_again(project):
    run = project.write(NOISY, task="keeps.py:RandomEvaluation", search={"trials": 1}).inline()
    task = tuner.load_best(run)
    assert [task.evaluate(task.trial)["loss"] for _ in range(2)] == [run.best()["score"]] * 2


def test_a_program_beside_the_task_stays_the_main_module(project, monkeypatch):
    """Ray imports `__main__`, which would run the program again from its top if it had been forgotten."""
    file = project.folder / "__main__.py"
    file.touch()
    program = importlib.util.module_from_spec(importlib.util.spec_from_file_location("package.__main__", file))
    monkeypatch.setitem(sys.modules, "__main__", program)
    tuner.load_best(project.write(NOISY, search={"trials": 1}, loop={"length": "1 step"}).inline())
    assert sys.modules.get("__main__") is program


def test_an_export_is_never_empty(project):
    run = project.write(NOISY, task="keeps.py:NoTensors", search={"trials": 1}, loop={"length": "1 step"}).inline()
    with pytest.raises(InputError, match="no tensors to export"):
        export_best(run, project.folder / "best")
    assert not (project.folder / "best").exists()
