"""MLflow's own server in a process of its own, which can be told to fail.

Its file store, unlike a database, keeps a point that comes twice. But that store creates a metric's file before it
writes the first point, and empties `meta.yaml` before it writes that anew. A request that reads such a file fails, and
a kill at that moment damages the store for good. So the server takes one request at a time, and is never killed while
tests still need it.
"""

import os
import socket
import subprocess
import sys

import requests

FAULTS = "/faults"


class MlflowServer:
    def __init__(self, folder):
        self.folder = folder
        variables = {
            "_MLFLOW_SERVER_FILE_STORE": str(folder / "store"),
            "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
            "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(folder / "artifacts"),
            "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
            "MLFLOW_ALLOW_FILE_STORE": "true",
            "MLFLOW_DISABLE_TELEMETRY": "true",
        }
        # The socket is handed over, so that nothing else can take its port meanwhile.
        with socket.create_server(("127.0.0.1", 0)) as listener, (folder / "log").open("w") as log:
            self.uri = f"http://127.0.0.1:{listener.getsockname()[1]}"
            command = [sys.executable, "-P", __file__, str(listener.fileno())]
            self._process = subprocess.Popen(
                command, env=os.environ | variables, stdout=log, stderr=log, pass_fds=[listener.fileno()]
            )
        self.runs("Default")  # waits for the server, and has it set its store up

    def stop(self):
        self._process.kill()
        self._process.wait()

    def fail(self, status=None, *, numbers=None, is_done=False):
        """Has the coming requests answered with a status, or with None as usual. Returns how many the last order saw.

        Args:
            status: The status.
            numbers: Which of those requests fail, counted from 0. By default all do.
            is_done: Whether they are carried out first, as by a server that dies before it answers.
        """
        order = {"status": status, "numbers": numbers, "is_done": is_done}
        return requests.post(self.uri + FAULTS, json=order, timeout=240).json()

    def ask(self, path, **values):
        method, place = ("GET", "params") if "/get" in path else ("POST", "json")
        answer = requests.request(method, f"{self.uri}/api/2.0/mlflow/{path}", timeout=240, **{place: values})
        assert answer.status_code in (200, 404), (self.folder / "log").read_text()[-5000:]
        return answer.json()

    def runs(self, experiment):
        """Each run of an experiment, by its name."""
        found = self.ask("experiments/get-by-name", experiment_name=experiment).get("experiment")
        listed = self.ask("runs/search", experiment_ids=[found["experiment_id"]]).get("runs", []) if found else []
        runs = {}
        for run in listed:
            info, data = run["info"], run["data"]
            latest = {metric["key"]: metric["value"] for metric in data.get("metrics", [])}
            assert info["run_name"] not in runs
            runs[info["run_name"]] = info | {
                "tags": {tag["key"]: tag["value"] for tag in data["tags"]},
                "config": {param["key"]: param["value"] for param in data.get("params", [])},
                "latest": latest,
                "series": {key: self._points(info, key) for key in latest},
                "files": sorted(file.name for file in self.folder.glob(f"artifacts/*/{info['run_id']}/**/*.*")),
            }
        return runs

    def _points(self, info, key):
        points = self.ask("metrics/get-history", run_id=info["run_id"], metric_key=key, max_results=9999)["metrics"]
        return [(point["step"], point["value"]) for point in points]


def serve(listener):
    from mlflow.server import app
    from werkzeug import Request, Response
    from werkzeug.serving import make_server

    order, seen = {"status": None}, 0

    @Request.application
    def with_faults(request):
        nonlocal order, seen
        if request.path == FAULTS:
            order, count, seen = request.json, seen, 0
            return Response(str(count))
        number, seen = seen, seen + 1
        if order["status"] is None or number not in (order["numbers"] or [number]):
            return app
        if order["is_done"]:
            Response.from_app(app, request.environ, buffered=True)
        return Response("<h1>It failed.</h1>", order["status"])

    make_server("127.0.0.1", 0, with_faults, threaded=False, fd=listener).serve_forever()


if __name__ == "__main__":
    serve(int(sys.argv[1]))
