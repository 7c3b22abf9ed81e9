"""Notices that Ray has gone. The driver cannot: its next call blocks for a minute, and then Ray ends the process."""

from __future__ import annotations

import logging
import os
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass

import ray

logger = logging.getLogger(__name__)

PROBE_SECONDS = 1
MAX_REFUSALS = 3
MAX_SILENCES = 20  # each takes two seconds, and Ray gives up after 60
# Whoever sets this expects the head to come back, as it does under KubeRay's fault tolerance.
RECONNECT_SECONDS = "RAY_gcs_rpc_server_reconnect_timeout_s"


@dataclass
class _Server:
    """One of Ray's processes, known by the port that it listens on."""

    name: str
    host: str
    port: int
    extra_probes: int = 0
    failures: int = 0  # in a row. Counted and not timed, so that a suspended driver does not blame Ray

    def is_gone(self, max_refusals: int) -> bool:
        """Probes the server once, and returns whether it has now failed too often in a row."""
        try:
            socket.create_connection((self.host, self.port), PROBE_SECONDS).close()
        except OSError as error:
            self.failures += 1
            logger.debug("%s has failed %d probe(s) in a row: %s", self.name, self.failures, error)
            if isinstance(error, ConnectionRefusedError):
                return self.failures >= max_refusals + self.extra_probes
            return self.failures >= MAX_SILENCES + self.extra_probes
        self.failures = 0
        return False


def _servers() -> list[_Server]:
    """Returns the two processes that the driver cannot do without: the head's GCS and its own node's raylet."""
    context = ray.get_runtime_context()
    host, _, port = context.gcs_address.rpartition(":")
    extra_probes = int(os.environ.get(RECONNECT_SECONDS, 0)) // PROBE_SECONDS
    servers = [_Server("Ray's head", host.strip("[]"), int(port), extra_probes)]
    for node in ray.nodes():
        if node["NodeID"] == context.get_node_id():
            servers.append(_Server("The driver's Ray node", node["NodeManagerAddress"], node["NodeManagerPort"]))
    return servers


class Watchdog:
    """Within its block, calls `on_loss` with a sentence if Ray goes, perhaps from another thread."""

    def __init__(self, on_loss: Callable[[str], None]) -> None:
        self._on_loss = on_loss
        self._servers = _servers()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._thread.join()
        self._probe(max_refusals=1)  # the loss may be what ended the block, and `ray.shutdown` would wait for it

    def _watch(self) -> None:
        while not self._is_over.wait(PROBE_SECONDS):
            self._probe(MAX_REFUSALS)

    def _probe(self, max_refusals: int) -> None:
        for server in self._servers:
            if server.is_gone(max_refusals):
                self._on_loss(f"{server.name} at {server.host}:{server.port} is gone")
