import pytest

from tests.support import runs_of

SAVES_IN_PLACE = """
import time
from pathlib import Path
import tuner

MODEL = Path(__file__).with_name("model.txt")

def train(config):
    for _ in range(config["epochs"]):
        MODEL.write_text(str(config["x"]))
        tuner.report({"score": config["x"]}, checkpoint=MODEL)
        time.sleep(0.1)
"""


@pytest.mark.slow
def test_trials_may_save_at_one_path_in_turn_but_not_side_by_side(project, cluster):
    (project.folder / "in_place.py").write_text(SAVES_IN_PLACE)
    search = {"task": "in_place.py:train", "base": {"x": 0, "epochs": 2}, "runs": runs_of({"x": 1}, {"x": 2})}
    project.write(search, objective={"metric": "score", "mode": "max"}, search={"method": "queue"})
    assert project.inline(("name", "in-turn")).best()["score"] == 2
    error = project.tune(cluster, "base.epochs=1000", code=1).stderr
    assert "both save their checkpoints as" in " ".join(error.split())
