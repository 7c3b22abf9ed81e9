"""A local S3 whose uploads can be made to fail."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing", "AWS_EC2_METADATA_DISABLED": "true"}


class ObjectStore:
    """Serves one bucket on loopback, for as long as this process lives.

    Attributes:
        uri: A folder in the bucket.
        is_down: Whether uploads and deletions are answered with an error.
        refusals: How many have been.
    """

    def __init__(self) -> None:
        self.is_down = False
        self.refusals = 0
        self._moto = DomainDispatcherApplication(create_backend_app)
        logging.getLogger("werkzeug").setLevel(
            logging.CRITICAL
        )  # moto fails a read that races a write, which is retried
        server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.port}"
        os.environ.update(CREDENTIALS)
        self._client = boto3.Session().client("s3", "us-east-1", endpoint_url=f"http://{address}")
        self._client.create_bucket(Bucket="faults")
        self.uri = f"s3://faults/runs?endpoint_override={address}&scheme=http&region=us-east-1"

    def copy_to(self, folder: Path, run: str) -> None:
        """Downloads a run, so that it can be looked into afterwards."""
        for page in self._client.get_paginator("list_objects_v2").paginate(Bucket="faults", Prefix=f"runs/{run}/"):
            for key in (entry["Key"] for entry in page.get("Contents", [])):
                if not key.endswith("/"):
                    (folder / key).parent.mkdir(parents=True, exist_ok=True)
                    (folder / key).write_bytes(self._client.get_object(Bucket="faults", Key=key)["Body"].read())

    def _answer(self, request: dict[str, Any], start_response: Callable[..., Any]) -> Iterable[bytes]:
        if self.is_down and request["REQUEST_METHOD"] not in ("GET", "HEAD"):
            self.refusals += 1
            start_response("500 Internal Server Error", [("Content-Type", "application/xml")])
            return [b"<Error><Code>InternalError</Code></Error>"]
        return self._moto(request, start_response)
