import os
from pkgutil import resolve_name

import pytest

from tests.support import tune_run_with
from tests.views.trackers.mlflow_server import MlflowServer
from tests.views.trackers.wandb_server import WandbServer
from tuner.record.run import Run
from tuner.views.trackers import follower, sending

PATIENT = {"MODULE": "patient_follower", "FINISH_SECONDS": {str(ending): 200 for ending in follower.FINISH_SECONDS}}
TUNE_RUN = (*tune_run_with(follower.MODULE, **PATIENT), "search.yaml", "--address", "inline")


@pytest.fixture(autouse=True)
def with_patience(monkeypatch):
    """Lifts the time limits that a loaded machine could reach. `TUNE_RUN` does so for a driver of its own."""
    for name, value in PATIENT.items():
        monkeypatch.setattr(follower, name, value)
    monkeypatch.setattr(sending, "ANSWER_SECONDS", 200)
    monkeypatch.setattr(sending, "STALL_SECONDS", 200)
    monkeypatch.setattr(sending, "QUICK_RETRY_SECONDS", (0, 0))
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "200")


@pytest.fixture(autouse=True)
def without_the_users_trackers(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("WANDB_", "MLFLOW_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")


@pytest.fixture
def followed_at_the_end(monkeypatch):
    """Feeds an inline search's trackers once, in this process, which has their packages imported already."""

    class LastRound:
        def __init__(self, run, tracking, warn):
            self.location, self.tracking, self.has_finished = run.store.location, tracking, False

        def finish(self):
            self.has_finished = True

        def close(self):  # unlike `finish`, this runs in the test's own thread, so that an error fails the test
            for key, known in follower.TRACKERS.items():
                if self.has_finished and self.tracking[key]:
                    resolve_name(known.path)(Run(self.location), self.tracking[key]).catch_up(is_last=True)

    monkeypatch.setattr("tuner.engine.driver.Follower", LastRound)


@pytest.fixture(scope="package")
def started_mlflow_server(tmp_path_factory):
    server = MlflowServer(tmp_path_factory.mktemp("mlflow"))
    yield server
    server.stop()


@pytest.fixture
def mlflow_server(started_mlflow_server):
    yield started_mlflow_server
    started_mlflow_server.fail(None)


@pytest.fixture
def wandb_server(monkeypatch):
    server = WandbServer()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    yield server
    server.stop()
