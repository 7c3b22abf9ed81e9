"""Starts and stops the Ray that a search runs on when it is given no address."""

from __future__ import annotations

import logging
import os
import secrets
import shutil
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from tuner.cluster.runtime import compat
from tuner.cluster.runtime.allocation import Allocation
from tuner.cluster.runtime.environment import (
    LOOPBACK_ONLY,
    RAY_DEFAULTS,
    SCRATCH,
    changed_environment,
    suppressed_stderr,
    token_authentication,
)
from tuner.cluster.runtime.late_dashboard import LateDashboard
from tuner.cluster.runtime.network import LOOPBACK
from tuner.engine.interruption import children_shielded
from tuner.errors import SearchFailed
from tuner.runners.processes.reaper import Reaper, kill_all, marked_with, with_descendants

logger = logging.getLogger(__name__)

MAX_TEMP_PATH_BYTES = 25  # a socket's path has at most 103, and Ray adds up to 78


def own_ray_variables(scratch: str) -> dict[str, str]:
    """Returns the environment for a Ray that tuner starts. Its home is the scratch folder, where it probes no cloud."""
    compat.prevent_cloud_probes(Path(scratch))
    home = {"HOME": scratch, "PYTHONUSERBASE": site.getuserbase(), SCRATCH: scratch}
    # Without this, a process overwrites its environment with its title, and the reaper cannot tell that it is Ray's.
    titles = {"SPT_NOENV": "1"}
    return RAY_DEFAULTS | compat.NO_SPARE_WORKERS | token_authentication() | home | titles | token_variables()


@contextmanager
def reaped_afterwards(scratch: str) -> Iterator[None]:
    """Kills the processes of the Ray with this scratch folder and deletes that, when the block or this process ends.

    Ray's own clean-up leaves its agents running for a minute or more after the driver is killed.
    """
    reaper = Reaper(SCRATCH, scratch, folder=scratch)
    try:
        yield
    finally:
        kill_all(lambda: marked_with(SCRATCH, scratch))
        shutil.rmtree(scratch, ignore_errors=True)
        reaper.dismiss()


def token_variables() -> dict[str, str]:
    """Returns the variable that gives Ray the user's token, which is made if there is none yet."""
    if {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        return {}
    token = Path.home() / ".ray" / "auth_token"
    with suppress(OSError):  # it exists already, or the home is read-only
        token.parent.mkdir(mode=0o700, exist_ok=True)
        with open(token, "x", opener=partial(os.open, mode=0o600)) as file:
            file.write(secrets.token_hex(32))
    if os.access(token, os.R_OK):
        return {"RAY_AUTH_TOKEN_PATH": str(token)}
    return {"RAY_AUTH_TOKEN": secrets.token_hex(32)}


def _resource_options() -> dict[str, Any]:
    """Returns the arguments that keep `ray.init` within this process's allocation."""
    options = Allocation.of_this_process().ray_options()
    logger.debug("Limits on the embedded Ray: %s", options or "none")
    if "memory" in options:
        options[compat.MEMORY_OPTION] = options.pop("memory")
    return options


@contextmanager
def short_temp_paths() -> Iterator[dict[str, str]]:
    """Yields variables that name each long temporary folder by a short link. Ray and loaders make sockets there."""
    with ExitStack() as links:
        variables = {}
        for name in ("TMPDIR", "RAY_TMPDIR"):
            folder = os.environ.get(name)
            if not folder or len(os.fsencode(folder)) <= MAX_TEMP_PATH_BYTES:
                continue
            link = Path("/tmp", f"tuner-{secrets.token_hex(6)}")
            with suppress(OSError):  # Ray then says if the path is too long for it
                os.makedirs(folder, exist_ok=True)
                link.symlink_to(os.path.abspath(folder))
                links.callback(link.unlink, missing_ok=True)
                variables[name] = str(link)
        yield variables


def _stop(roots: set[psutil.Process]) -> None:
    """Disconnects from Ray and kills its processes, workers included."""
    import ray

    family = with_descendants(roots)
    with compat.stopping_without_sigterm():
        ray.shutdown()
    for process in family:
        with suppress(psutil.Error):
            process.kill()


def start_ray(stack: ExitStack, options: dict[str, Any], *, has_dashboard: bool) -> tuple[str | None, str]:
    """Starts a Ray that listens on loopback only, with a second try if the first fails.

    A raylet gives up if its agents take more than a fixed time to start, as they can on a busy machine.

    Args:
        stack: Stops Ray when it closes.
        options: Further arguments for `ray.init`.
        has_dashboard: Whether to start the dashboard.

    Returns:
        The dashboard's address, and a scratch folder that is deleted with Ray.
    """
    try:
        with ExitStack() as first_try:
            started = _start_once(first_try, options, has_dashboard=has_dashboard)
            stack.enter_context(first_try.pop_all())
            return started
    except SearchFailed as error:
        logger.debug("Starting Ray again, after: %s", error)
    return _start_once(stack, options, has_dashboard=has_dashboard)


def _start_once(stack: ExitStack, options: dict[str, Any], *, has_dashboard: bool) -> tuple[str | None, str]:
    import ray

    scratch = tempfile.mkdtemp(prefix="tuner-ray-")
    variables = own_ray_variables(scratch) | LOOPBACK_ONLY
    variables |= stack.enter_context(short_temp_paths())
    roots: set[psutil.Process] = set()
    left_out: dict[str, list[str]] = {}
    with children_shielded():
        stack.enter_context(reaped_afterwards(scratch))
        stack.callback(_stop, roots)
        others = set(psutil.Process().children())
        try:
            with (
                changed_environment(variables),
                suppressed_stderr(),
                compat.only_essential_services(left_out),
                compat.trusting_the_installation(),
            ):
                context: Any = ray.init(
                    "local",
                    include_dashboard=None if has_dashboard else False,  # True would insist that it is up
                    dashboard_host=LOOPBACK,
                    dashboard_port=0,
                    **compat.BIND_TO_LOOPBACK,
                    **_resource_options(),
                    **options,
                )
        except Exception as error:  # Ray raises a bare Exception when its start times out
            reason = str(error).strip().partition("\n")[0].rstrip(".:") or type(error).__name__
            raise SearchFailed(
                f"Ray could not start: {reason}. Nothing was lost. If the machine is busy, run the command again."
            ) from None
        finally:
            roots.update(set(psutil.Process().children()) - others)
    logger.debug("Started an embedded Ray, with its home in %s", scratch)
    if not has_dashboard:
        return None, scratch
    if context.dashboard_url:  # this Ray has started it anyway
        return context.dashboard_url, scratch
    commands = [left_out[name] for name in compat.DASHBOARD_SERVICES if name in left_out]
    with children_shielded():  # its thread inherits the mask
        dashboard = stack.enter_context(closing(LateDashboard(commands, os.environ | variables)))
    return dashboard.address, scratch
