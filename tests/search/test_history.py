"""What samplers are shown of the trials."""

import json

import pytest

from tuner.engine.simulation import SimulatedExecutor, play
from tuner.methods.history import History
from tuner.spec.search_file import load_search


def search_over(folder, low, high):
    search = {
        "task": "absent.py:Absent",
        "base": {"x": 1},
        "space": {"allocate|x": {"uniform": [low, high]}},
        "objective": {"metric": "loss", "mode": "min"},
        "loop": {"length": "20 epochs"},
        "search": {"method": "random", "trials": 12, "halving": False},
        "plateau": False,
    }
    (folder / "search.json").write_text(json.dumps(search))
    return load_search(folder / "search.json", open_task=False)


def history_of(spec, state):
    history = History(spec.configs, state)
    for trial in state.trials.values():
        history.observe(trial)
    return list(history)


@pytest.fixture
def state(tmp_path):
    spec = search_over(tmp_path, 0, 4)
    return play(spec, SimulatedExecutor(spec, lambda number, config, epoch: config["x"] / epoch, 2))


def test_a_trial_has_its_curve_with_higher_being_better(tmp_path, state):
    first = history_of(search_over(tmp_path, 0, 4), state)[0]
    x = first.params["x"]
    assert [(result.progress, result.value) for result in first.curve] == [(0.05, -x), (0.15, -x / 3), (0.45, -x / 9)]
    assert (first.value, first.is_finished) == (-x / 20, True)


def test_a_trial_keeps_its_values_when_the_bounds_change(tmp_path, state):
    inside = [trial.params["x"] for trial in state.trials.values() if trial.params["x"] >= 2]
    moved = history_of(search_over(tmp_path, 2, 10), state)
    assert 0 < len(inside) < 12
    assert [2 + 8 * trial.point["x"] for trial in moved if trial.params["x"] >= 2] == pytest.approx(inside)
    assert all(trial.point["x"] <= 1e-6 for trial in moved if trial.params["x"] < 2)
