import pytest

from tests.search.simulated import QUICK
from tests.support import outcomes
from tuner.errors import InputError
from tuner.methods.history import History
from tuner.spec.search_file import load_search


def points(project, run, *overrides):
    history = History(load_search(project.file, overrides).configs, run.state)
    for trial in run.state.trials.values():
        history.observe(trial)
    return {trial.number: trial.point for trial in history}


def test_a_wider_range_continues_the_run_and_the_sampler_follows_the_trend(project):
    project.write(QUICK, base={"rounds": 1}, search={"method": "auto", "trials": 8})
    before = outcomes(project.inline().status())
    after = outcomes(project.inline(("space.allocate|x", {"uniform": [0, 3]}), ("search.trials", 11)).status())
    assert after[:8] == before
    assert max(params["x"] for params, _, _ in after[8:]) > 1


def test_earlier_trials_keep_their_place_in_a_changed_space(project):
    space = {"allocate|x": [0.0, 0.5, 1.0], "allocate|kind": ["a", "b"]}
    project.write(QUICK, base={"rounds": 1, "kind": "a"}, space=space, search={"method": "grid", "trials": None})
    run = project.inline()
    narrowed = points(project, run, ("space.allocate|x", {"uniform": [0.4, 0.8]}), ("search", QUICK["search"]))
    assert [point["x"] for point in narrowed.values()] == pytest.approx([-0.5, -0.5, 0.25, 0.25, 1.5, 1.5])
    assert list(points(project, run, ("space.allocate|kind", ["b", "c"]))) == [1, 3, 5]
    added = points(project, run, ("space.allocate|sleep", {"loguniform": [1e-3, 1]}), ("search", QUICK["search"]))
    assert [point["sleep"] for point in added.values()] == [0] * 6

    trials = project.inline(("space.allocate|kind", ["a", "b", "c"])).status()["trials"]
    assert [trial["params"]["kind"] for trial in trials[6:]] == ["c"] * 3


def test_a_new_key_of_the_base_is_accepted_if_it_is_tuned(project):
    project.write(QUICK).inline()
    with pytest.raises(InputError, match=r"base\.decay: was absent"):
        project.write(QUICK, base={"decay": 0}).inline()
    run = project.write(QUICK, base={"decay": 0}, space={"allocate|decay": [1, 2]}, search={"trials": 4}).inline()
    assert [trial["config"]["decay"] > 0 for trial in run.status()["trials"]] == [False, False, False, True]
    first = run.state.trials[0]
    assert "decay" not in run.state.config(first, run.state.last_trainer(first))  # which its code never saw
