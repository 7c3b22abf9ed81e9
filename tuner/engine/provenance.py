"""Where a search's code came from, and the check that it imports."""

from __future__ import annotations

import glob
import json
import logging
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from tuner.errors import InputError, TaskError
from tuner.record.code.snapshot import Snapshot, git_state, take_snapshot
from tuner.record.events import DriverStarted
from tuner.record.values import decode
from tuner.runners.code import in_memory
from tuner.runners.code.task_code import check_task
from tuner.runners.import_check import MARK
from tuner.runners.working_folder.image import new_scratch
from tuner.secrets.jobs import job_secrets
from tuner.secrets.redaction import redact
from tuner.spec.commands.command import Command
from tuner.spec.search_file import SearchFile
from tuner.spec.task_source import name_of, task_key
from tuner.storage.uris import is_uri

logger = logging.getLogger(__name__)

JOB_ORIGIN = "TUNER_JOB_ORIGIN"  # set in a submitted job, whose own folder is only a copy
PROBE_SECONDS = 600
_ABOUT_GPUS = re.compile(r"cuda|cudnn|cublas|nvidia|nvml|nccl|triton|rocm|\bhip\b|\bgpus?\b", re.IGNORECASE)
WORKERS_OWN_VARIABLES = {"HOME", "PATH", "CUDA_VISIBLE_DEVICES"}  # never passed on for `${envvar:NAME}`


def origin_of(spec: SearchFile) -> dict[str, Any]:
    """Returns the fields of `DriverStarted` that say where the user's own files are, and a job's overrides."""
    if JOB_ORIGIN in os.environ:
        return dict(decode(json.loads(os.environ[JOB_ORIGIN])))
    folder_from_run = None
    if not is_uri(spec.storage):
        folder_from_run = os.path.relpath(spec.folder, spec.location)
    return {
        "folder": str(spec.folder),
        "search_file": spec.file.name,
        "folder_from_run": folder_from_run,
        "root_from_folder": os.path.relpath(spec.task.root, spec.folder),
        "git": git_state(spec.task.root),
    }


def with_overrides_of_job(spec: SearchFile) -> SearchFile:
    """Returns the search with the overrides that it was submitted with, which a job's own file has merged in."""
    if JOB_ORIGIN in os.environ:
        return replace(spec, overrides=origin_of(spec)["overrides"])
    return spec


def snapshot_of(spec: SearchFile) -> Snapshot:
    """Returns the files to copy into the run.

    The search file stays out, since `environment.variables` may hold secrets. The ledger has the rest of it.
    """
    if spec.task_object is not None:  # a notebook's folder may be a whole home, so only what is imported is copied
        modules = in_memory.local_modules(spec.task.root)
        return take_snapshot(spec.task.root, spec.packages, always=modules, copies_root=False)
    always = [spec.task.file] if spec.task.file else []
    return take_snapshot(spec.task.root, spec.packages, always=always, never=[spec.folder / spec.file.name])


def source_digest(spec: SearchFile, snapshot: Snapshot) -> str:
    """Returns a digest that changes when the task's code is edited."""
    if isinstance(spec.task, Command):
        return snapshot.source_digest(spec.task.words, spec.task.entry)
    if spec.task_object is None:
        return snapshot.source_digest()
    return in_memory.source_digest(spec.task_object)


def has_code_changed(spec: SearchFile, snapshot: Snapshot, earlier: DriverStarted) -> bool:
    """Returns whether the code has been edited since an earlier driver started."""
    if earlier.is_source_python_only:
        return earlier.source != snapshot.source_digest()
    return earlier.source != source_digest(spec, snapshot)


def pickled_task(spec: SearchFile) -> bytes | None:
    """Checks a task that was given as an object, and returns it as the workers get it. Any other gives None."""
    task = spec.task_object
    if task is None:
        return None
    try:
        check_task(task, name_of(task), is_function=not isinstance(task, type))
        return in_memory.pickled(task)
    except TaskError as error:
        raise spec.error(str(error), task_key(spec.document.data)) from None
    except Exception as error:  # pickling runs the user's objects, which may raise anything
        fix = "It uses a global such as an open file, a lock or a connection. Create that inside the task."
        problem = f"{name_of(task)} cannot be sent to the workers ({error})."
        raise spec.error(f"{problem} {fix}", task_key(spec.document.data)) from error


def package_versions() -> dict[str, str]:
    """Returns the version of Python and of every installed package."""
    versions = {"python": platform.python_version()}
    for folder in filter(os.path.isdir, sys.path):  # from the folders' names: reading each one's metadata is slow
        for entry in glob.iglob("*.dist-info", root_dir=folder):
            name, _, version = entry.removesuffix(".dist-info").partition("-")
            versions.setdefault(name, version)
    with suppress(metadata.PackageNotFoundError):
        versions["tuner"] = metadata.version("tuner")
    return versions


def declared_variables(spec: SearchFile) -> dict[str, str]:
    """Returns the environment variables that the search file passes to workers, with their values."""
    values = {}
    if isinstance(spec.task, Command):
        names = set(spec.task.variables) - WORKERS_OWN_VARIABLES
        values = {name: os.environ[name] for name in names if name in os.environ}
    for name, value in spec.settings.environment.variables.items():
        if value is None and name not in os.environ:
            raise spec.error(f"{name} is not set here. Export it, or take it off the list.", "environment", "variables")
        values[name] = os.environ[name] if value is None else value
    return values


def check_pip_has_no_secret(spec: SearchFile) -> None:
    """Raises InputError for credentials in `environment.pip`, which Ray would show to all users of a cluster."""
    if any(redact(requirement) != requirement for requirement in spec.settings.environment.pip):
        problem = "this holds credentials, and Ray shows a job's requirements to all users of the cluster."
        raise spec.error(f"{problem} Put them in each node's .netrc or pip.conf.", "environment", "pip")


def _import_command(spec: SearchFile, scratch: str) -> list[str]:
    """Returns the command that imports the task, and fails if that does."""
    folder = spec.folder
    if JOB_ORIGIN in os.environ and os.path.isdir(original := origin_of(spec)["folder"]):
        folder = Path(original)
    kind = "task" if spec.capabilities.leaves_model else "function"
    arguments = [scratch, kind, spec.task, spec.task.root, folder, *(package.parent for package in spec.packages)]
    return [sys.executable, "-B", "-P", "-m", "tuner.runners.import_check", *map(str, arguments)]


@contextmanager
def import_checked(spec: SearchFile, *, has_other_nodes: bool = False) -> Iterator[None]:
    """Imports the task in a child process while the block runs, and raises InputError afterwards if that failed.

    What only a worker can judge is left to the workers: a task that needs `environment.pip`, and one that asks for a
    GPU on import, which this machine may lack.

    Args:
        spec: The search file.
        has_other_nodes: Whether trials may run on other machines than this one.
    """
    environment = os.environ | declared_variables(spec)
    has_placeholders_in_files = any(":" in name for name in job_secrets())  # only a worker's copy has their values
    is_importable_here = not spec.settings.environment.pip and not has_placeholders_in_files
    if not is_importable_here or spec.task_object is not None or isinstance(spec.task, Command):
        yield
        return
    logger.debug("Checking that %s imports", spec.task)
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with (
        new_scratch() as scratch,
        subprocess.Popen(_import_command(spec, scratch), env=environment, start_new_session=True, **streams) as child,
    ):
        try:
            yield
            output = child.communicate(timeout=PROBE_SECONDS)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            output = f"It was still running after {PROBE_SECONDS} s. Move the work that it does on import into setup."
        finally:
            child.kill()
    if not child.returncode:
        return
    details = redact(output.rpartition(MARK)[2]).rstrip()[-4000:] or f"Its process ended with code {child.returncode}."
    if has_other_nodes and spec.settings.resources.gpu != 0 and _ABOUT_GPUS.search(details):
        logger.debug("The task may need a GPU to import, so that is left to the workers:\n%s", details)
        return
    key = task_key(spec.document.data)
    fault = spec.error(f"{spec.task} cannot be imported. Fix it, or install what it needs:\n{details}", key)
    raise InputError(*fault.faults)
