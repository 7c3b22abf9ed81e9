import json
from collections import Counter

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import tuner
from tests.search.simulated import search_file, simulate
from tests.search.test_confirm import LUCKY
from tests.support import runs_of
from tuner.cli.main import app
from tuner.core.conditions import parse_conditions
from tuner.core.front import pareto_front
from tuner.errors import InputError, SearchFailed
from tuner.record.standings import Standings
from tuner.spec.search_file import load_search

SIZE = [{"metric": "size", "mode": "min"}]


def score_and_size(number, config, epoch):
    return {"score": config["x"] - config["y"], "size": 100 * config["x"]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("latency<20", ["latency < 20"]),
        ("2e3 >= val/top-1", ["val/top-1 <= 2000"]),
        ("-1 < gap <= 1_000", ["gap > -1", "gap <= 1000"]),
        ("valid loss < train loss", ["valid loss < train loss"]),
    ],
)
def test_conditions_are_parsed(text, expected):
    assert list(map(str, parse_conditions(text))) == expected


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        ({"subject_to": ["latency"]}, "subject_to.0: 'latency' is not a comparison"),
        ({"subject_to": "latency < 20 ms"}, "'20 ms' is not a plain number"),
        ({"subject_to": ["size < 1,000"]}, "'1,000' is not a plain number"),
        ({"subject_to": ["a * 2 < 1"]}, "does more than compare"),
        ({"subject_to": ["a < 1 and b < 2"]}, "List each comparison by itself"),
        ({"subject_to": ["1 < 2"]}, "compares two numbers"),
        ({"also": [{"metric": "size"}]}, "also.0.mode: this key is required"),
        ({"also": {"metric": "size", "mode": "min", "mod": 1}}, "Did you mean 'mode'"),
        ({"also": ["size"]}, "expected a mapping of metric, mode"),
        ({"also": [{"metric": "score", "mode": "min"}]}, "'score' is an objective twice"),
    ],
)
def test_bad_tradeoffs_are_refused(tmp_path, objective, expected):
    with pytest.raises(InputError, match=r"search\.json") as caught:
        load_search(search_file(tmp_path, objective=objective), open_task=False)
    assert expected in str(caught.value)


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 3)))
def test_the_front_is_what_nothing_dominates(points):
    def is_beaten(point):
        return any(other != point and min(a - b for a, b in zip(other, point, strict=True)) >= 0 for other in points)

    assert sorted(pareto_front(dict(enumerate(points)))) == [
        i for i, point in enumerate(points) if not is_beaten(point)
    ]


def test_a_trial_that_breaks_a_condition_neither_wins_nor_reaches_the_target(tmp_path):
    runs = runs_of({"x": 0.9, "y": 0}, {"x": 0.3, "y": 0}, {"x": 0.2, "y": 0})
    search = {"method": "queue", "target": 0.8}
    result = simulate(tmp_path, score_and_size, 1, runs=runs, search=search, objective={"subject_to": "size < 50"})
    assert result["best"]["number"] == 1
    assert [trial["unmet"] for trial in result["trials"]] == [["size < 50"], [], []]


@pytest.mark.parametrize(
    ("objective", "reason"),
    [
        ({"subject_to": "size < 0"}, "reached the limit of 10 trials before any trial met size < 0"),
        ({"subject_to": "sise < 5"}, "the metric 'sise', but trial 0 gave only score, size. Did you mean 'size'?"),
        ({"also": {"metric": "sise", "mode": "min"}}, "Did you mean 'size'?"),
    ],
)
def test_a_search_that_cannot_meet_its_objective_says_why(tmp_path, objective, reason):
    result = simulate(tmp_path, score_and_size, 1, objective=objective)
    assert result["state"] == "failed"
    assert result["reason"].endswith(reason)


@pytest.mark.slow
def test_the_fronts_weights_are_kept_within_the_disk_and_load(project):
    sizes = {0.9: 90, 0.8: 80, 0.7: 95, 0.5: 50, 0.1: 10}
    runs = runs_of(*({"x": x, "size": size} for x, size in sizes.items()))
    project.write(LUCKY, runs=runs, base={"luck": [], "ballast": 25_000}, objective={"also": SIZE})
    run = project.inline()
    front = json.loads(CliRunner().invoke(app, ["best", str(project.run), "--front", "--json"]).stdout)["trials"]
    assert [(trial["number"], trial["metrics"]["size"]) for trial in front] == [(0, 90), (1, 80), (3, 50), (4, 10)]
    assert [trial["checkpoint"] for trial in front] == list(map(str, project.saved_files()))
    assert tuner.load_best(run, trial=3).config["size"] == 50
    assert "size 50" in CliRunner().invoke(app, ["best", str(project.run), "--trial", "3"]).stdout
    with pytest.raises(SearchFailed, match="trial 2 were not kept"):
        tuner.load_best(run, trial=2)

    tight = project.inline(("name", "tight"), ("keep.disk", "550 kB"))  # three, and two for the trial that runs
    assert [trial["number"] for trial in tight.front() if trial["checkpoint"]] == [0, 3, 4]


@pytest.mark.slow
def test_a_condition_added_later_trains_its_winner_again_if_the_weights_are_gone(project):
    project.write(LUCKY, runs=runs_of({"x": 0.9, "size": 90}, {"x": 0.5, "size": 50})).inline()
    run = project.inline(("objective.subject_to", ["size < 60"]))
    assert tuner.load_best(run).config["x"] == 0.5


def growing(number, config, epoch):
    return {"score": (config["x"] - abs(config["y"] - 0.3)) * epoch / 9 + epoch, "size": 100 * config["x"] + 1}


@pytest.mark.slow
@pytest.mark.parametrize(("method", "fewest", "score"), [("auto", 14, 0.2), ("tpe", 12, 0.18)])
def test_the_sampler_learns_where_a_condition_holds(tmp_path, method, fewest, score):
    search = {"method": method, "trials": 40}
    result = simulate(tmp_path, score_and_size, 1, search=search, objective={"subject_to": "size < 30"})
    assert sum(trial["config"]["x"] < 0.4 for trial in result["trials"][20:]) >= fewest  # random draws would give 8
    assert result["best"]["score"] > score


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "random"])
def test_small_models_are_not_pruned_for_trailing_large_ones(tmp_path, method):
    search = {"method": method, "trials": 30}
    result = simulate(tmp_path, growing, search=search, loop={"length": "9 epochs"}, objective={"also": SIZE})
    completed = [trial["config"]["x"] for trial in result["trials"] if trial["state"] == "completed"]
    assert min(completed) < 0.15 and max(completed) > 0.85
    assert len(completed) < 28


@pytest.mark.slow
def test_a_growing_front_does_not_make_the_planner_look_at_more_trials_for_each(tmp_path, monkeypatch):
    looks = Counter()
    objective_values = Standings.objective_values

    def counted(state, trial):
        looks[len(state.trials) // 100] += 1
        return objective_values(state, trial)

    def all_on_the_front(number, config, epoch):
        return {"score": config["x"], "size": config["x"]}

    monkeypatch.setattr(Standings, "objective_values", counted)
    search = {"method": "random", "trials": 300, "halving": False}
    result = simulate(tmp_path, all_on_the_front, 1, search=search, objective={"also": SIZE})
    assert len(result["front"]) == 300
    assert 0 < looks[2] <= looks[1]
