"""Starting an embedded Ray, or joining a cluster."""

from __future__ import annotations

import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuner.cluster.runtime import compat
from tuner.cluster.runtime.embedded import start_ray
from tuner.cluster.runtime.environment import (
    LOOPBACK_ONLY,
    RAY_DEFAULTS,
    SCRATCH,
    STARTED_BY_TUNER,
    changed_environment,
    suppressed_stderr,
    token_authentication,
)
from tuner.cluster.runtime.network import check_reachable
from tuner.engine.provenance import JOB_ORIGIN
from tuner.errors import InputError

logger = logging.getLogger(__name__)

TOKEN_FIX = "Set RAY_AUTH_TOKEN to the cluster's token (`ray get-auth-token` prints it on the head node)."


@dataclass(frozen=True)
class Connection:
    """The Ray that this process is connected to.

    Args:
        is_embedded: Whether it was started for this search alone.
        dashboard: The host and port of its dashboard, if it has one.
        is_callers: Whether the calling program has connected to it, so that nothing is known of its dashboard.
        variables: The environment variables that its workers have to set.
    """

    is_embedded: bool
    dashboard: str | None = None
    is_callers: bool = False
    variables: dict[str, str] = field(default_factory=dict)


def import_ray(address: str | None) -> None:
    """Imports Ray with the settings that it reads only on import."""
    variables = dict(RAY_DEFAULTS)
    if not address:
        variables |= LOOPBACK_ONLY | token_authentication()
    with changed_environment(variables):
        import ray.tune  # noqa: F401


def _outside_cluster(address: str) -> InputError:
    host = address.rpartition(":")[0] or "HEAD"
    return InputError(
        f"--address: this machine is not a node of a Ray cluster at {address}, and a driver has to run on one. "
        f"From outside the cluster, submit a job with --address http://{host}:8265."
    )


def _check_address(address: str) -> None:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or "://" in address:
        raise InputError(
            f"--address: expected HOST:PORT, auto, inline, or http://HOST:8265 to submit a job; got {address!r}."
        )
    check_reachable(host, int(port), address)
    if not compat.has_local_node(int(port)):
        raise _outside_cluster(address)


def _join(address: str, stack: ExitStack, options: dict[str, Any]) -> Connection:
    """Joins a running cluster, until the stack closes."""
    import ray

    if address != "auto":
        _check_address(address)
    stack.callback(ray.shutdown)
    try:
        with changed_environment(RAY_DEFAULTS), suppressed_stderr():
            context = ray.init(address, **options)
    except (ConnectionError, ray.exceptions.RayError, RuntimeError) as error:
        reason = str(error).strip()
        if "No node info found" in reason:  # the node that runs here belongs to another cluster
            raise _outside_cluster(address) from None
        if "auth" in f"{type(error).__name__} {error}".lower():
            reason = f"the cluster refused the token. {TOKEN_FIX}"
        raise InputError(f"--address: cannot join {address}: {reason}") from None
    return Connection(is_embedded=False, dashboard=context.dashboard_url)


def _runtime_env(address: str | None, pip: Sequence[str]) -> dict[str, Any]:
    """Returns what Ray has to set up for each worker."""
    runtime_env: dict[str, Any] = {}
    if pip:
        runtime_env["pip"] = list(pip)
    if address:
        runtime_env["py_modules"] = [str(Path(__file__).parents[2])]
    if not address or STARTED_BY_TUNER in os.environ:
        # A Ray that tuner starts has a home of its own. Workers and pip need the user's, for its caches and settings.
        runtime_env["env_vars"] = {"HOME": str(Path.home())}
    return runtime_env


def _init_options(name: str, address: str | None, pip: Sequence[str]) -> dict[str, Any]:
    """Returns the arguments for `ray.init`."""
    from ray.job_config import JobConfig

    options: dict[str, Any] = {"logging_level": logging.CRITICAL, "log_to_driver": False}
    if JOB_ORIGIN not in os.environ:  # a submitted job has its name and its runtime environment already
        options["runtime_env"] = _runtime_env(address, pip)
        options["job_config"] = JobConfig(metadata={"name": name})
    return options


@contextmanager
def connected(
    name: str, address: str | None, *, pip: Sequence[str] = (), has_dashboard: bool = False
) -> Iterator[Connection]:
    """Connects this process to Ray within the block.

    Args:
        name: What the dashboard lists the job as.
        address: The cluster to join, or None to start an embedded Ray.
        pip: The packages that Ray installs for workers.
        has_dashboard: Whether an embedded Ray starts its dashboard.
    """
    import ray

    if ray.is_initialized():
        logger.debug("Using the Ray that the calling program is connected to, which stays up afterwards")
        yield Connection(is_embedded=False, is_callers=True)
        return
    options = _init_options(name, address, pip)
    with ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
        stack.enter_context(compat.silenced_raylet())
        with compat.job_titled(f"{name} (tune-run)"), compat.without_uv_hook(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            excepthook = sys.excepthook  # which `ray.init` replaces
            if address:
                connection = _join(address, stack, options)
            else:
                dashboard, scratch = start_ray(stack, options, has_dashboard=has_dashboard)
                connection = Connection(is_embedded=True, dashboard=dashboard, variables={SCRATCH: scratch})
            sys.excepthook = excepthook
        logger.debug("Connected to Ray %s at %s", ray.__version__, ray.get_runtime_context().gcs_address)
        # Ray ends the process if an ObjectRef is finalized while it shuts down. Tune can leave some in reference
        # cycles, which any other thread could collect just then.
        stack.callback(gc.disable)
        yield connection
