"""Finds the nodes on which no worker can start, names them, and keeps workers off them."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import ray
from ray.exceptions import RayError, RuntimeEnvSetupError, WorkerCrashedError

from tuner.cluster.pool.share import NODE_LABEL, NodeResources
from tuner.cluster.pool.worker_pool import WorkerPool
from tuner.errors import SearchFailed

logger = logging.getLogger(__name__)

MAX_FAILED_STARTS = 5  # in a row, beyond one for each slot
MAX_STARTUP_ERRORS = 3  # in a row, on a node that has had a healthy worker
STARTING_SECONDS = 30  # how long to wait for a worker that is still starting, and may yet prove its node healthy


class NoWorkers(SearchFailed):
    """Workers cannot be started."""


def live_nodes() -> dict[str, NodeResources]:
    """Returns the resources of each live node, by its id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def _cannot_import(error: str) -> str:
    """Returns the reason to leave out a node on which a worker's imports fail with this error."""
    return f"it cannot import what a worker needs ({' '.join(error.split())[-500:]}). Install tuner there."


def _hostname(node_id: str) -> str:
    for node in ray.nodes():
        if node["NodeID"] == node_id:
            return str(node["NodeManagerHostname"])
    return node_id


def _probe_imports(node: str) -> ray.ObjectRef[Any]:
    """Starts a task on the node, whose result is the error of a worker's imports, or None."""

    def import_error() -> str | None:  # nested, so that it travels by value and needs nothing of tuner's
        import importlib
        import traceback

        try:
            importlib.import_module("tuner.cluster.pool.slot_trainable")
        except Exception as error:
            return "".join(traceback.format_exception_only(error))
        return None

    task: Any = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(import_error)
    return task.options(label_selector={NODE_LABEL: node}).remote()


class NodeChecks:
    """Records how each start of a worker went, and decides which nodes to exclude.

    Args:
        pool: The workers, whose nodes this keeps up to date.
        warn: Shows a warning.
    """

    def __init__(self, pool: WorkerPool, warn: Callable[[str], None]) -> None:
        self._pool = pool
        self._warn = warn
        self._healthy: set[str] = set()  # nodes on which a worker has started
        self._startup_errors: Counter[str] = Counter()
        self._pending_warnings: dict[str, str] = {}
        self._excluded_at = 0.0
        self._failed_starts = 0
        self._last_failure = ""
        self._probed: set[str] = set()
        self._probes: dict[ray.ObjectRef[Any], str] = {}

    def note_start(self, nodes: Iterable[str]) -> None:
        """Notes that a healthy worker has started, with its ranks on these nodes."""
        self._failed_starts = 0
        for node in nodes:
            self._healthy.add(node)
            self._pool.excluded_nodes.discard(node)
            self._pending_warnings.pop(node, None)
            self._startup_errors[node] = 0

    def note_startup_error(self, node: str, reason: str) -> None:
        """Notes that a worker on this node cannot train."""
        logger.debug("A worker on node %s cannot train: %s", node, reason)
        self._startup_errors[node] += 1
        may_be_transient = node in self._healthy and self._startup_errors[node] < MAX_STARTUP_ERRORS
        if may_be_transient or node in self._pool.excluded_nodes:
            return
        self._pool.excluded_nodes.add(node)
        self._healthy.discard(node)
        self._excluded_at = time.monotonic()
        self._pending_warnings[node] = f"The node {_hostname(node)} gets no trials: {reason}"

    def note_failed_start(self, error: str) -> None:
        """Notes that a worker died before it could report. Ray does not say where, so each untried node is probed."""
        if "runtime_env" in error and "'pip', 'install'" in error and not self._healthy:
            output = error.rpartition("lines of stdout:")[2].strip()[-2000:]
            raise NoWorkers(f"environment.pip could not be installed. Fix it, and run again:\n{output}")
        self._failed_starts += 1
        self._last_failure = error[-2000:]
        for node in self._pool.usable_nodes() - self._healthy - self._probed:
            logger.debug("Probing the imports of node %s", node)
            self._probed.add(node)
            self._probes[_probe_imports(node)] = node

    def is_hopeless(self) -> bool:
        """Returns whether nodes were left out, the others have no room, and no healthy node was ever seen."""
        return bool(self._pool.excluded_nodes) and not self._healthy and not self._pool.capacity

    def check(self) -> None:
        """Names the nodes that were left out, and raises NoWorkers if there is no point in waiting for a worker."""
        self._pool.nodes = live_nodes()
        self._collect_probes()
        if self.is_hopeless():
            if not self._pool.slots or time.monotonic() - self._excluded_at > STARTING_SECONDS:
                raise NoWorkers(
                    "\n".join(self._pending_warnings.values()) or "No node of the cluster can train; see above."
                )
            return
        for text in self._pending_warnings.values():
            self._warn(text)
        self._pending_warnings.clear()
        if self._failed_starts >= MAX_FAILED_STARTS + self._pool.capacity and not self._probes:
            raise NoWorkers(
                f"Ray could not start a worker, {self._failed_starts} times in a row:\n{self._last_failure}"
            )

    def _collect_probes(self) -> None:
        if not self._probes:
            return
        finished, _ = ray.wait(list(self._probes), num_returns=len(self._probes), timeout=0)
        for probe in finished:
            node = self._probes.pop(probe)
            try:
                error = ray.get(probe)
            except WorkerCrashedError:
                error = "its process crashed"
            except RuntimeEnvSetupError as failure:
                error = str(failure)
            except RayError:  # the node has gone, or is short of memory for now
                self._probed.discard(node)
                continue
            if error and node not in self._healthy:
                self._failed_starts = 0  # they are explained
                self.note_startup_error(node, _cannot_import(error))
