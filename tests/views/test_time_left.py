import json
import statistics
from unittest import mock

import pytest

import tuner
from tuner.record.state import RunState
from tuner.views.model.time_left import Forecast, forecast


def forecasts(tmp_path, search, workers=2, **settings):
    """Simulates a search, and returns the estimate and the true time left at a third and at two thirds of it."""
    file = tmp_path / "search.json"
    whole = {
        "task": "unused.py:Unused",
        "space": {"allocate|x": {"uniform": [0, 1]}},
        "objective": {"metric": "score", "mode": "max"},
        "loop": {"length": "10 epochs"},
        "plateau": False,
        "search": {"method": "random", "halving": False, **search},
        **settings,
    }
    file.write_text(json.dumps(whole))
    with mock.patch.object(RunState, "apply", autospec=True, side_effect=RunState.apply) as apply:
        tuner.simulate(file, lambda number, config, epoch: config["x"] * epoch, workers, lambda config: 2)
    events = [call.args[1] for call in apply.call_args_list]
    end = events[-1].time
    found = []
    for now in (end / 3, 2 * end / 3):
        state = RunState()
        for event in events:
            if event.time <= now:
                state.apply(event)
        found.append((forecast(state, state.seconds_at(now)), end - now))
    return found


@pytest.mark.parametrize(
    ("search", "settings"),
    [
        ({"trials": 12}, {}),
        ({"trials": 6}, {"repeats": {"seeds": 2}}),
        ({"trials": 4, "confirm": True}, {}),
        ({"trials": 4, "confirm": True}, {"repeats": {"seeds": 2}}),
        ({"trials": 100, "budget": "120 epochs"}, {}),
        ({"budget": "240 epochs", "confirm": True}, {}),
        ({"trials": 100, "timeout": "90 s"}, {}),
        ({"method": "pbt", "population": 6, "exploit_every": "2 epochs"}, {}),
        ({"method": "grid"}, {"space": {"allocate|x": list(range(12))}}),
        ({"method": "queue"}, {"space": {}, "runs": [{"allocate|x": x} for x in range(12)]}),
    ],
    ids=str,
)
def test_the_estimate_follows_the_nearest_limit(tmp_path, search, settings):
    for estimate, truth in forecasts(tmp_path, search, **settings):
        assert estimate.seconds_left == pytest.approx(truth, rel=0.15)


def test_nothing_is_said_of_a_search_that_has_only_a_target(tmp_path):
    assert [estimate for estimate, _ in forecasts(tmp_path, {"target": 9})] == [Forecast(), Forecast()]


def test_paused_trials_count_as_work_to_come(tmp_path):
    search = {"method": "auto", "halving": {"factor": 3}, "trials": 20}
    found = [pair for seed in range(3) for pair in forecasts(tmp_path, search | {"seed": seed}, workers=4)]
    assert statistics.median(abs(estimate.seconds_left / truth - 1) for estimate, truth in found) < 0.25
