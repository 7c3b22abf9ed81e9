import json
import shutil
from pathlib import Path

import pytest

from tests.support import COUNTING, runs_of, wait_for
from tuner.core.files import MediaFile
from tuner.record.events import FinalEvaluated
from tuner.record.ledger.segments import LedgerWriter
from tuner.record.run import Run
from tuner.storage.store import open_store
from tuner.views.report.render import render_report

FIXTURES = Path(__file__).parents[2] / "fixtures"
READS = ["/", *(f"/api/{name}" for name in ("plotly.js", "runs", "run", "analysis", "trial", "log", "csv"))]


@pytest.fixture
def run(project):
    return project.write(COUNTING, runs=runs_of({"x": 1}, {"x": 2})).inline()


def record(run, event):
    writer = LedgerWriter(Run(run).reader)
    writer.append(event)
    writer.close()


def test_everything_needs_the_token(project, run, serve):
    served = serve(project.run.parent)
    for path in READS:
        assert served.ask(path, run="project", trial=0, offset=0)[0] == 200
    for token in ("", served.token[:-1], "é"):
        for path in [*READS, "/nothing"]:
            assert served.ask(path, run="project", trial=0, offset=0, token=token)[0] == 403
        assert served.ask("/api/add", run="project", data=b"value=x=3", token=token)[0] == 403
    assert not (project.run / "requests").exists()


def test_steering_is_refused_from_another_site_and_under_another_name(project, run, serve):
    served = serve(project.run, ["Hub.example"])

    def add(**headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return served.ask("/api/add", run="project", data=b"value=x=3", headers=headers)[0]

    assert add(Origin="http://other.example") == add(Origin="null") == add(Origin="http://127.0.0.1:9") == 403
    assert add(Sec_Fetch_Site="cross-site") == add(Sec_Fetch_Site="same-site") == 403
    assert add(Host="other.example", Origin="http://other.example", Sec_Fetch_Site="same-origin") == 403
    assert add(Host="127.0.0.1.other.example") == add(Host="[") == 403
    assert served.ask("/api/add", run="project", value="x=3")[0] == 405
    assert not (project.run / "requests").exists()

    assert add(Origin=served.root) == 200
    assert add(Host="localhost:9000", Origin="http://localhost:9000") == 200  # through a tunnel
    assert add(Host="hub.example", Origin="https://hub.example") == 200
    assert len(list((project.run / "requests").iterdir())) == 3


def test_no_path_leads_outside_the_served_runs(project, run, serve):
    outside = shutil.copytree(project.run, project.folder / "outside")
    private = project.folder / "private.txt"
    private.write_text("not for the page\n")
    log = project.run / "trials/0001/output.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    log.unlink(missing_ok=True)
    log.symlink_to(private)
    (project.run / "own.txt").write_text("its own")
    paths = {"up": "../../private.txt", "absolute": str(private), "link": "trials/0001/output.log", "own": "own.txt"}
    files = {name: MediaFile("text", path) for name, path in paths.items()}
    record(run, FinalEvaluated(trial=1, repeat=0, metrics={}, files=files))

    served = serve(project.run.parent)
    for name in ("../outside", str(outside), "project/../../outside", "..", ""):
        assert served.ask("/api/run", run=name)[0] == served.ask("/api/log", run=name, trial=0, offset=0)[0] == 400
    assert served.ask("/api/log", run="project", trial="../../..", offset=0)[0] == 400
    assert served.ask("/api/log", run="project", trial=1, offset=0)[0] == 400
    assert served.ask("/project/run.json")[0] == served.ask("/api/../../private.txt")[0] == 404
    parts = served.feed("trial", run="project", trial=1)["parts"]
    assert [part["source"] for name, part in parts.items() if name.startswith("figure/")] == ["its own"]
    assert b"not for the page" not in render_report(Run(run))


def test_an_update_holds_only_the_trials_that_changed(project, run, serve):
    served = serve(project.run)
    first = served.feed("run", run="project")
    assert served.feed("run", run="project", since=first["cursor"])["parts"] == {}
    project.write(COUNTING, runs=runs_of({"x": 1}, {"x": 2}, {"x": 3})).inline()
    parts = wait_for(lambda: served.feed("run", run="project", since=first["cursor"])["parts"])
    assert [name for name in parts if name.startswith("trial/")] == ["trial/2"]
    assert parts["summary"]["winner"] == 2

    shutil.rmtree(project.run)  # and another search takes its name
    project.write(COUNTING, runs=runs_of({"x": 4})).inline()
    wait_for(lambda: served.feed("run", run="project")["parts"]["trial/0"]["values"] == [4])
    assert served.feed("run", run="project", since=first["cursor"])["parts"]["trial/1"] is None


@pytest.mark.slow
def test_runs_of_every_format_open_in_every_page(serve, tmp_path):
    for marker in FIXTURES.glob("format-*/runs/*/run.json"):
        shutil.copytree(marker.parent, tmp_path / f"{marker.parents[2].name}-{marker.parent.name}")
    served = serve(tmp_path)
    rows = list(served.feed("runs")["parts"].values())
    assert len(rows) >= 6
    for row in rows:
        assert served.feed("run", run=row["name"])["parts"][f"trial/{row['winner']}"]["score"] == row["score"]
        assert "advice" in served.feed("analysis", run=row["name"])["parts"]
        assert served.feed("trial", run=row["name"], trial=row["winner"])["parts"]["details"]["curves"]
    assert served.feed("comparison", *(("run", row["name"]) for row in rows))["parts"]["settings"]


def test_runs_at_a_uri_are_served(project, run, serve, s3):
    store = open_store(s3)
    for path in run.store.sizes(""):
        if path != "lock":
            store.write(f"remote/{path}", run.store.read(path))
    store.write("remote/trials/0001/output-1-0.log", b"printed\n")
    served = serve(s3)
    assert served.feed("runs")["parts"]["run/remote"]["winner"] == 1
    assert served.feed("run", run="remote")["parts"]["trial/1"]["values"] == [2]
    assert "printed\n" in served.feed("log", run="remote", trial=1, offset=0)["text"]
    assert "saved" in json.loads(served.ask("/api/add", run="remote", data=b"value=x=3")[1])["message"]
