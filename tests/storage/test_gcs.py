"""`gs://`, through Google's real client, against a small local stand-in for the service."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from urllib.parse import parse_qs, urlsplit

import pytest

from tuner.errors import StorageError
from tuner.storage import store as storage

pytestmark = pytest.mark.slow


class Service(BaseHTTPRequestHandler):
    """Takes resumable uploads, or answers 503 to everything."""

    protocol_version = "HTTP/1.1"

    def answer(self, status, body, **headers):
        data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        self.answer(503, {})

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.is_down:
            return self.answer(503, {})
        (name,) = parse_qs(urlsplit(self.path).query).get("name") or [json.loads(body)["name"]]
        return self.answer(200, {}, Location=f"http://127.0.0.1:{self.server.server_port}/{name}")

    def do_PUT(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.writes.append((self.path, body, time.monotonic()))
        self.answer(200, {"name": self.path[1:], "bucket": "bucket", "size": str(len(body))})

    def log_message(self, *arguments):
        pass


@pytest.fixture
def service():
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.is_down = False
        server.writes = []
        # Without `anonymous`, the client would ask a metadata service for credentials.
        server.uri = f"gs://anonymous@bucket/run?scheme=http&endpoint_override=127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.timeout(120, method="thread")
def test_a_service_that_is_down_is_reported_and_not_waited_for(service, monkeypatch):
    monkeypatch.setattr(storage, "GCS_RETRY_SECONDS", 1)
    monkeypatch.setattr(storage, "RETRY_PAUSES", ())
    service.is_down = True
    with pytest.raises(StorageError, match="The storage failed"):
        storage.open_store(service.uri).write("lock", b"")


def test_one_name_is_written_at_most_once_a_second(service):
    store = storage.open_store(service.uri)
    for data in (b"1", b"2", b"3"):
        store.without_waiting().write("ledger", data)
    assert [(path, body) for path, body, _ in service.writes] == [("/run/ledger", data) for data in (b"1", b"2", b"3")]
    assert all(later[2] - earlier[2] >= 1 for earlier, later in pairwise(service.writes))


@pytest.mark.parametrize(
    ("given", "used"),
    [
        ("gs://bucket/runs", "gs://bucket/runs?retry_limit_seconds=5"),
        ("gs://bucket/runs?retry_limit_seconds=60", "gs://bucket/runs?retry_limit_seconds=60"),
        ("s3://bucket/runs", "s3://bucket/runs"),
    ],
)
def test_a_retry_limit_is_added_only_where_it_is_missing(given, used):
    assert storage._with_retry_limit(given) == used
