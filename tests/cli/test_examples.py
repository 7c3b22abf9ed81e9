import math

import pytest

import tuner
from tests.support import ROOT

FOLDERS = [*sorted(ROOT.glob("search_spaces/*")), ROOT / "tuner/cli/starter"]
TASK_EXAMPLES = [
    folder
    for folder in FOLDERS
    if folder.name != "lora"  # which downloads a model, and has a test of its own
    and any("(tuner.Task)" in file.read_text() for file in folder.glob("*.py"))
]


@pytest.mark.parametrize("folder", TASK_EXAMPLES, ids=lambda folder: folder.name)
@pytest.mark.slow
def test_each_example_trains_and_its_winner_loads(project, folder):
    project.file = folder / "search.yaml"
    run = project.inline(
        ("storage", str(project.run.parent)),
        ("search", {"method": "random", "trials": 2, "halving": False, "verify": False}),
        ("loop.length", "4 steps"),
        ("loop.evaluate_every", "2 steps"),
    )
    trials = run.status()["trials"]
    assert [trial["state"] for trial in trials] == ["completed", "completed"]
    assert all(math.isfinite(trial["score"]) for trial in trials)
    assert any(trial["scores"][0] != trial["scores"][1] for trial in trials)
    assert isinstance(tuner.load_best(run), tuner.Task)
