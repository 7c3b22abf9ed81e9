import csv
import io
import itertools
import json
import shutil

import pytest

from tests.support import runs_of
from tests.views.conftest import unit_space
from tuner.core.states import SearchState
from tuner.errors import InputError
from tuner.record.events import SearchEnded
from tuner.record.ledger.segments import LedgerWriter
from tuner.record.run import Run
from tuner.storage.lock import acquire_lock
from tuner.views.model.comparison import compare
from tuner.views.model.run import RunView
from tuner.views.model.runs import RunList, default_folder
from tuner.views.terminal.runs import comparison_lines
from tuner.views.web.feed import Feed, built
from tuner.views.web.run_parts import run_parts
from tuner.views.web.site import Site

FUNCTION = "def train(config):\n    print('training')\n    return config.get('x', 0)\n"
# Its trials change earlier ones' rows: by their length, a further metric, a returned score and the Pareto front.
SHIFTING = """
import tuner

def train(config):
    for epoch in range(3):
        tuner.report({"x": config["x"] + epoch, "size": -config["x"]} | ({"extra": 1} if config["y"] else {}))
    return config["x"] if config["x"] > 0.5 else None
"""


def parts(feed):
    return json.loads(feed)["parts"]


@pytest.fixture
def write(project):
    (project.folder / "function.py").write_text(FUNCTION)
    search = {"task": "function.py:train", "objective": {"metric": "x", "mode": "max"}, "search": {"method": "queue"}}
    return lambda **changes: project.write(search, **changes)


def test_a_trial_has_one_value_for_each_place_that_any_trial_sets(project, write):
    branches = [{"allocate|kind": "a", "allocate|beta": [1]}, {"allocate|kind": "b"}]
    write(
        base={"x": 0, "wd": 0, "kind": "a", "beta": 7},
        space={"allocate|x": [1], "nested|choice": {"choice": branches}},
        runs=[{"allocate|/x": 2**53 + 1, "allocate|wd": 3}],
        search={"method": "grid"},
    ).inline()
    site = Site(str(project.run))
    shown = parts(site.run("project"))
    keys = shown["layout"]["keys"]
    assert sorted(keys) == ["beta", "kind", "wd", "x"]
    assert [dict(zip(keys, shown[f"trial/{number}"]["values"], strict=True)) for number in range(3)] == [
        {"x": "9007199254740993", "wd": 3, "kind": "a", "beta": 7},
        {"x": 1, "wd": 0, "kind": "a", "beta": 1},
        {"x": 1, "wd": 0, "kind": "b", "beta": None},
    ]
    assert dict(shown["layout"]["space"])["kind"] == "a, b"
    assert "the base's value" in shown["layout"]["empty_key"]

    def cells(*mask):
        return {row["number"]: row["wd"] for row in csv.DictReader(io.StringIO(site.csv("project", *mask)))}

    assert (cells(), cells(0b101), cells(0)) == ({"0": "3", "1": "0", "2": "0"}, {"0": "3", "2": "0"}, {})


def test_search_files_logs_and_databases_are_not_compared_as_code(project, write):
    write(runs=runs_of({"x": 1}))
    shutil.copy(project.file, project.folder / "other.yaml")
    first = project.inline(("name", "first"))
    project.file = project.folder / "other.yaml"
    (project.folder / "function.py").write_text(f"{FUNCTION}# later\n")
    (project.folder / "prompt.txt").write_text("Be brief.\n")
    others = {"mlflow.db": b"", "mlruns/0/meta.yaml": b"name: a", "model.bin": b"\0\xff", "nohup.out": b"epoch 1"}
    for name, content in others.items():
        (project.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (project.folder / name).write_bytes(content)
    compared = compare([first, project.inline(("name", "second"))])
    assert ([file.path for file in compared.code], compared.other_files) == (["function.py", "prompt.txt"], [*others])
    assert f"are not code: {', '.join(others)}." in "\n".join(comparison_lines(compared))
    assert "the best trial's value" in parts(Site(str(first.store)).run("first"))["layout"]["empty_key"]


def test_a_feed_that_follows_every_event_holds_what_a_new_one_would(project, write):
    (project.folder / "function.py").write_text(SHIFTING)
    objective = {"also": [{"metric": "size", "mode": "min"}]}
    search = {"method": "random", "trials": 6, "confirm": {"top": 2, "seeds": 2}}
    runs = runs_of({"x": 0.1}, {"x": 0.6}, {"x": 0.9, "y": 1})
    write(base={"x": 0, "y": 0}, space=unit_space("x"), runs=runs, objective=objective, search=search).inline()
    ledger = project.run / "ledger/000001.jsonl"
    lines = ledger.read_text().splitlines(keepends=True)
    ledger.write_text("")
    run, feed = Run(project.run), Feed()
    for line in lines:
        with ledger.open("a") as file:
            file.write(line)
        run.refresh()
        feed.update(run_parts(RunView(run)))
        assert parts(feed.since("")) == json.loads(json.dumps(built(run_parts(RunView(run)))))
    assert run.state.confirmation and run.state.returns_other_scores


def test_the_analysis_of_a_live_run_rests_until_the_search_ends(project, write, monkeypatch):
    lock = acquire_lock(write(runs=runs_of({"x": 1})).inline().store, print)
    builds = itertools.count()
    monkeypatch.setattr("tuner.views.web.site.analysis_parts", lambda view: {"build": next(builds)})
    monkeypatch.setattr("tuner.views.web.site.ANALYSIS_REST_FACTOR", 10**12)
    site = Site(str(project.run))
    assert [parts(site.analysis("project"))["build"] for _ in range(3)] == [0, 1, 1]
    lock.release()
    write(runs=runs_of({"x": 1}, {"x": 2})).inline()
    site.run("project")
    assert parts(site.analysis("project"))["build"] == 2


def test_a_stopped_search_is_not_shown_as_completed(project, write):
    writer = LedgerWriter(write(runs=runs_of({"x": 1})).inline().reader)
    writer.append(SearchEnded(state=SearchState.COMPLETED, reason="was stopped by `tuner stop`"))
    writer.close()
    site = Site(str(project.run))
    for row in (parts(site.runs())["run/project"], parts(site.comparison(["project", "project"]))["run/0"]):
        assert (row["state"], row["progress"]) == ("stopped", None)
    assert parts(site.run("project"))["summary"]["state"] == "stopped"


def test_runs_are_found_and_those_that_cannot_be_shown_have_a_cause(project, write, monkeypatch):
    write(runs=runs_of({"x": 1})).inline()
    runs = project.run.parent
    outside = shutil.copytree(project.run, project.folder / "outside")
    (runs / "linked").symlink_to(outside)
    (runs / "latest").symlink_to(project.run)
    (shutil.copytree(project.run, runs / "leaking") / "requests").symlink_to(outside)
    shutil.rmtree(shutil.copytree(project.run, runs / "lost") / "ledger")
    monkeypatch.chdir(project.folder)
    assert default_folder() == "runs"

    site = Site("runs")
    rows = parts(site.runs())
    for name in ("linked", "leaking"):
        assert (rows[f"run/{name}"]["state"], rows[f"run/{name}"]["bytes"]) == ("damaged", 0)
        assert "leads out of the served folder" in rows[f"run/{name}"]["reason"]
        with pytest.raises(InputError, match="leads out of the served folder"):
            site.store(name)  # which every page and all steering ask first
    assert (rows["run/latest"]["score"], rows["run/latest"]["damage"]) == (1, [])
    assert "the ledger is lost" in rows["run/lost"]["reason"]
    assert parts(Site("runs/linked").runs())["run/linked"]["score"] == 1

    monkeypatch.chdir(runs)
    assert "project" in RunList(default_folder()).stores()
