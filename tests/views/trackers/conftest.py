import os
import subprocess
import sys

import pytest
import requests

from tests.support import free_port, wait_for
from tests.views.trackers.wandb_server import WandbServer


@pytest.fixture(autouse=True)
def without_the_users_trackers(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("WANDB_", "MLFLOW_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")


class MlflowServer:
    """MLflow's own server, in one process. Its file store, unlike a database, keeps a point that comes twice."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.uri = f"http://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        variables = {
            "_MLFLOW_SERVER_FILE_STORE": str(self.folder / "store"),
            "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
            "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(self.folder / "artifacts"),
            "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
            "MLFLOW_ALLOW_FILE_STORE": "true",
            "MLFLOW_DISABLE_TELEMETRY": "true",
        }
        command = [sys.executable, "-m", "flask", "--app", "mlflow.server", "run", "--port", str(self.port)]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)
        wait_for(self._answers)

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            return requests.get(f"{self.uri}/health", timeout=60).ok
        except requests.ConnectionError:
            return False

    def kill(self):
        self.process.kill()
        self.process.wait()

    def ask(self, path, **values):
        url = f"{self.uri}/api/2.0/mlflow/{path}"
        answer = requests.post(url, json=values) if path == "runs/search" else requests.get(url, values)
        return answer.json()

    def runs(self, experiment):
        """Each run of an experiment, by its name."""
        found = self.ask("experiments/get-by-name", experiment_name=experiment).get("experiment")
        listed = self.ask("runs/search", experiment_ids=[found["experiment_id"]]).get("runs", []) if found else []
        runs = {}
        for run in listed:
            info, data = run["info"], run["data"]
            assert info["run_name"] not in runs
            runs[info["run_name"]] = info | {
                "tags": {tag["key"]: tag["value"] for tag in data["tags"]},
                "config": {param["key"]: param["value"] for param in data.get("params", [])},
                "series": {key: self._points(info, key) for key in (last["key"] for last in data.get("metrics", []))},
                "files": sorted(file.name for file in self.folder.glob(f"artifacts/*/{info['run_id']}/**/*.*")),
            }
        return runs

    def _points(self, info, key):
        points = self.ask("metrics/get-history", run_id=info["run_id"], metric_key=key, max_results=9999)["metrics"]
        return [(point["step"], point["value"]) for point in points]


@pytest.fixture(scope="module")
def mlflow_server(tmp_path_factory):
    server = MlflowServer(tmp_path_factory.mktemp("mlflow"))
    yield server
    server.kill()


@pytest.fixture
def wandb_server(monkeypatch):
    server = WandbServer()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    yield server
    server.stop()
