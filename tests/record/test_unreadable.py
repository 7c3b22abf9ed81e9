"""Runs whose ledger holds something that cannot be read."""

import pytest

import tuner
from tests.support import runs_of
from tuner.errors import SearchFailed
from tuner.record.ledger.segments import encode_line
from tuner.record.run import Run
from tuner.views.report.render import render_report
from tuner.views.trackers.journal import Journal


@pytest.fixture
def ledger(project):
    runs = runs_of({"scores": [0.9, 0.8, 0.95]}, {"scores": [0.5, 0.1, 0.7]}, {"nested.size": 3, "scores": [0.4] * 3})
    project.write(runs=runs, objective={"mode": "min"}, base={"nested": {"size": 1}}).inline()
    return project.run / "ledger" / "000001.jsonl"


@pytest.mark.parametrize(
    "spoil",
    [lambda data: data[:40] + b"#" + data[41:], lambda data: data.partition(b"\n")[2]],
    ids=["one byte", "whole line"],
)
def test_without_its_objective_a_run_has_no_winner_until_it_is_run_again(project, ledger, spoil):
    ledger.write_bytes(spoil(ledger.read_bytes()))
    run = tuner.open_run(project.run)
    assert [trial["score"] for trial in run.status()["trials"]] == [0.8, 0.1, 0.4]
    assert b"cannot be ranked" in render_report(run)
    with pytest.raises(SearchFailed, match="objective is unknown"):
        run.best()

    assert project.inline().best()["score"] == 0.1
    assert tuner.load_best(project.run).model.weight.item() == 4


@pytest.mark.parametrize("fields", [{}, {"trial": 1, "time": 1.0}, {"trial": 1, "at": "noon", "repeat": 9}])
def test_an_event_of_an_unknown_kind_is_passed_over_and_named(project, ledger, fields):
    expected = project.status()["trials"]
    content = ledger.read_bytes()
    ledger.write_bytes(content + encode_line({"n": content.count(b"\n"), "event": "telemetry", **fields}))
    status = project.status()
    assert status["trials"] == expected
    assert "1 event of the unknown kind 'telemetry'" in status["damage"][0]
    Journal(Run(project.run).store).refresh()
    assert project.inline(("runs", runs_of({"scores": [0.0] * 3}))).best()["number"] == 3
