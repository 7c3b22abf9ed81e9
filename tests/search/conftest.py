import pytest

import tuner
from tests.support import merged
from tuner.spec.files.writer import as_yaml

SEARCH = {
    "task": "absent.py:Absent",
    "base": {"x": 0.5, "y": 0.5, "kind": None, "depth": -1},
    "space": {"allocate|x": {"uniform": [0, 1]}},
    "objective": {"metric": "score", "mode": "max"},
    "loop": {"length": "27 epochs"},
}


def rising(number, config, evaluation):
    return (1 - abs(config["x"] - 0.3) - abs(config["y"] - 0.5)) * evaluation / (evaluation + 3)


@pytest.fixture
def play(tmp_path):
    def play(score=rising, workers=4, space=None, seconds=None, **changes):
        search = merged(SEARCH, changes) | ({} if space is None else {"space": space})
        (tmp_path / "search.yaml").write_text(as_yaml(search))
        return tuner.simulate(tmp_path / "search.yaml", score, workers, seconds)

    return play
