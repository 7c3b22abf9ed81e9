"""Enough of Comet's server for its real SDK to upload to, which can be told to fail or to stall."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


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
        if status == 200:
            server.requests.append((self.path, body))
        answer = {"runId": "run", "ws_url": "", "project_id": "project", "version": "4.0.0", "msg": "", "focusUrl": ""}
        answer |= {"is_alive_beat_duration_millis": 200, "toggles": [], "assetId": "asset", "imageId": "image"}
        answer |= {"gpu_monitor_interval_millis": 60_000, "cpu_monitor_interval_millis": 60_000}
        content = json.dumps(answer).encode()
        self.send_response(status)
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

    def metrics(self, name):
        batches = self.bodies("batch/logger/experiment/metric")
        found = [(batch["experimentKey"], value) for batch in batches for value in batch["values"]]
        return [(key, metric["step"], metric["metricValue"]) for key, metric in found if metric["metricName"] == name]

    def stop(self):
        self.released.set()
        self.shutdown()
        self.server_close()
