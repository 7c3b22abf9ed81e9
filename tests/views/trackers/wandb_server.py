"""Enough of W&B's server for the real `wandb sync`. Like the real one, it knows a history row by its position."""

import gzip
import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        if self.headers.get("Transfer-Encoding") == "chunked":
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        status = self.server.refusal(self.path) or 200
        content = json.dumps(self.server.answer(self.path, body) if status == 200 else {}).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST


class WandbServer(ThreadingHTTPServer):
    request_queue_size = 128  # or a connection would be dropped while this process is busy

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"WANDB_BASE_URL": self.address, "WANDB_API_KEY": "4711" * 10}
        self.runs = defaultdict(lambda: {"rows": {}, "complete": False})
        self.uploads = []
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def refusal(self, path):
        """The status with which to refuse a request. Tests replace this."""

    def answer(self, path, body):
        if path.startswith("/upload/"):
            self.uploads.append(path)
        elif path.endswith("/file_stream"):
            run, message = self.runs[path.split("/")[-2]], json.loads(body)
            history = message.get("files", {}).get("wandb-history.jsonl", {"content": [], "offset": 0})
            for position, line in enumerate(history["content"], history["offset"]):
                row = json.loads(line)
                assert run["rows"].setdefault(position, row) == row
            run |= {key: message[key] for key in ("complete", "exitcode") if key in message}
        elif path == "/graphql" and body:
            return {"data": self.graphql(**json.loads(body))}
        return {}

    def graphql(self, query, variables=None, **_):
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"]
            self.runs[name] |= {key: value for key, value in variables.items() if value is not None}
            project = {"id": "1", "name": self.runs[name]["project"], "entity": {"id": "1", "name": "us"}}
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.address}/upload/{name}"} for name in variables["files"]]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "1", "entity": "us", "username": "us"}, "serverInfo": {"features": []}}

    def stop(self):
        self.shutdown()
        self.server_close()
