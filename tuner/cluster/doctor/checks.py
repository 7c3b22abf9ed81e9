"""Checks this machine, or each node of a cluster, for what would keep a search from running there."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tuner.cluster.doctor.findings import Finding, Level, diagnose
from tuner.cluster.doctor.node_facts import NodeFacts, gather_facts, installed_versions
from tuner.cluster.runtime.connection import connected, import_ray
from tuner.errors import StorageError
from tuner.storage.store import LocalStore, Store, open_store

NODE_SECONDS = 300
# The check reserves no GPU, so that it also runs on a busy node. Ray would then hide them all from it.
SEE_ALL_GPUS = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES": "1"}


@dataclass(frozen=True)
class NodeReport:
    """The findings for one machine."""

    node: str
    findings: list[Finding]


def examine(storage: str, address: str | None) -> list[NodeReport]:
    """Returns a report for each machine.

    Args:
        storage: The folder or URI that holds runs.
        address: The cluster whose nodes to check, or None for this machine alone.
    """
    store = open_store(storage)
    if isinstance(store, LocalStore):  # a folder that does not exist yet will be made in its nearest parent
        store = LocalStore(str(next(folder for folder in (store.root, *store.root.parents) if folder.exists())))
    with _probe_in(store) as (probe, error):
        if address:
            return _examine_cluster(address, store, probe, error)
        facts = gather_facts(store.location, probe)
        return [NodeReport(facts.host, _findings(facts, store, error, ray_gpus=None))]


@contextmanager
def _probe_in(store: Store) -> Iterator[tuple[str | None, str | None]]:
    """Keeps a file in the storage within the block. Yields its name, or else the error that writing it gave."""
    probe = f".tuner-doctor-{secrets.token_hex(8)}"
    try:
        store.write(probe, b"")
    except (OSError, StorageError) as error:
        yield None, f"the driver cannot write there ({getattr(error, 'strerror', None) or error})"
        return
    try:
        yield probe, None
    finally:
        store.delete(probe)


def _findings(facts: NodeFacts, store: Store, probe_error: str | None, ray_gpus: float | None) -> list[Finding]:
    facts.storage_error = facts.storage_error or probe_error
    return diagnose(facts, storage=str(store), own_versions=installed_versions(), ray_gpus=ray_gpus)


def _examine_cluster(address: str, store: Store, probe: str | None, probe_error: str | None) -> list[NodeReport]:
    import_ray(address)
    import ray

    from tuner.cluster.pool.share import NODE_LABEL

    with connected("doctor", address):
        task: Any = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(gather_facts)
        nodes = [node for node in ray.nodes() if node["Alive"]]
        calls = []
        for node in nodes:
            on_node = task.options(label_selector={NODE_LABEL: node["NodeID"]}, runtime_env={"env_vars": SEE_ALL_GPUS})
            calls.append(on_node.remote(store.location, probe))
        ray.wait(calls, num_returns=len(calls), timeout=NODE_SECONDS)
        reports = []
        for node, call in zip(nodes, calls, strict=True):
            try:
                facts = ray.get(call, timeout=1)
            except ray.exceptions.RayError as error:
                findings = [_no_answer(error)]
            else:
                findings = _findings(facts, store, probe_error, node["Resources"].get("GPU", 0))
            reports.append(NodeReport(f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})", findings))
        return reports


def _no_answer(error: Exception) -> Finding:
    last_line = str(error).strip().rpartition("\n")[2]
    text = f"the check did not finish on this node: {type(error).__name__}: {last_line}"
    return Finding(Level.ERROR, "ray", text, "Run `tuner doctor` on the node itself, and read Ray's logs there.")
