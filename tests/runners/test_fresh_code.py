"""What a trial leaves in the user's modules does not reach the next trial on its worker."""

import pytest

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
