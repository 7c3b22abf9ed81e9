"""Code that logs to W&B or MLflow by itself."""

import shutil
import signal

import pytest

from tests.support import COUNTING, runs_of, wait_for
from tests.views.trackers.conftest import TUNE_RUN
from tests.views.trackers.reading import TOKEN, files_with_secrets, offline_runs
from tuner.errors import SearchFailed
from tuner.record.run import Run
from tuner.spec.settings.blocks import Wandb
from tuner.storage.uris import joined
from tuner.views.trackers.sync import sync_run
from tuner.views.trackers.wandb.tracker import WandbTracker

pytestmark = pytest.mark.usefixtures("followed_at_the_end")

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
REPORTS_TWO_NUMBERS = """
import tuner

def train(config):
    tuner.report({"score": 1, "loss": 2})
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "trainer", "objective"),
    [
        ("lightning", {"max_epochs": 2, "val_check_interval": 2}, {"metric": "score", "mode": "max"}),
        ("transformers", {"num_train_epochs": 2, "eval_strategy": "steps", "eval_steps": 2}, {"metric": "eval_loss"}),
    ],
)
def test_a_resume_under_a_callback_repeats_no_row(project, library, trainer, objective):
    search = {"task": f"frameworks.py:with_{library}", "objective": {"mode": "min"} | objective}
    base = {"validates": True, "trainer": trainer, "logs": "own"}
    (project.folder / "own.py").write_text("import wandb\n\ndef log(row):\n    (wandb.run or wandb.init()).log(row)\n")
    project.write(search, base=base, search={"method": "grid"}, tracking={"wandb": {"offline": True}})
    for reports in (1, 2):  # within an epoch, and at its end
        assert project.crash_inline(
            lambda event, n=reports: event["event"] == "checkpoint" and event["at"]["epochs"] == n
        )
    project.inline()
    series = offline_runs(project.run / "wandb")["project: trial 0"]["series"]
    assert (series["size"], series["started"]) == ([(0, 2)], [(1, 1)])
    assert [value for _, value in series["update"]] == list(range(8))
    if library == "lightning":
        assert series["pass_"] == [(2, 0), (7, 1)]
    assert series["update"][-1] == (11 if library == "lightning" else 9, 7)


def test_on_an_object_store_a_running_trial_sends_only_its_scores_since_its_logs_come_later(project, s3, monkeypatch):
    def names_to_send(location):
        prepared = []
        tracker = WandbTracker(Run(location), Wandb(offline=True).model_dump())
        monkeypatch.setattr(tracker, "prepare", prepared.append)
        tracker.catch_up(is_last=False)
        return sorted(prepared[0].series)

    (project.folder / "own.py").write_text(REPORTS_TWO_NUMBERS)
    project.write(COUNTING, task="own.py:train", loop=None, runs=runs_of({"x": 1}), storage=s3)
    assert project.crash_inline(lambda event: event["event"] == "evaluation")
    assert names_to_send(joined(s3, "project")) == ["best/score", "score"]
    project.inline()
    assert names_to_send(joined(s3, "project")) == ["best/score", "loss", "score"]
