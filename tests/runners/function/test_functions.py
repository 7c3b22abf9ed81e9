"""Plain functions under the real planner and record, in this process."""

import json
from collections import Counter
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tuner
from tests.support import runs_of
from tuner.errors import ReportError
from tuner.runners.reports.metrics import as_metrics
from tuner.spec.search_file import load_search
from tuner.views.report.render import render_report

FUNCTION = {
    "task": "functions.py:saving",
    "objective": {"metric": "score", "mode": "max"},
    "space": {"allocate|x": {"uniform": [0.1, 1]}},
    "search": {"trials": 12},
    "plateau": False,
}


def one_trial(project, function, config=None, **changes):
    search = {"task": f"functions.py:{function}", "objective": FUNCTION["objective"], "search": {"method": "queue"}}
    return project.write(search, runs=runs_of({"x": 1} | (config or {})), **changes)


def stored(project):
    return sorted(file for file in project.run.glob("trials/**/*") if file.is_file() and file.suffix != ".resume")


def trained_twice(project):
    return [epoch for epoch, count in Counter(map(tuple, project.notes("epochs"))).items() if count > 1]


def pauses_of(project):
    events = []
    run = project.inline(spy=events.append)
    return run, [event for event in events if event["event"] == "state" and event["state"] == "paused"]


def test_the_calls_do_nothing_outside_a_search():
    assert tuner.report({"anything": "at all"}, checkpoint="nowhere") is None
    assert tuner.get_checkpoint() is None


@pytest.mark.slow
@pytest.mark.parametrize("loop", [{}, {"length": "12 epochs"}])
def test_a_function_with_checkpoints_is_paused_and_never_trains_an_epoch_twice(project, loop):
    run, pauses = pauses_of(project.write(FUNCTION, loop=loop))
    assert pauses
    assert not trained_twice(project)
    assert len(project.notes("epochs")) < 0.8 * 12 * 12
    best = run.best()
    assert best["state"] == "completed"
    assert best["scores"] == pytest.approx([best["params"]["x"] * (1 - 0.9**epoch) for epoch in range(1, 13)])
    assert len(stored(project)) == 3  # keep.best
    assert run.status()["checks"] == []
    assert b"trial" in render_report(run)


@pytest.mark.slow
@pytest.mark.parametrize("function", ["plain", "saving"])
def test_a_function_that_cannot_resume_is_pruned_and_never_paused(project, function):
    run, pauses = pauses_of(project.write(FUNCTION, task=f"functions.py:{function}", space={"allocate|ignores": True}))
    assert not pauses
    assert not trained_twice(project)
    assert {trial["state"] for trial in run.status()["trials"]} == {"completed", "pruned"}


@pytest.mark.slow
def test_a_pause_comes_only_at_a_report_with_a_checkpoint(project):
    space = {"allocate|every": 3, "allocate|epochs": 20}
    _, pauses = pauses_of(project.write(FUNCTION, space=space, search={"halving": {"first": "3 epochs"}}))
    assert pauses
    assert all(pause["at"].steps % 3 == 0 for pause in pauses)
    assert not trained_twice(project)


def test_the_length_is_learnt_from_the_first_trial_that_ends(project):
    project.write(FUNCTION, task="functions.py:plain", search={"method": "random"})
    for run in (project.inline(), tuner.open_run(project.run)):
        assert run.state.length.reports == 12
        first = run.trial(0).repeats[0]
        assert [report.at.fraction for report in first.evaluations[:3]] == pytest.approx([1 / 12, 2 / 12, 3 / 12])
        assert {len(trial["scores"]) for trial in run.status()["trials"] if trial["state"] == "pruned"} <= {1, 3}


def test_a_budget_counts_reports_and_prunes_what_could_not_resume(project):
    search = {"method": "random", "trials": None, "budget": "30 epochs", "halving": False}
    run = project.write(FUNCTION, task="functions.py:plain", search=search).inline()
    endings = [(trial["state"], len(trial["scores"])) for trial in run.status()["trials"]]
    assert endings == [("completed", 12), ("completed", 12), ("pruned", 6)]


def test_scores_without_any_checkpoint_give_a_winner_that_stays(project):
    assert one_trial(project, "plain").inline().best()["checkpoint"] is None
    run = project.inline()
    assert len(project.notes("epochs")) == 12
    assert b"trial" in render_report(run)
    with pytest.raises(tuner.SearchFailed, match="left no checkpoint"):
        run.weights(run.winner())


@pytest.mark.parametrize("as_file", [False, True])
def test_only_the_best_reports_checkpoint_is_kept_and_only_once(project, as_file):
    config = {"scores": {"value": [1, 5, 2, 3]}, "epochs": 4, "as_file": as_file}
    counts = []
    run = one_trial(project, "saving", config).inline(spy=lambda _: counts.append(len(stored(project))))
    assert max(counts) == 3  # the best, the latest, and for a moment its successor
    assert [str(file) for file in stored(project)] == [run.best()["checkpoint"]]
    assert "-report2" in run.best()["checkpoint"]


def test_a_returned_number_is_a_last_report_with_the_best_checkpoint(project):
    best = one_trial(project, "saving", {"scores": {"value": [2, 1]}, "epochs": 2, "returns": 7}).inline().best()
    assert best["scores"] == [2, 1, 7]
    assert best["checkpoint"].endswith("-report1.tar")
    assert [str(file) for file in stored(project)] == [best["checkpoint"]]


@pytest.mark.parametrize(
    ("config", "scores"),
    [
        ({"returns": 3}, [3]),
        ({"returns": {"score": 3, "size": {"mb": 2}}}, [3]),
        ({"reports": [{"score": 1}], "returns": "a model"}, [1]),
        ({"reports": [{"score": 1}], "returns": {"model": "text"}}, [1]),
    ],
)
def test_what_a_function_returns(project, config, scores):
    assert one_trial(project, "echo", config).inline().best()["scores"] == scores


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "ended without reporting the metric 'score'"),
        ({"returns": "0.9"}, "returned the str '0.9', which is not a number"),
        ({"returns": {"scores": 1}}, "Did you mean 'scores'?"),
        ({"reports": [{"loss": 1}]}, "'score' is missing: the report gave loss"),
        ({"reports": [{"score": [1, 2]}]}, "'score' is not a number, but the list [1, 2]"),
        ({"reports": [0.9]}, "A report is a dict of numbers"),
        ({"reports": [{"score": 1}], "checkpoint": "absent.pt"}, "absent.pt is neither a file nor a folder"),
        ({"reports": [{"score": 1}], "checkpoint": "/"}, "holds the run itself"),
    ],
)
def test_a_bad_report_stops_the_search_at_its_first_trial(project, config, message):
    space = {f"allocate|{key}": {"value": value} for key, value in config.items()}
    status = (
        project.write(FUNCTION, task="functions.py:echo", space=space, search={"method": "random"}).inline().status()
    )
    assert status["state"] == "failed"
    [trial] = status["trials"]
    assert message in trial["reason"]
    if "reports" in config:
        assert "functions.py" in trial["traceback"]


def test_report_does_not_return_through_except_exception(project):
    best = one_trial(project, "stubborn", loop={"length": "3 epochs"}).inline().best()
    assert (best["state"], best["scores"]) == ("completed", [1, 2, 3])
    assert (project.notes("epochs"), project.notes("caught")) == ([1, 2], [])


def test_the_plateau_rule_ends_a_function_that_would_never_return(project):
    assert one_trial(project, "stubborn", plateau=True).inline().best()["state"] == "plateaued"


def test_a_function_that_catches_everything_still_ends_as_it_was_told(project):
    assert one_trial(project, "swallowing", loop={"length": "2 epochs"}).inline().best()["scores"] == [1, 2]


def test_a_function_that_catches_everything_still_fails_on_a_bad_report(project):
    [trial] = one_trial(project, "swallowing", {"metrics": {"score": "high"}}).inline().status()["trials"]
    assert "is not a number" in trial["reason"]


@pytest.mark.parametrize(
    ("function", "config", "resumed_at"),
    [("saving", {}, 5), ("saving", {"every": 3}, 4), ("saving", {"ignores": True}, 1), ("plain", {}, 1)],
)
def test_a_crashed_search_resumes_and_replays_what_its_checkpoint_lacks(project, function, config, resumed_at):
    one_trial(project, function, config | {"epochs": 7})
    assert project.crash_inline(lambda event: event["event"] == "evaluation" and event["at"]["steps"] == 5)
    best = project.inline().best()
    assert [epoch for _, epoch in project.notes("epochs")] == [1, 2, 3, 4, 5, *range(resumed_at, 8)]
    assert best["scores"] == pytest.approx([1 - 0.9**epoch for epoch in range(1, 8)])
    assert len(stored(project)) <= 1


def test_a_damaged_checkpoint_gives_way_to_an_earlier_one(project):
    one_trial(project, "saving", {"scores": {"value": [1, 5, 2, 3]}, "epochs": 4, "as_file": True})
    assert project.crash_inline(lambda event: event["event"] == "checkpoint" and event["at"]["steps"] == 3)
    [latest] = project.run.glob("trials/*/*-report3/state.json")
    latest.write_text(json.dumps({"x": 1, "epoch": 9}))
    orphan = latest.parents[1] / "checkpoint-9.9-report1.tar"
    orphan.touch()
    assert project.inline().best()["scores"] == [1, 5, 2, 3]
    assert [epoch for _, epoch in project.notes("epochs")] == [1, 2, 3, 3, 4]
    assert not orphan.exists()


def test_a_transient_error_is_retried_from_the_checkpoint(project):
    assert one_trial(project, "saving", {"flaky_at": 3, "epochs": 4}).inline().best()["state"] == "completed"
    assert [epoch for _, epoch in project.notes("epochs")] == [1, 2, 3, 3, 4]


def test_each_repeat_has_its_own_seed_and_gives_the_same_score_again(project):
    one_trial(project, "partial", repeats={"seeds": 2})
    first, second = (project.inline(("name", name)).best()["scores"] for name in "ab")
    assert first == second
    assert len(set(first)) == 2


def test_without_a_base_the_keys_of_the_space_are_the_config(project):
    branches = [{"allocate|kind": "sgd", "allocate|optimizer.momentum": 0.9}, {"allocate|kind": "adam"}]
    space = {"allocate|x": 1, "allocate|returns": 1, "nested|optimizer": {"choice": branches}}
    project.write(FUNCTION, task="functions.py:echo", space=space, search={"method": "grid"}).inline()
    assert project.notes("configs") == [
        {"x": 1, "returns": 1, "kind": "sgd", "optimizer": {"momentum": 0.9}},
        {"x": 1, "returns": 1, "kind": "adam"},
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loop": {"length": "500 examples"}}, "loop.length: only a Task counts examples"),
        ({"repeats": {"folds": 3}}, "repeats.folds: only a Task is given folds"),
        ({"resources": {"workers": 2}}, "a function runs in one process"),
        ({"task": "functions.py:savin"}, "Did you mean 'saving'?"),
        ({"task": "scripted.py:Scripted"}, "loop.length: this key is required"),
        ({"task": "scripted:Scripted", "loop": {"length": None}}, "loop.length: this key is required"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, changes, message):
    with pytest.raises(tuner.InputError, match=message):
        load_search(project.write(FUNCTION, **changes).file)


def test_a_function_is_recognised_through_imports(project):
    (project.folder / "package").mkdir()
    (project.folder / "package" / "__init__.py").write_text("from .inner import fit as Train\n")
    (project.folder / "package" / "inner.py").write_text("from functions import plain as fit\n")
    project.write(FUNCTION, task="package:Train", loop={"length": "2 epochs"})
    assert load_search(project.file).task.is_function


@given(st.floats(allow_nan=False, width=32))
def test_every_kind_of_scalar_gives_its_value(value):
    forms = [value, np.float32(value), np.array(value), np.array([[value]]), Decimal(value)]
    assert set(as_metrics(dict(enumerate(forms))).values()) == {value}


@pytest.mark.parametrize("value", ["1", np.str_("1"), np.zeros(2), np.zeros(0), 1j, b"1", object()])
def test_other_values_are_refused_by_name(value):
    with pytest.raises(ReportError, match="'val/score' is not a number"):
        as_metrics({"val": {"score": value}})
