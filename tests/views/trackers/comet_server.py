"""Enough of Comet's server for its real SDK to upload to, which can be told to fail or to stall."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

BREAKS = -1  # in the place of a status: the request is taken, and the connection closes without an answer


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length") or 0))
        if server.stalls_on and server.stalls_on in self.path:
            server.released.wait()
            return
        body = gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body
        status = server.refusal(self.path, body) or 200
        is_known = "add/run" in self.path and server.has_experiment(json.loads(body)["experimentKey"])
        if status in (200, BREAKS):
            server.requests.append((self.path, body))
        if status == BREAKS:
            return
        answer = {"runId": "run", "ws_url": "", "project_id": "project", "version": "4.0.0", "msg": "", "focusUrl": ""}
        answer |= {"is_alive_beat_duration_millis": 200, "toggles": [], "assetId": "asset", "imageId": "image"}
        answer |= {"gpu_monitor_interval_millis": 60_000, "cpu_monitor_interval_millis": 60_000}
        if is_known:
            status, answer = 400, {"sdk_error_code": 90999}
        elif "get-metric" in self.path:
            asked = dict(parse_qsl(urlsplit(self.path).query))
            answer = {"metrics": server.points(asked["metricName"]).get(asked["experimentKey"], [])}
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST


class CometServer(ThreadingHTTPServer):
    request_queue_size = 128  # or a connection would be dropped while this process is busy
    stalls_on = None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests, self.released = [], threading.Event()
        self.environment = {
            "COMET_URL_OVERRIDE": f"http://127.0.0.1:{self.server_port}/clientlib/",
            "COMET_API_KEY": "secret-key-4711",
        }
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def refusal(self, path, body):
        """The status with which to refuse a request. Tests replace this."""

    def statuses(self):
        """Whether each experiment is alive, as it was told over time."""
        told = {}
        for body in self.bodies("status-report/update"):
            told.setdefault(body["experimentKey"], []).append(body["is_alive"])
        return told

    def bodies(self, word):
        return [json.loads(body) for path, body in self.requests if word in path]

    def has_experiment(self, key):
        return any(body["experimentKey"] == key for body in self.bodies("add/run"))

    def points(self, name):
        """A metric's points in each experiment."""
        found = {}
        for batch in self.bodies("batch/logger/experiment/metric"):
            if points := [point for point in batch["values"] if point["metricName"] == name]:
                found.setdefault(batch["experimentKey"], []).extend(points)
        return found

    def metrics(self, name):
        return [(key, point["step"], point["metricValue"]) for key, of in self.points(name).items() for point in of]

    def stop(self):
        self.released.set()
        self.shutdown()
        self.server_close()
