"""W&B and MLflow get the same of a search, so most tests give both trackers one search and expect the same of each."""

import json
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support import COUNTING, NOISY, Crash, is_alive, runs_of, wait_for
from tests.views.trackers.conftest import TUNE_RUN
from tests.views.trackers.reading import files_with_secrets, offline_runs, series_of
from tuner.errors import InputError, SearchFailed
from tuner.record.requests import STOP, Request, submit
from tuner.record.run import Run
from tuner.spec.search_file import load_search
from tuner.storage.store import open_store
from tuner.views.trackers import sending
from tuner.views.trackers.sync import sync_run

pytestmark = pytest.mark.usefixtures("followed_at_the_end")

FAILS_AT_FIRST = """
import json, os, mlflow, tuner

def train(config):
    for step, score in enumerate(json.loads(os.environ["SCORES"]), 1):
        mlflow.log_metric("own", score, step=step)
        tuner.report({"score": score})
    assert score != 3
"""
RETURNS = """
import time, tuner

def train(config):
    tuner.report({"score": 1, "step": 10})
    while config["x"] == "endless":
        time.sleep(0.05)
        tuner.report({"score": 1})
    return len(config["x"])
"""
WAITS = """
import os, time, tuner

def train(config):
    for step in (100, 200, 300, 400):
        tuner.report({"score": config["x"] * step, "acc@1": 0.5, "step": step})
        while step == 200 and not os.path.exists(os.environ["GO"]):
            time.sleep(0.05)
"""


@pytest.mark.slow
def test_a_run_without_trackers_is_synced_later_and_its_winner_can_change(project, mlflow_server, wandb_server):
    def sync():
        return sync_run(Run(project.run), [("tracking.mlflow.experiment", "later"), ("tracking.wandb.entity", "us")])

    def write(*rates, **changes):
        runs = runs_of(*({"lr": rate} for rate in rates))
        search = {"method": "queue", "trials": None}
        return project.write(NOISY, task="draws.py:Draws", space=None, search=search, runs=runs, **changes)

    write(1e-9).inline()
    write(1e-9, tracking={"mlflow": {"uri": mlflow_server.uri}})  # the run does not know of this
    wandb_server.refusal = lambda path: 400 if path.endswith("file_stream") else None
    with pytest.raises(SearchFailed, match=r"W&B lacks 1 trial(.|\n)*Sent 1 trial to MLflow"):
        sync()
    del wandb_server.refusal
    assert mlflow_server.runs("later")["project: trial 0"]["tags"]["best"] == "true"
    assert offline_runs(project.run)["project: trial 0"]["tags"] == ["best", "trial-0"]

    write(1e-9, 0.05).inline()
    write(1e-9, 0.05, tracking={"mlflow": {"uri": mlflow_server.uri}})
    assert sorted(sync().splitlines()) == ["Sent 2 trials to MLflow.", "Sent 2 trials to W&B."]
    assert sync().count("has all of this run already") == 2

    in_mlflow = mlflow_server.runs("later")
    in_wandb = {run["displayName"]: run for run in wandb_server.runs.values()}
    search = in_mlflow.pop("project")
    assert (search["status"], search["tags"]["best_trial"]) == ("FINISHED", "1")
    assert len(in_mlflow) == len(in_wandb) == 2
    for trial in Run(project.run).state.trials.values():
        mlflows, wandbs = in_mlflow[f"project: {trial.label}"], in_wandb[f"project: {trial.label}"]
        curve = [(evaluation.at.steps, evaluation.score) for evaluation in trial.repeats[0].evaluations]
        series = series_of(wandbs["rows"].values())
        assert mlflows["series"]["loss"] == series["loss"] == curve
        assert len(mlflows["series"]["train/loss"]) == len(series["train/loss"]) == 4
        assert float(mlflows["config"]["lr"]) == json.loads(wandbs["config"])["lr"]["value"] == trial.params["lr"]
        assert ("best" in mlflows["tags"]) == ("best" in wandbs["tags"]) == (trial.number == 1)
        assert (mlflows["status"], mlflows["tags"]["mlflow.parentRunId"]) == ("FINISHED", search["run_id"])
        assert (wandbs["complete"], wandbs["groupName"], wandbs["entity"]) == (True, "project", "us")
        pictures = [value["path"] for _, value in series["picture"]]
        assert len(pictures) == 4
        assert all(f"/upload/{path}" in wandb_server.uploads for path in pictures)
        assert all(Path(path).name in mlflows["files"] for path in pictures)


@pytest.mark.slow
def test_each_point_is_there_once_after_the_follower_and_the_driver_are_killed_and_the_server_is_down(
    project, mlflow_server, monkeypatch, caplog
):
    def scores():
        return mlflow_server.runs("kills").get("project: trial 0", {"series": {}})["series"].get("score")

    def follower():
        for child in psutil.Process(driver.pid).children():
            with suppress(psutil.NoSuchProcess):  # which a zombie is too
                if "follower" in "".join(child.cmdline()[-1:]):
                    return child
        return None

    (project.folder / "waits.py").write_text(WAITS)
    password = "Xk29vLq81mmZ"
    uri = mlflow_server.uri.replace("//", f"//me:{password}@")
    tracking = {"mlflow": {"uri": uri, "experiment": "kills"}, "wandb": {"offline": True}}
    project.write(COUNTING, task="waits.py:train", loop=None, runs=runs_of({"x": 1}, {"x": 2}), tracking=tracking)
    monkeypatch.setenv("GO", str(project.folder / "go"))
    driver = project.start(*TUNE_RUN)
    project.wait_for_scores(2)
    first = wait_for(follower)
    first.kill()
    second = wait_for(lambda: (found := follower()) != first and found)
    wait_for(lambda: scores() == [(100, 100), (200, 200)] and offline_runs(project.run / "wandb"))
    assert {run["status"] for run in mlflow_server.runs("kills").values()} == {"RUNNING"}
    assert offline_runs(project.run / "wandb")["project: trial 0"]["not_complete"]
    driver.kill()
    project.finish(driver, -signal.SIGKILL)
    wait_for(lambda: not is_alive(second))

    mlflow_server.fail(503)
    (project.folder / "go").touch()
    project.inline()
    warned = caplog.text
    assert warned.count("MLflow cannot be reached") == 1
    mlflow_server.fail(None)
    with pytest.raises(SearchFailed, match=r"^W&B has no API key.*\nSent 2 trials to MLflow"):
        sync_run(Run(project.run))

    in_mlflow, in_wandb = mlflow_server.runs("kills"), offline_runs(project.run)
    assert sorted(in_mlflow) == ["project", *sorted(in_wandb)] == ["project", "project: trial 0", "project: trial 1"]
    for name, x in (("project: trial 0", 1), ("project: trial 1", 2)):
        curve = [(step, x * step) for step in (100, 200, 300, 400)]
        assert in_mlflow[name]["series"]["score"] == in_wandb[name]["series"]["score"] == curve
        assert len(in_mlflow[name]["series"]["acc_1"]) == len(in_wandb[name]["series"]["acc@1"]) == 4
        assert in_mlflow[name]["tags"]["state"] == in_wandb[name]["summary"]["state"] == "completed"
    assert password not in warned
    assert not any(password.encode() in file.read_bytes() for file in project.run.rglob("*") if file.is_file())


@pytest.mark.slow
def test_a_trial_that_starts_again_shows_its_latest_training_and_a_silent_server_is_given_up_on(
    project, mlflow_server, monkeypatch
):
    def crash_at_five(event):
        if event.get("score") == 5:
            raise Crash

    (project.folder / "own.py").write_text(FAILS_AT_FIRST)
    tracking = {"mlflow": {"uri": mlflow_server.uri, "experiment": "retried"}, "wandb": {"offline": True}}
    project.write(COUNTING, task="own.py:train", loop=None, runs=runs_of({"x": 1}), tracking=tracking)
    monkeypatch.setenv("SCORES", "[1, 2, 3]")
    with suppress(SearchFailed):
        project.inline()
    before = mlflow_server.runs("retried")["project: trial 0"]
    assert (before["status"], before["tags"]["state"]) == ("FAILED", "failed")

    # A retry wipes the scores before it starts. After a kill, they are wiped once they turn out to differ.
    monkeypatch.setenv("SCORES", "[4, 5]")
    with pytest.raises(Crash):
        project.inline(retry_failed=True, spy=crash_at_five)
    # A kill would also leave a secret there, in a folder that is about to be set aside.
    next(project.run.glob("trials/*/files/mlruns/*/*/params")).joinpath("api_key").write_text("Zk39" * 4)
    monkeypatch.setenv("SCORES", "[6]")
    project.inline()
    assert files_with_secrets(project.run) == []
    after, in_wandb = mlflow_server.runs("retried")["project: trial 0"], offline_runs(project.run)["project: trial 0"]
    assert after["status"] == "FINISHED"
    assert "traceback" in before["tags"] and "traceback" not in after["tags"]
    for name in ("score", "best/score", "own"):
        assert [after["latest"][prefix + name] for prefix in ("earlier1/", "earlier2/", "")] == [3, 5, 6]
        assert after["series"][name] == [(1, 6)]
    assert in_wandb["series"]["retry2/best/score"] == [(1, 6)]
    assert (in_wandb["summary"]["best/score"], in_wandb["summary"]["earlier1/best/score"]) == (6, 3)

    monkeypatch.setattr(sending, "ANSWER_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(SearchFailed, match="no answer from"):
        sync_run(Run(project.run), [("tracking.mlflow.uri", f"http://127.0.0.1:{silent.getsockname()[1]}")])


@pytest.mark.slow
def test_a_returned_score_is_no_further_step_a_tuned_list_is_one_parameter_and_a_stop_kills(project, mlflow_server):
    def stop_in_the_third_trial(event):
        if event["trial"] == 2 and not (project.run / "requests").exists():
            submit(open_store(project.run), Request(STOP))

    (project.folder / "own.py").write_text(RETURNS)
    runs = runs_of({"x": {"value": [1, 2]}}, {"x": "a"}, {"x": "endless"})
    run = project.write(COUNTING, task="own.py:train", loop=None, runs=runs).inline(spy=stop_in_the_third_trial)
    sync_run(run, [("tracking.mlflow", {"uri": mlflow_server.uri, "experiment": "returned"})])
    in_mlflow = mlflow_server.runs("returned")
    trials = [in_mlflow[f"project: trial {number}"] for number in (0, 1)]
    assert [trial["config"]["x"] for trial in trials] == ["[1, 2]", "a"]
    assert [trial["series"]["score"] for trial in trials] == [[(10, 1), (10, 2)], [(10, 1)]]
    assert in_mlflow["project"]["status"] == "KILLED"


@pytest.mark.slow
def test_an_error_of_the_server_at_any_request_is_tried_again_and_doubles_nothing(project, mlflow_server):
    def synced(experiment):
        sync_run(run, [("tracking.mlflow", {"uri": mlflow_server.uri, "experiment": experiment})])
        count = mlflow_server.fail(None)
        runs = mlflow_server.runs(experiment)
        for found in runs.values():
            found["tags"].pop("mlflow.parentRunId", None)
        parts = ("status", "tags", "config", "series")
        return count, {name: [found[part] for part in parts] for name, found in runs.items()}

    run = project.write(COUNTING, runs=runs_of({"x": 1})).inline()
    mlflow_server.fail(None)
    count, undisturbed = synced("undisturbed")
    assert count > 8 and len(undisturbed["project: trial 0"][-1]["score"]) == 3
    for number in range(count):
        # The second error meets the next round, as that asks what the server has.
        mlflow_server.fail(500, numbers=[number, number + 3], is_done=True)
        assert synced(f"error at {number}")[1] == undisturbed


@pytest.mark.parametrize("package", ["wandb", "mlflow"])
def test_a_missing_package_is_named_as_the_file_is_read(project, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=rf"search.yaml:\d+.*tracking.{package}.*pip install 'tuner\[{package}\]'"):
        load_search(project.write(runs=runs_of({"x": 1}), tracking={package: True}).file)


def test_sync_refuses_other_keys_and_names_a_wrong_one(project):
    run = project.write(COUNTING, runs=runs_of({"x": 1})).inline()
    for key, message in (("search.trials", "only keys under `tracking`"), ("tracking.mlflow.url", "uri")):
        with pytest.raises(InputError, match=message):
            sync_run(run, [(key, "x")])
