"""Every use of Ray's private API, and every patch of Ray.

Each use names what it relies on in a `PrivateName`, and says what happens if a later Ray lacks it. The tests check all
of them against the installed Ray. Importing this module does not import Ray, which reads its settings on import.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import reduce
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import psutil

from tuner.errors import SearchFailed

TESTED_RAY = "2.61"


@dataclass(frozen=True)
class PrivateName:
    """An attribute that its library does not promise to keep."""

    module: str
    path: str  # within the module, with dots

    def __str__(self) -> str:
        return f"{self.module}.{self.path}"

    def find(self) -> Any:
        """Returns the attribute, or None if the installed version lacks it."""
        try:
            return reduce(getattr, self.path.split("."), import_module(self.module))
        except (ImportError, AttributeError):
            return None

    def require(self) -> Any:
        """Returns the attribute, for a use that has no safe fallback."""
        found = self.find()
        if found is None:
            raise SearchFailed(
                f"Ray {metadata.version('ray')} has no {self}, which tuner needs. "
                f"Upgrade tuner, or run `pip install 'ray=={TESTED_RAY}.*'`."
            )
        return found

    @contextmanager
    def patched(self, replace: Callable[[Any], Any]) -> Iterator[None]:
        """Sets the attribute to `replace(original)` within the block. A missing attribute is left alone."""
        original = self.find()
        if original is None:
            yield
            return
        *parents, name = self.path.split(".")
        owner = reduce(getattr, parents, import_module(self.module))
        setattr(owner, name, replace(original))
        try:
            yield
        finally:
            setattr(owner, name, original)


PRINT_RAYLET_MESSAGE = PrivateName("ray._private.worker", "print_to_stdstream")
ENTRYPOINT_NAME = PrivateName("ray._private.utils", "get_entrypoint_name")
ACTOR_TASK_FAILED = PrivateName("ray.air.execution._internal.actor_manager", "RayActorManager._actor_task_failed")
ACTOR_VARIABLES = PrivateName("ray.tune.execution.class_cache", "DEFAULT_ENV_VARS")
TAG_CALLBACKS = PrivateName("ray.air._internal.usage", "tag_callbacks")
GLOBAL_WORKER = PrivateName("ray._private.worker", "global_worker")
KILL_PROCESSES = PrivateName("ray._private.node", "Node.kill_all_processes")
START_PROCESS = PrivateName("ray._private.services", "start_ray_process")
FIND_MISSING_EXTRAS = PrivateName("ray._private.utils", "get_dashboard_dependency_error")
SAVE_EXPERIMENT = PrivateName("ray.tune.execution.tune_controller", "TuneController.checkpoint")
COUNT_CPUS = PrivateName("ray._private.utils", "get_num_cpus")
UV_HOOK_SWITCH = PrivateName("ray._private.ray_constants", "RAY_ENABLE_UV_RUN_RUNTIME_ENV")
CLUSTER_STATE = PrivateName("ray.autoscaler.v2.sdk", "get_cluster_resource_state")

# An undocumented option of `ray.init`. A Ray that does not know it refuses to start, and so never listens more widely.
BIND_TO_LOOPBACK: dict[str, Any] = {"_node_ip_address": "127.0.0.1"}
# Tune's actors cannot use the workers that Ray starts in advance, and `ray.init` would wait for them. A Ray that does
# not know these variables only starts more slowly.
NO_SPARE_WORKERS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
DASHBOARD_SERVICES = ("dashboard", "monitor")  # the second gives it the cluster's status
LOG_MONITOR = "log_monitor"  # sends workers' output to drivers, which a search turns off
BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
MEMORY_OPTION = "_memory"  # of `ray.init`: what `ray start` calls `--memory`
HEAD_ADDRESS_FLAG = "--gcs-address="  # on a raylet's command line
AGENT_PORT = re.compile(r"--listen-port=\d+")  # likewise


def prevent_cloud_probes(home: Path) -> None:
    """Writes the file that keeps a head with this home folder from asking cloud metadata services where it runs.

    Turning usage statistics off does not prevent those requests.
    """
    (home / BOOTSTRAP_FILE).write_text("provider: {type: local}\n")


def detected_cpus() -> int:
    """Returns the cores that Ray would count, which respects a container's quota. Without it, all of them count."""
    count = COUNT_CPUS.find()
    if count is None:
        return os.cpu_count() or 1
    return int(count(override_docker_cpu_warning=True))


def has_local_node(head_port: int) -> bool:
    """Returns whether this machine runs a Ray node whose head is on this port, which `ray.init` needs to join it.

    Ray looks for the same processes, but for a minute. A raylet that does not name its head counts as a match.
    """
    for process in psutil.process_iter(["name", "cmdline"]):
        if process.info["name"] != "raylet":
            continue
        heads = [word for word in process.info["cmdline"] or () if word.startswith(HEAD_ADDRESS_FLAG)]
        if process.info["cmdline"] and all(head.endswith(f":{head_port}") for head in heads):
            return True
    return False


def without_uv_hook() -> AbstractContextManager[None]:
    """Keeps `ray.init` from uploading the working folder and starting workers through uv, under `uv run`.

    The variable of the same name does that too, but not if the calling program imported Ray before tuner did.
    """
    return UV_HOOK_SWITCH.patched(lambda original: False)


def silenced_raylet() -> AbstractContextManager[None]:
    """Drops the paragraph that Ray prints for each dead worker, whatever `log_to_driver` says.

    The search reports lost workers itself. Without the patch, the output is only noisier.
    """

    def print_nothing(*arguments: Any, **options: Any) -> None:
        pass

    return PRINT_RAYLET_MESSAGE.patched(lambda original: print_nothing)


def job_titled(title: str) -> AbstractContextManager[None]:
    """Lists the job that `ray.init` makes under this title in the dashboard.

    Without the patch it is listed under its command line, which does not tell one search from another.
    """
    return ENTRYPOINT_NAME.patched(lambda original: lambda: title)


def only_essential_services(left_out: dict[str, list[str]]) -> AbstractContextManager[None]:
    """Keeps `ray.init` from starting the dashboard and the log monitor, and puts their commands in `left_out`.

    Ray sees them exit at once, and goes on. Without the patch they start as usual, and Ray waits seconds for them.
    It also gives the node's agent any free port. Where another Ray has the usual one, the dashboard would show no logs.
    """

    def wrap(start: Callable[..., Any]) -> Callable[..., Any]:
        def start_if_essential(command: list[str], process_type: str, *arguments: Any, **options: Any) -> Any:
            if process_type not in (*DASHBOARD_SERVICES, LOG_MONITOR):
                with_any_port = [AGENT_PORT.sub("--listen-port=0", word) for word in command]
                return start(with_any_port, process_type, *arguments, **options)
            left_out[process_type] = command
            stand_in = start(["true"], process_type, *arguments, **options)
            stand_in.process.wait()
            return stand_in

        return start_if_essential

    return START_PROCESS.patched(wrap)


def trusting_the_installation() -> AbstractContextManager[None]:
    """Keeps `ray.init` from importing the dashboard's libraries only to see that they exist. tuner requires them.

    Without the patch, Ray starts half a second later.
    """
    return FIND_MISSING_EXTRAS.patched(lambda original: lambda: None)


def stopping_without_sigterm() -> AbstractContextManager[None]:
    """Makes `ray.shutdown` kill an embedded Ray's processes outright, since they have SIGTERM blocked.

    Without the patch, it waits a second for each of them first.
    """

    def wrap(kill: Callable[..., None]) -> Callable[..., None]:
        return lambda node, **options: kill(node, **(options | {"allow_graceful": False}))

    return KILL_PROCESSES.patched(wrap)


def tune_outliving_any_death() -> AbstractContextManager[None]:
    """Makes Tune treat any failed call as the death of one actor.

    Without the patch, Tune gives up the whole experiment over a death that it has no name for, such as by Ray's memory
    monitor. The search then stops, and can be resumed.
    """
    from ray.exceptions import RayActorError, RayTaskError

    def wrap(report: Callable[..., None]) -> Callable[..., None]:
        def report_as_a_death(manager: Any, tracked_actor_task: Any, exception: Exception) -> None:
            if not isinstance(exception, RayActorError | RayTaskError):
                exception = RayActorError(error_msg=f"{type(exception).__name__}: {exception}")
            report(manager, tracked_actor_task, exception)

        return report_as_a_death

    return ACTOR_TASK_FAILED.patched(wrap)


def tune_starting_actors_with(variables: Mapping[str, str]) -> AbstractContextManager[None]:
    """Puts these variables in the environment of Tune's actors, and of theirs, before Python starts there.

    Tune has no option for that, and the job's own runtime environment is already fixed if the caller started Ray.
    Results depend on the variables, so a Ray that lacks the name is refused.
    """
    ACTOR_VARIABLES.require()
    return ACTOR_VARIABLES.patched(lambda original: {**original, **variables})


def tune_not_counting_callbacks() -> AbstractContextManager[None]:
    """Keeps Tune from importing W&B, Comet and MLflow for usage statistics, which it does even with those turned off.

    Without the patch, a search starts seconds later where these are installed.
    """
    return TAG_CALLBACKS.patched(lambda original: lambda callbacks: False)


def tune_saving_only_at_the_end() -> AbstractContextManager[None]:
    """Keeps Tune from preparing to save its own state at each turn of its loop. A search resumes from its ledger.

    Without the patch, the driver takes a twentieth more time for each trial.
    """

    def wrap(save: Callable[..., None]) -> Callable[..., None]:
        def save_if_forced(controller: Any, force: bool = False, **options: Any) -> None:
            if force:
                save(controller, force=True, **options)

        return save_if_forced

    return SAVE_EXPERIMENT.patched(wrap)


def has_autoscaler() -> bool:
    """Tells whether the cluster can grow, by the instance id that an autoscaler's provider gives each node.

    If Ray cannot be asked, the cluster counts as fixed: a request that its nodes cannot meet is refused.
    """
    from ray.exceptions import RayError

    try:
        state = CLUSTER_STATE.require()(GLOBAL_WORKER.require().gcs_client)
        return any(node.instance_id for node in state.node_states)
    except (SearchFailed, AttributeError, TypeError, RayError):
        return False
