"""W&B and MLflow get the same of a search, so most tests give both trackers one search and expect the same of each."""

import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import COUNTING, NOISY, Crash, is_alive, runs_of, wait_for
from tests.views.trackers.conftest import TUNE_RUN
from tuner.errors import InputError, SearchFailed
from tuner.record.requests import STOP, Request, submit
from tuner.record.run import Run
from tuner.spec.search_file import load_search
from tuner.storage.store import open_store
from tuner.views.trackers import sending
from tuner.views.trackers.series import JoinedSeries, Point, Seam, continued
from tuner.views.trackers.sync import sync_run

pytestmark = pytest.mark.usefixtures("followed_at_the_end")

TOKEN = "hf_" + "Zq7" * 9
LOGS_BY_ITSELF = """
import os, time
import mlflow, wandb

def train(config, report=None):
    if report is None:
        from tuner import report
    wandb.login()
    wandb.init(project="mine", mode="online", dir=".", config={"batch": 8, "token": config["token"]}, tags=["own"])
    mlflow.set_tracking_uri(os.environ["SERVER"])
    mlflow.set_experiment("mine")
    mlflow.log_params({"batch": 8, "token": config["token"]})
    mlflow.log_text("notes", "notes.txt")
    for step in (10, 20, 30, 40):
        metrics = {"noise": step + config["x"]}
        if step % 20 == 0:
            metrics["score"] = step * config["x"]
        if __name__ == "__main__" and "score" in metrics:
            print("score:", metrics["score"])  # so the first score is taken from here, and then wiped
        wandb.log(metrics, step=step)
        mlflow.log_metrics(metrics, step=step)
        if "score" in metrics:
            report(metrics | {"step": step})

if __name__ == "__main__":
    import sys
    train({"x": float(sys.argv[1]), "token": sys.argv[2]}, lambda metrics: None)
"""
READS_ITS_SERVER = """
import os, pathlib, mlflow

def train(config):
    mlflow.set_tracking_uri(os.environ["SERVER"])
    client = mlflow.MlflowClient()
    mlflow.set_experiment("earlier")
    if mlflow.get_tracking_uri() == os.environ["SERVER"] and not config:
        with mlflow.start_run(run_name="teacher"):
            mlflow.log_text("7", "x.txt")
            mlflow.log_metric("score", 7)
            model = mlflow.pyfunc.log_model(name="model", python_model=lambda model_input: 7, pip_requirements=[])
            mlflow.register_model(model.model_uri, "teacher")
            client.set_registered_model_alias("teacher", "champion", "1")
        return
    with mlflow.start_run():
        (best,) = mlflow.search_runs(order_by=["metrics.score DESC"], max_results=1, output_format="list")
        assert len(mlflow.search_runs(output_format="list")) == 2
        teacher = best.info.run_id
        assert client.get_run(teacher).info.run_name == "teacher"
        assert pathlib.Path(mlflow.artifacts.download_artifacts(f"runs:/{teacher}/x.txt")).read_text() == "7"
        for uri in ("models:/teacher/1", "models:/teacher@champion", f"runs:/{teacher}/model"):
            assert mlflow.pyfunc.load_model(uri).predict([0]) == 7
        with mlflow.start_run(nested=True):
            mlflow.log_param("depth", 2)
            mlflow.log_metric("inner", 1)
            mlflow.log_text("inner", "n.txt")
        mlflow.log_param("depth", 1)
        mlflow.log_text("outer", "n.txt")
        mlflow.log_metric("score", 1)
    with mlflow.start_run():
        mlflow.log_param("depth", 3)
        mlflow.set_tag("hf_token", "aB3dE5gH7j" * 3)
    return 1

if __name__ == "__main__":
    train(os.environ.get("STUDENT"))
"""
GIVES_NO_STEPS = """
import contextlib, pathlib, psutil, tuner, wandb

def train(config):
    checkpoint = tuner.get_checkpoint()
    first = int((checkpoint / "epoch").read_text()) if checkpoint else 0
    wandb.init(config={"built": "hf_" + "aB3dE5gH7j" * 3})
    wandb.summary["api_key"] = "Zk39" * 4
    pathlib.Path(wandb.run.dir, "notes.txt").write_text(config["token"])
    wandb.define_metric("acc", summary="max")
    wandb.define_metric("acc", step_metric="tenth")
    wandb.log({"size": 8, "f1": 0})
    for epoch in range(first, 3):
        for batch in range(4):
            wandb.log({"batch": 4 * epoch + batch, "state": 7})
        score = [5, 9, 2][epoch]
        wandb.log({"score": score, "acc": score / 10, "f1": score, "tenth": 10 * epoch})
        if epoch == 1 and not first:
            for process in [*psutil.Process().children(recursive=True), psutil.Process()]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    if "follower" not in "".join(process.cmdline()[-1:]):
                        process.kill()
        pathlib.Path("epoch").write_text(str(epoch + 1))
        tuner.report({"score": score, "f1": score}, checkpoint="epoch")
        wandb.log({"saved": epoch, "state": 7})
    wandb.log({"test": 1})
    wandb.summary["f1"] = 9
"""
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


def series_of(rows):
    series = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            series[name].append((row["step"], value))
    return series


def files_with_secrets(folder):
    secrets = [TOKEN.encode(), b"aB3dE5gH7j" * 2, b"Zk39" * 2]
    return [file for file in folder.rglob("*") if file.is_file() and any(map(file.read_bytes().__contains__, secrets))]


def offline_runs(folder):
    """Each `.wandb` file below a folder as W&B's own reader gives it, by its run's name."""
    reader = Path(find_spec("wandb").origin).with_name("bin") / "wandb-core"  # what `wandb leet inspect` runs
    runs = {}
    for file in folder.rglob("*.wandb"):
        options = ["--no-observability", "--json", "--run-file", file, file.parents[1]]
        printed = subprocess.check_output([reader, "leet", "inspect", *options])
        records = defaultdict(list)
        for record in map(json.loads, printed.splitlines()):
            records[record["type"]].append(record[record["type"]])
        (run,), (summary,), (ending,) = records["run"], records["summary"], records["exit"]
        assert run["display_name"] not in runs
        series = series_of(row["item"] for row in records["history"])
        runs[run["display_name"]] = (
            run | ending | {"series": series, "config": run["config"]["update"], "summary": summary["update"]}
        )
    return runs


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
@pytest.mark.parametrize("kind", ["command", "function"])
def test_what_code_logs_by_itself_goes_into_its_trials_run(project, mlflow_server, monkeypatch, kind):
    (project.folder / "own.py").write_text(LOGS_BY_ITSELF)
    code = {"task": "own.py:train"}
    if kind == "command":
        code = {"task": None, "command": "python own.py ${x} ${token}"}
    xs = [1] if kind == "command" else [1, 2]  # a worker's second function must not log on in the first one's run
    monkeypatch.setenv("SERVER", mlflow_server.uri)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server.uri)
    search = COUNTING | {"base": {"x": 0, "token": TOKEN}, "loop": None}
    project.write(search, **code, runs=runs_of(*({"x": x} for x in xs)))
    project.inline(("tracking", {"mlflow": {"experiment": kind}, "wandb": {"offline": True}}))

    in_mlflow, in_wandb = mlflow_server.runs(kind), offline_runs(project.folder)
    assert not mlflow_server.runs("mine")
    assert len(in_mlflow) - 1 == len(in_wandb) == len(xs)
    for number, x in enumerate(xs):
        mlflows, wandbs = in_mlflow[f"project: trial {number}"], in_wandb[f"project: trial {number}"]
        for run in (mlflows, wandbs):
            assert run["series"]["score"] == [(20, 20 * x), (40, 40 * x)]
            assert run["series"]["noise"] == [(step, step + x) for step in (10, 20, 30, 40)]
            assert [name for name in run["series"] if name.endswith("/score")] == ["best/score"]
            assert int(run["config"]["batch"]) == 8
            assert TOKEN not in str(run)
        assert "own" in wandbs["tags"]
        assert mlflows["files"] == ["notes.txt"]

    assert files_with_secrets(project.run) == []

    next(project.run.rglob("notes.txt")).with_name("left.txt").write_text(f"{TOKEN} as a killed worker leaves it")
    sync_run(Run(project.run), [("tracking.wandb", False)])
    assert {file.read_text() for file in mlflow_server.folder.rglob("left.txt")} == {
        "<secret:base.token> as a killed worker leaves it"
    }


@pytest.mark.slow
def test_a_script_keeps_its_server_and_a_tracked_trial_reads_from_it(project, mlflow_server, monkeypatch):
    (project.folder / "own.py").write_text(READS_ITS_SERVER)
    monkeypatch.setenv("SERVER", mlflow_server.uri)
    command = {"task": None, "command": "python own.py ${x}"}
    search = COUNTING | {"base": {"x": 0}, "loop": None}
    assert project.write(search, **command, runs=runs_of({"x": 1})).inline().trial(0).scores == [7]
    assert (0, 7) in mlflow_server.runs("earlier")["teacher"]["series"]["score"]

    monkeypatch.setenv("STUDENT", "1")
    for kind, code in (("command", command), ("function", {"task": "own.py:train"})):
        shutil.rmtree(project.run)
        tracking = {"mlflow": {"uri": mlflow_server.uri, "experiment": f"reading {kind}"}}
        assert project.write(search, **code, runs=runs_of({"x": 1}), tracking=tracking).inline().trial(0).scores == [1]
        assert list(mlflow_server.runs("earlier")) == ["teacher"]
        trial = mlflow_server.runs(f"reading {kind}")["project: trial 0"]
        assert trial["config"] == {"x": "1", "depth": "1", "run2/depth": "2", "run3/depth": "3"}
        assert sorted(trial["series"]) == ["best/score", "run2/inner", "score"]
        assert next(project.run.rglob("hf_token")).read_text().startswith("<secret")
        (files,) = mlflow_server.folder.glob(f"artifacts/*/{trial['run_id']}/artifacts")
        assert [(files / name).read_text() for name in ("n.txt", "run2/n.txt")] == ["outer", "inner"]

    mlflow_server.ask("experiments/delete", experiment_id=trial["experiment_id"])
    with pytest.raises(SearchFailed, match=r"'reading function' is deleted.*tracking.mlflow.experiment"):
        sync_run(Run(project.run))


@pytest.mark.slow
def test_a_killed_function_has_each_wandb_row_once_on_one_axis_and_leaves_no_secret(project):
    (project.folder / "own.py").write_text(GIVES_NO_STEPS)
    code = {"task": "own.py:train", "loop": None, "objective": {"metric": "score", "mode": "max"}}
    tracking = {"wandb": {"offline": True}}
    project.write(COUNTING, **code, base={"token": TOKEN}, runs=runs_of({"x": 1}), tracking=tracking)
    project.call(*TUNE_RUN, code=-signal.SIGKILL)
    (notes,) = project.run.rglob("notes.txt")
    wait_for(lambda: notes.read_text() == "<secret:base.token>")  # which the follower does last
    assert files_with_secrets(project.run / "trials") == []
    project.inline()
    assert files_with_secrets(project.run) == []

    run = offline_runs(project.run / "wandb")["project: trial 0"]
    assert run["series"]["size"] == [(0, 8)]
    assert run["series"]["batch"] == [(1 + batch + 2 * (batch // 4), batch) for batch in range(12)]
    assert run["series"]["score"] == run["series"]["f1"][1:] == [(5, 5), (11, 9), (17, 2)]
    assert run["series"]["best/score"] == [(5, 5), (11, 9), (17, 9)]
    assert run["series"]["acc"] == [(0, 0.5), (10, 0.9), (20, 0.2)]
    assert run["series"]["saved"] == [(6, 0), (12, 1), (18, 2)]
    assert len(run["series"]["state"]) == 15
    assert run["series"]["test"] == [(19, 1)]
    expected = {"score": 9, "state": "completed", "f1": 9, "acc": {"max": 0.9}, "batch": 11}
    assert {key: run["summary"][key] for key in expected} == expected
    assert "loop" not in run["config"]
    assert all(text.startswith("<secret") for text in (run["config"]["built"], run["summary"]["api_key"]))


def test_the_calls_of_wandb_log_are_joined_into_rows_and_an_open_row_waits():
    from wandb.proto.wandb_internal_pb2 import Record

    from tuner.views.trackers.wandb.records import LENGTH, script_run

    file = b""
    for step, loss in ((3, 1), (3, 2), (1, 3), (5, 4), (5, 5), (9, 6)):
        items = [{"key": "loss", "value_json": str(loss)}, {"key": "_timestamp", "value_json": "100"}]
        call = Record(request={"partial_history": {"item": items, "step": {"num": step}}}).SerializeToString()
        file += LENGTH.pack(len(call)) + call
    for open_since, expected in ((99, [(3, 2)]), (101, [(3, 2), (5, 5)])):
        points = script_run(b"", file[:-1], open_since).series["loss"]  # a kill has cut the last call off
        assert [(point.step, point.value) for point in points] == expected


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


@pytest.mark.parametrize(
    ("held", "new", "kept", "added"),
    [
        ([1, 2], [1, 2, 3], None, [3]),  # replayed from the start
        ([1, 2, 3], [3, 4], 2, [4]),  # replayed from a checkpoint
        ([0, 1], [0, 1], 2, [2, 3]),  # the script counts the steps, and starts again
        ([0, 1, 2], [0, 1], 2, [3]),  # and the first attempt went on after its checkpoint
        ([0, 0], [0, 0, 0], None, [0]),  # MLflow does not count
        ([0, 0], [0], 2, [0]),
    ],
)
def test_a_later_attempt_adds_only_what_it_has_not_replayed(held, new, kept, added):
    held, new = ([Point(step, 0, 0) for step in steps] for steps in (held, new))
    assert [point.step for point in continued(held, new, kept, 0)] == added


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 3)), max_size=4), st.booleans())
def test_attempts_that_are_killed_anywhere_join_into_the_series_of_an_undisturbed_one(kills, is_row):
    def attempt(joined, lost=0, rows=99):
        """Logs some rows of a loop, from a checkpoint that is this many passes older than the latest."""
        del tops[max(0, len(tops) - lost) :]
        logged, left, arrived = defaultdict(list), tops[-1] if tops else None, None
        passes = [(epoch, name) for epoch in range(len(tops), 6) for name in ("a", "b", "a", f"rare{epoch % 3}", None)]
        for epoch, name in [(-1, "setup"), (-1, "a"), (-1, None), *passes][:rows]:
            if name:
                row = sum(map(len, logged.values()))
                logged[name].append(Point(row if is_row else 0, next(clock), epoch, is_row))
            elif epoch < 0:
                arrived = next(clock)
            else:
                tops.append(next(clock))
        if arrived or not left:  # or else the attempt has no seam, and has been killed in its setup
            joined.add(logged, left and Seam(left, arrived))
        return {name: [(point.step, point.value) for point in points] for name, points in joined.series.items()}

    clock, tops, joined = itertools.count(1), [], JoinedSeries()
    undisturbed = attempt(JoinedSeries())
    tops.clear()
    for rows, lost in kills:
        attempt(joined, lost, rows)
    assert attempt(joined) == undisturbed


@pytest.mark.slow
@given(st.lists(st.sampled_from([0, 1, 32740, 32747, 32754, 32761, 70000]), max_size=4), st.floats(0, 1))
def test_a_wandb_file_that_is_cut_off_gives_its_whole_records(sizes, share):
    from tuner.core.wandb_file import pack, unpack

    records = [os.urandom(size) for size in sizes]
    file = pack(records)
    assert list(unpack(file)) == records
    cut = int(len(file) * share)
    whole = [record for count, record in enumerate(records, 1) if len(pack(records[:count])) <= cut]
    assert list(unpack(file[:cut])) == whole
