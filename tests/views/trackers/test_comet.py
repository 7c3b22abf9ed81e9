import json
import shutil
import zipfile
from collections import defaultdict

import pytest

from tests.support import NOISY, ROOT, runs_of, wait_for
from tests.views.trackers.comet_server import BREAKS, CometServer
from tests.views.trackers.conftest import TUNE_RUN
from tuner.record.run import Run

WAITS = """
import os, time, tuner

def train(config):
    for epoch in range(1, 5):
        tuner.report({"loss": config["lr"] / epoch})
        while epoch == 2 and not os.path.exists(os.environ["GO"]):
            time.sleep(0.05)
"""


@pytest.fixture
def server():
    started = CometServer()
    yield started
    started.stop()


@pytest.fixture
def tracked(project):
    comet = {"project": "tests", "notify": "trial", "upload_weights": True}
    return project.write(NOISY, task="draws.py:Draws", search={"trials": 2}, tracking={"comet": comet})


def experiments_in(run):
    found = defaultdict(list)
    for archive in sorted(run.glob("comet/*.zip")):
        with zipfile.ZipFile(archive) as zipped:
            key = json.loads(zipped.read("experiment.json"))["offline_id"]
            found[key] += [json.loads(line) for line in zipped.read("messages.json").splitlines()]
    return list(found.values())


def payloads(messages, kind):
    return [message["payload"][kind] for message in messages if message["payload"].get(kind)]


def sent_scores(server):
    by_experiment = defaultdict(list)
    for key, _, value in sorted(server.metrics("loss")):
        by_experiment[key].append(value)
    return sorted(by_experiment.values())


@pytest.mark.slow
def test_without_a_key_each_trial_is_one_offline_experiment(tracked, capsys):
    tracked.inline()
    assert capsys.readouterr().err.count("no API key") == 1
    experiments, trials = experiments_in(tracked.run), tracked.status()["trials"]
    assert len(experiments) == 2
    for messages, trial in zip(experiments, trials, strict=True):
        metrics = defaultdict(list)
        for metric in payloads(messages, "metric"):
            metrics[metric["metricName"]].append((metric["step"], metric["epoch"], metric["metricValue"]))
        assert metrics["loss"] == [(41 * epoch, epoch, score) for epoch, score in enumerate(trial["scores"], 1)]
        assert metrics["best/loss"][-1][2] == metrics["final/loss"][0][2] == trial["score"]
        assert len(metrics["train/loss"]) == 4
        logged = [message["payload"] for message in messages if message["type"] == "log_other"]
        others = {payload["key"]: payload["value"] for payload in logged}
        assert (others["Name"], others["trainable_parameters"], others["state"]) == (
            f"project: trial {trial['number']}",
            49,
            "completed",
        )
        params = {param["paramName"]: param["paramValue"] for param in payloads(messages, "param")}
        assert params["lr"] == trial["params"]["lr"]
        assert "visualization" in payloads(messages, "upload_type")
    assert sum("model-element" in payloads(messages, "upload_type") for messages in experiments) == 1


@pytest.mark.slow
def test_a_running_trial_is_a_running_experiment_with_its_events_own_times(tracked, server):
    (tracked.folder / "waits.py").write_text(WAITS)
    comet = {"project": "tests", "workspace": "ours", "notify": "trial"}
    tracked.write(NOISY, task="waits.py:train", search={"trials": 2, "concurrency": 1}, tracking={"comet": comet})
    others = {"COMET_PROJECT_NAME": "elsewhere", "COMET_WORKSPACE": "theirs", "GO": str(tracked.folder / "go")}
    process = tracked.start(*TUNE_RUN, env=server.environment | others)
    ((key, _, _), *_) = wait_for(lambda: server.metrics("loss"))
    wait_for(lambda: len(server.statuses().get(key, ())) > 1)  # a heartbeat, while the trial has no news
    assert all(server.statuses()[key]) and not any(body["endTimeMillis"] for body in server.bodies("start-end-time"))
    (tracked.folder / "go").touch()
    assert tracked.finish(process).stderr == ""

    trials = Run(tracked.run).state.trials.values()
    assert sent_scores(server) == sorted(trial.scores for trial in trials)
    assert [(told[-1], told == sorted(told, reverse=True)) for told in server.statuses().values()] == [
        (False, True)
    ] * 2
    assert not any(body["offline"] for body in server.bodies("status-report/update"))
    opened = [(body["projectName"], body["teamName"], body["offline"]) for body in server.bodies("add/run")]
    assert set(opened) == {("tests", "ours", False)}
    points = [point for batch in server.bodies("experiment/metric") for point in batch["values"]]
    assert sorted(point["timestamp"] for point in points if point["metricName"] == "loss") == [
        round(1000 * evaluation.time) for trial in trials for evaluation in trial.repeats[0].evaluations
    ]
    starts = [body["startTimeMillis"] for body in server.bodies("start-end-time") if body["startTimeMillis"]]
    assert starts == [round(1000 * trial.origin.time) for trial in trials]
    assert sorted(note["title"] for note in server.bodies("notification")) == [
        "project completed",
        "project: trial 0 completed",
        "project: trial 1 completed",
    ]
    assert len(list(tracked.run.glob("comet/*"))) == 2


@pytest.mark.slow
def test_training_goes_on_while_comet_stalls_and_a_later_sync_misses_nothing(tracked, server, monkeypatch, capsys):
    def sync(code=0):
        return tracked.call("tuner", "sync", tracked.run, env=server.environment, code=code)

    server.stalls_on = "/"
    loop = {"checkpoint_every": "9 steps"}
    tracked.write(NOISY, task="draws.py:Draws", search={"trials": 3}, loop=loop, tracking={"comet": False})
    tracked.crash_inline(lambda event: event["event"] == "log" and event["at"]["steps"] == 18)
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("SENDING_CONSTANTS", json.dumps({"ANSWER_SECONDS": 0.1}))
    tracked.inline(("tracking.comet", True))
    assert capsys.readouterr().err.count("Comet cannot be reached") == 1

    next(tracked.run.glob("comet/*.zip")).write_bytes(b"")
    server.stalls_on = None
    # Comet refuses the first trial's metrics and the second trial's parameters, which holds up nothing else. The
    # connection breaks after the first of several batches of the third trial's points.
    faults = {("experiment/metric", 1): 400, ("experiment/parameter", 2): 400, ("experiment/metric", 3): BREAKS}
    monkeypatch.setenv("COMET_MESSAGE_BATCH_METRIC_MAX_SIZE", "5")

    def refusal(path, _):
        opened = len(server.bodies("add/run"))
        if "figName=picture" in path and opened == 3:  # one is too large, and one is throttled
            return next((status for step, status in ((41, 413), (82, 429)) if f"step={step}&" in f"{path}&"), None)
        return next((faults.pop((word, at)) for word, at in list(faults) if word in path and at == opened), None)

    def pictures():
        return [path for path, _ in server.requests if "figName=picture" in path]

    server.refusal = refusal
    error = sync(code=1).stderr
    assert "Run `tuner sync` again later" in error
    assert "Comet refuses 'picture' at step 41 of trial 2 (status 413), so that is skipped" in error
    assert (faults, len(sent_scores(server)), len(pictures())) == ({}, 3, 10)
    del server.refusal
    assert "Sent" in sync().stdout
    assert sent_scores(server) == sorted(trial["scores"] for trial in tracked.status()["trials"])
    steps = [(key, step) for key, step, _ in server.metrics("train/loss")]
    assert len(steps) == len(set(steps)) == 12
    assert len(server.bodies("experiment/parameter")) >= 3
    assert len(pictures()) == 11

    requests = len(server.requests)
    assert "already" in sync().stdout
    assert len(server.requests) == requests
    assert not any(b"secret-key" in file.read_bytes() for file in tracked.run.rglob("*") if file.is_file())


@pytest.mark.slow
def test_a_run_that_the_first_release_left_half_synced_gets_the_rest(project, server):
    run = shutil.copytree(ROOT / "tests/fixtures/format-1/runs/project", project.run)
    shutil.copytree(ROOT / "tests/fixtures/comet-half-synced", run / "comet")
    project.call("tuner", "sync", run, env=server.environment)
    _, *unsent = project.status()["trials"]
    assert sent_scores(server) == sorted(trial["scores"] for trial in unsent)
    assert [told[-1] for told in server.statuses().values()] == [False, False]


@pytest.mark.slow
def test_only_the_present_winner_of_an_extended_search_is_tagged_best(project, server):
    def sync(**variables):
        project.call("tuner", "sync", project.run, env=variables, code=0 if variables else 1)

    # The first winner's tag has been sent when it loses it, and the second one's waits in an archive.
    for count, variables in ((1, server.environment), (2, {}), (3, server.environment)):
        project.write(runs=runs_of(*({"x": x} for x in range(count)))).inline()
        sync(**variables)

    tags = defaultdict(set)
    for path, body in server.requests:
        if "tags" in path:
            change = json.loads(body)
            tags[change["experimentKey"]] |= set(change.get("addedTags", []))
            tags[change["experimentKey"]] -= set(change.get("tags", []))
    assert sorted(map(sorted, tags.values())) == [
        ["best", "project", "trial-2"],
        ["project", "trial-0"],
        ["project", "trial-1"],
    ]
