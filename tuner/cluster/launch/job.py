"""Submits a search as a Ray Job, and follows its log."""

from __future__ import annotations

import json
import logging
import re
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tuner.cluster.launch.job_start import KEY_VARIABLE, UMASK_VARIABLE, seal_variables
from tuner.cluster.runtime.connection import TOKEN_FIX
from tuner.cluster.runtime.environment import changed_environment
from tuner.cluster.runtime.network import check_reachable
from tuner.engine.interruption import Interruption
from tuner.engine.provenance import JOB_ORIGIN, check_pip_has_no_secret, declared_variables, origin_of, snapshot_of
from tuner.errors import InputError, SearchFailed
from tuner.record.code.snapshot import PACKAGES, PROJECT, Snapshot
from tuner.record.text import printable
from tuner.record.values import encode
from tuner.secrets.jobs import JOB_SECRETS
from tuner.secrets.redaction import redact
from tuner.secrets.rules import is_setting
from tuner.spec.commands.command import FROM_SWEEP, Command
from tuner.spec.files.writer import as_yaml
from tuner.spec.loading.secret_values import PARTS_FOR_TRIALS
from tuner.spec.search_file import SearchFile
from tuner.spec.task_source import task_key
from tuner.storage.store import closed_modes
from tuner.storage.uris import is_uri, without_secrets

logger = logging.getLogger(__name__)

SEARCH_FILE = f"{PROJECT}/.submitted.yaml"
STOP_SECONDS = 600  # how long Ray lets a stopped job save; its default is 3
MAX_SILENCE_SECONDS = 120
DEFAULT_PORTS = {"http": 80, "https": 443}


def _client(address: str) -> Any:
    """Returns a client of the Jobs API that has answered once, or raises InputError with the reason."""
    from ray.job_submission import JobSubmissionClient

    logging.getLogger("ray").setLevel(logging.CRITICAL)
    try:
        url = urlsplit(address)
        check_reachable(url.hostname or "", url.port or DEFAULT_PORTS[url.scheme], address)
        with changed_environment({"RAY_ADDRESS": address, "RAY_API_SERVER_ADDRESS": address}):
            client = JobSubmissionClient(address)
        client.list_jobs()
    except InputError:
        raise
    except Exception as error:  # Ray raises a different class for each way of being refused
        if re.search(r"\b40[13]\b|auth", f"{type(error).__name__} {error}", re.IGNORECASE):
            raise InputError(f"--address: {address} refused the token. {TOKEN_FIX}") from None
        raise InputError(
            f"--address: {address} is not a Ray dashboard ({error}). Its port is 8265 by default."
        ) from None
    return client


def _pack(spec: SearchFile, snapshot: Snapshot, folder: Path) -> None:
    """Writes the code, and one search file with its bases and overrides merged. Both have placeholders for secrets."""
    (folder / PROJECT).mkdir()
    for name in snapshot.files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(snapshot.content(name))
    environment = spec.settings.environment
    packages = [f"../{PACKAGES}/{package.name}" for package in spec.packages]
    # The anchors under x- keys have been expanded, and may hold the values of variables.
    whole = {key: value for key, value in spec.document.data.items() if not key.startswith("x-") or key == FROM_SWEEP}
    whole |= {"name": spec.name, "storage": spec.storage}
    if not isinstance(spec.task, Command):
        whole[task_key(whole)] = str(spec.task)
    whole["environment"] = {"packages": packages, "variables": list(environment.variables)}
    whole = {key: part if key in PARTS_FOR_TRIALS else spec.secrets.take(part, key) for key, part in whole.items()}
    (folder / SEARCH_FILE).write_text(as_yaml(whole), "utf-8")


def _entrypoint(*, retry_failed: bool) -> str:
    """Returns the job's shell command.

    It uses the cluster's own Python if that has Ray, as in any image. Otherwise it uses this process's Python, which
    serves a cluster on this machine.
    """
    has_ray = shlex.quote("import importlib.util, sys; sys.exit(not importlib.util.find_spec('ray'))")
    python = f"$(python -c {has_ray} 2>/dev/null && echo python || echo {shlex.quote(sys.executable)})"
    arguments = [SEARCH_FILE]
    if retry_failed:
        arguments.append("--retry-failed")
    return f'exec "{python}" -m tuner.cluster.launch.job_start {shlex.join(arguments)}'


def _job_id(name: str) -> str:
    """Returns the search's name, in the characters that Ray allows, followed by the time."""
    safe_name = re.sub(r"[^A-Za-z0-9_-]+", "-", name)
    moment = datetime.now().strftime("%Y%m%d-%H%M%S-%f")[:-3]
    return f"{safe_name}-{moment}"


def _runtime_env(spec: SearchFile, folder: str, key: str) -> dict[str, Any]:
    """Returns what Ray keeps as the job's description, and shows to all users of the cluster."""
    # Libraries read their settings as a worker starts. Ray would expand a `$`, and has no way to escape one.
    variables = {
        name: value
        for name, value in declared_variables(spec).items()
        if is_setting(name) and name not in spec.secrets.variables and "$" not in value
    }
    variables |= {
        KEY_VARIABLE: key,
        "RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS),
        "PYTHONUNBUFFERED": "1",
    }
    runtime_env: dict[str, Any] = {
        "working_dir": folder,
        "py_modules": [str(Path(__file__).parents[2])],
        "env_vars": variables,
    }
    if spec.settings.environment.pip:
        runtime_env["pip"] = spec.settings.environment.pip
    return runtime_env


def _not_accepted(address: str, error: Exception) -> SearchFailed:
    """Returns the error for a submission that has failed. Ray's own holds the server's whole traceback."""
    logger.debug("The submission has failed: %s", error)
    text = str(error).rstrip(". \n")
    reason = text.rpartition("\n")[2]
    return SearchFailed(
        f"The cluster at {address} did not take the job: {reason}. "
        "Check that its head node and its job agent are up, and run the command again."
    )


def submit(spec: SearchFile, address: str, *, detach: bool, retry_failed: bool, say: Callable[[str], None]) -> int:
    """Submits the search as a Ray Job.

    Args:
        spec: The search file.
        address: The URL of the cluster's dashboard.
        detach: Whether to return at once, instead of following the job's log.
        retry_failed: Whether trials that crashed earlier train again.
        say: Shows a line.

    Returns:
        The job's exit code, or 0 for a detached job.
    """
    variables = declared_variables(spec)
    check_pip_has_no_secret(spec)
    client = _client(address)
    snapshot = snapshot_of(spec)
    if warning := snapshot.size_warning():
        print(printable(f"warning: {warning}"), file=sys.stderr, flush=True)
    job = _job_id(spec.name)
    logger.debug("Uploading %d files for the job %s", len(snapshot.files), job)
    with tempfile.TemporaryDirectory() as folder:
        _pack(spec, snapshot, Path(folder))
        variables[JOB_ORIGIN] = json.dumps(encode(origin_of(spec) | {"overrides": spec.overrides}))
        variables[JOB_SECRETS] = json.dumps(snapshot.secrets.values | spec.secrets.values)
        variables[UMASK_VARIABLE] = str(closed_modes([*spec.files, *snapshot.files.values()]))
        key = seal_variables(variables, Path(folder))
        try:
            client.submit_job(
                entrypoint=_entrypoint(retry_failed=retry_failed),
                submission_id=job,
                metadata={"name": spec.name},
                runtime_env=_runtime_env(spec, folder, key),
            )
        except (OSError, RuntimeError) as error:
            raise _not_accepted(address, error) from None
    say(f"Submitted the job {job}. Watch it at {address.rstrip('/')}/#/jobs/{job}")
    if not is_uri(spec.storage):
        say(f"The run is {spec.location} on the cluster, which all of its nodes have to share.")
    if detach:
        say(f"Its leaderboard: tuner status {shlex.quote(without_secrets(spec.location))}")
        say(f"To save and stop it: ray job stop {job} --address {shlex.quote(address)}")
        return 0
    with Interruption() as interruption:
        info = _follow(client, job, interruption, say)
    return _exit_code(job, info, interruption.signal)


def _follow(client: Any, job: str, interruption: Interruption, say: Callable[[str], None]) -> Any:
    """Prints the job's log until it ends, and returns its last `JobDetails`. A signal asks the job to stop."""
    printed_length = 0
    answered_at = time.monotonic()
    is_stopping = False
    while True:
        try:
            if interruption.signal and not is_stopping:
                say("Stopping the job: running trials are saving. Press Ctrl-C again to leave it to that.")
                client.stop_job(job)
                is_stopping = True
            info = client.get_job_info(job)
            log = client.get_job_logs(job)
        except (OSError, RuntimeError) as error:
            logger.debug("The cluster did not answer: %s", error)
            if time.monotonic() - answered_at > MAX_SILENCE_SECONDS:
                raise SearchFailed(f"Lost contact with the cluster ({error}). The job {job} may still run.") from None
        else:
            print(printable(redact(log[printed_length:])), end="", flush=True)
            printed_length = max(printed_length, len(log))
            answered_at = time.monotonic()
            if info.status.is_terminal():
                return info
        time.sleep(1)


def _exit_code(job: str, info: Any, own_signal: int | None) -> int:
    """Returns the code that a shell would give for the job's driver."""
    if info.status == "STOPPED":
        return 128 + (own_signal or signal.SIGTERM)
    code = info.driver_exit_code or 0
    if info.status == "FAILED" and not code:
        raise SearchFailed(f"The job {job} did not start: {info.message}")
    if code < 0:  # a signal ended it
        return 128 - code
    return code
