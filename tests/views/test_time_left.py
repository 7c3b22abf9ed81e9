import json
import statistics
from dataclasses import replace
from unittest import mock

import pytest

import tuner
from tuner.record.events import AttemptStarted
from tuner.record.state import RunState
from tuner.views.model.play_out import Position
from tuner.views.model.time_left import Forecast, forecast
from tuner.views.model.trial_costs import Costs


def metrics_of(number, config, epoch):
    return {"score": config["x"] * epoch, "size": config["x"] * 1000 % 1}  # which have little to do with each other


def events_of(tmp_path, search, workers=2, seconds=lambda config: 2, **settings):
    """Simulates a search, and returns its ledger."""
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
        tuner.simulate(file, metrics_of, workers, seconds)
    return [call.args[1] for call in apply.call_args_list]


def state_at(events, now):
    state = RunState()
    for event in events:
        if event.time <= now:
            state.apply(event)
    return state


def forecasts(tmp_path, search, **settings):
    """Simulates a search, and returns the estimate and the true time left at a third and at two thirds of it."""
    events = events_of(tmp_path, search, **settings)
    end = events[-1].time
    return [(forecast(state_at(events, now), now), end - now) for now in (end / 3, 2 * end / 3)]


@pytest.mark.parametrize(
    ("search", "settings"),
    [
        ({"trials": 12}, {}),
        ({"trials": 330}, {"loop": {"length": "1 epoch"}}),  # more than are read, and more than are played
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


@pytest.mark.parametrize(
    ("search", "settings"),
    [
        ({"method": "auto", "halving": True}, {}),
        ({"halving": {"first": "2 epochs", "factor": 2}}, {}),
        ({"halving": True}, {"repeats": {"seeds": 2}}),
    ],
    ids=str,
)
def test_the_last_trials_are_played_out_through_halving(tmp_path, search, settings):
    searches = (search | {"trials": 20, "seed": seed} for seed in range(3))
    found = [pair for search in searches for pair in forecasts(tmp_path, search, workers=4, **settings)]
    assert statistics.median(abs(estimate.seconds_left / truth - 1) for estimate, truth in found) < 0.25


@pytest.mark.parametrize("method", ["auto", "random"])
@pytest.mark.parametrize("tradeoff", [{"also": [{"metric": "size", "mode": "min"}]}, {"subject_to": ["size < 0.5"]}])
def test_with_tradeoffs_the_estimate_is_within_half(tmp_path, method, tradeoff):
    objective = {"metric": "score", "mode": "max", **tradeoff}
    searches = ({"method": method, "halving": True, "trials": 20, "seed": seed} for seed in range(3))
    found = [pair for search in searches for pair in forecasts(tmp_path, search, workers=4, objective=objective)]
    assert statistics.median(abs(estimate.seconds_left / truth - 1) for estimate, truth in found) < 0.5


@pytest.mark.parametrize(
    ("halving", "shares"),
    [
        (True, {1: 0.1, 2: 0.3}),
        ({"first": "2 epochs", "factor": 2}, {1: 0.2, 2: 0.4}),
        ({"factor": 2, "last": "2 epochs"}, {1: 0.1, 2: 0.2}),
    ],
    ids=str,
)
def test_the_rungs_are_known_from_the_first_evaluation(tmp_path, halving, shares):
    state = state_at(events_of(tmp_path, {"trials": 2, "halving": halving}), now=2)
    trials = list(state.trials.values())
    rungs = Position(state, trials, Costs(trials, 2), workers=2).rungs
    assert {number: rung.progress for number, rung in rungs.items()} == pytest.approx(shares)


def test_the_setup_of_a_trial_that_has_hardly_begun_is_not_taken_for_its_pace(tmp_path):
    """Each trial sets up for 10 s, and trains for 20 s. The second is at its first evaluation."""
    events, setups = [], 0
    for event in events_of(tmp_path, {"trials": 3}, workers=1):
        events.append(replace(event, time=event.time + 10 * setups))
        setups += isinstance(event, AttemptStarted)
    assert forecast(state_at(events, 42), 42).seconds_left == pytest.approx(18 + 30)
