import json
import zipfile
from collections import defaultdict

import pytest

from tests.support import NOISY, wait_for
from tests.tracking.comet_server import CometServer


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


def test_without_a_key_each_trial_of_several_ranks_is_one_offline_experiment(tracked, cluster):
    assert tracked.tune(cluster, "resources.workers=2").stderr.count("no API key") == 1
    experiments, trials = experiments_in(tracked.run), tracked.status()["trials"]
    assert len(experiments) == 2
    for messages, trial in zip(experiments, trials, strict=True):
        metrics = defaultdict(list)
        for metric in payloads(messages, "metric"):
            metrics[metric["metricName"]].append((metric["step"], metric["epoch"], metric["metricValue"]))
        assert metrics["loss"] == [(41 * epoch, epoch, score) for epoch, score in enumerate(trial["scores"], 1)]
        assert metrics["best/loss"][-1][2] == metrics["final/loss"][0][2] == trial["score"]
        assert len(metrics["train/loss"]) == 4
        others = {each["payload"]["key"]: each["payload"]["value"] for each in messages if each["type"] == "log_other"}
        assert (others["Name"], others["trainable_parameters"], others["state"]) == (
            f"project: trial {trial['number']}",
            49,
            "completed",
        )
        assert {each["paramName"]: each["paramValue"] for each in payloads(messages, "param")}["lr"] == trial["params"][
            "lr"
        ]
        assert "visualization" in payloads(messages, "upload_type")
    assert sum("model-element" in payloads(messages, "upload_type") for messages in experiments) == 1


def test_a_live_search_reaches_comet_and_notifies(tracked, cluster, server):
    warnings = tracked.tune(cluster, env=server.environment).stderr.splitlines()
    assert [line for line in warnings if "Waiting for a worker" not in line] == []  # as on a loaded machine
    assert sent_scores(server) == sorted(trial["scores"] for trial in tracked.status()["trials"])
    assert sorted(note["title"] for note in server.bodies("notification")) == [
        "project completed",
        "project: trial 0 completed",
        "project: trial 1 completed",
    ]


def test_training_goes_on_while_comet_stalls_and_a_later_sync_misses_nothing(tracked, cluster, server):
    server.stalls_on = "/"
    tracked.write(
        NOISY,
        task="draws.py:Draws",
        base={"sleep": 0.1},
        search={"trials": 3, "concurrency": 1},
        loop={"checkpoint_every": "9 steps"},
        tracking={"comet": True},
    )
    process = tracked.start_on(cluster, env=server.environment)
    tracked.wait_for_scores(6)
    process.kill()
    wait_for(lambda: tracked.status()["state"] == "interrupted")
    assert tracked.tune(cluster, env=server.environment).stderr.count("Comet cannot be reached") == 1

    next(tracked.run.glob("comet/*.zip")).write_bytes(b"")
    server.stalls_on, server.fails_on = None, "metric"
    assert (
        "Run `tuner sync` again later"
        in tracked.call("tuner", "sync", tracked.run, env=server.environment, code=1).stderr
    )
    server.fails_on = None
    assert "Sent" in tracked.call("tuner", "sync", tracked.run, env=server.environment).stdout
    assert sent_scores(server) == sorted(trial["scores"] for trial in tracked.status()["trials"])
    steps = [(key, step) for key, step, _ in server.metrics("train/loss")]
    assert len(steps) == len(set(steps)) == 12

    requests = len(server.requests)
    assert "already" in tracked.call("tuner", "sync", tracked.run, env=server.environment).stdout
    assert len(server.requests) == requests
    assert not any(b"secret-key" in file.read_bytes() for file in tracked.run.rglob("*") if file.is_file())
