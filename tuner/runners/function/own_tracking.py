"""Keeps what a trial's code logs to W&B or MLflow in the trial's folder, from where the follower takes it.

So no server can hold training up, and a trial has one run however often it starts. A command's own process is hooked by
`command/startup/tuner_hooks`. This module does the same for a function, which runs in the worker.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tuner.core.states import AttemptKind
from tuner.core.tracking import RESUMES_FILE, RESUMES_VARIABLE
from tuner.planning.attempts import Attempt
from tuner.runners.base import WorkerContext
from tuner.runners.command.inputs.folders import trial_folders
from tuner.runners.command.inputs.wandb_agent import hand_over_wandb_files, mlflow_variables, trials_wandb_id
from tuner.runners.command.startup.tuner_hooks import mlflow_store
from tuner.runners.command.startup.tuner_hooks.wandb_calls import write_calls_down
from tuner.runners.tracker_logs import hide_in_tracker_logs
from tuner.secrets.saved_files import filled_meanwhile
from tuner.spec.settings.blocks import Tracking


class _AfterImport:
    """An entry of `sys.meta_path` that hands a package to a hook once it is imported, or at once if it is already."""

    def __init__(self, package: str, hook: Callable[[Any], None], cleanup: ExitStack) -> None:
        self._package: str | None = package
        self._hook = hook
        if package in sys.modules:
            hook(sys.modules[package])
        else:
            sys.meta_path.insert(0, self)
            cleanup.callback(sys.meta_path.remove, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._package:
            return None
        self._package = None  # so that the other finders are asked
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._package = name
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_hook(module: Any) -> None:
            execute(module)
            self._hook(module)

        spec.loader.exec_module = execute_and_hook
        return spec


def _replace(owner: Any, name: str, value: Any, cleanup: ExitStack) -> None:
    cleanup.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _keep_wandb(folder: Path, run_id: str, cleanup: ExitStack) -> None:
    mode = "disabled" if os.environ.get("WANDB_MODE") == "disabled" else "offline"
    os.environ.update(WANDB_MODE=mode, WANDB_DIR=str(folder), WANDB_CONSOLE="off", WANDB_ERROR_REPORTING="false")
    os.environ.setdefault("WANDB_SILENT", "true")  # or it would ask the user to sync this part
    cleanup.callback(hand_over_wandb_files, folder)
    ids = iter([run_id])  # further runs may be open at the same time, so they need ids of their own

    def hook(wandb: Any) -> None:
        if not hasattr(wandb, "sdk"):  # a file or a folder of the user's that has the same name
            return
        original = wandb.init

        def init(*args: Any, **options: Any) -> Any:
            # A module may keep this function for later trials, so the folder comes from the environment.
            if "disabled" not in (options.get("mode"), os.environ.get("WANDB_MODE")):
                options |= {"mode": "offline", "dir": os.environ.get("WANDB_DIR"), "id": next(ids, None)}
            run = original(*args, **options)
            write_calls_down(run)
            return run

        _replace(wandb, "init", init, cleanup)
        _replace(wandb, "login", lambda *_, **__: True, cleanup)
        cleanup.callback(wandb.teardown)  # so that the next trial's W&B reads the environment anew
        cleanup.callback(wandb.finish)

    _AfterImport("wandb", hook, cleanup)


def _keep_mlflow(folder: Path, tracking: Tracking, cleanup: ExitStack) -> None:
    os.environ.update(mlflow_variables(folder, os.environ, tracking))
    os.environ.pop("MLFLOW_EXPERIMENT_ID", None)

    def hook(mlflow: Any) -> None:
        def end_runs() -> None:
            while mlflow.active_run():
                mlflow.end_run()

        for name in mlflow_store.WRAPPERS:
            mlflow_store.hook_module(importlib.import_module(name))
        mlflow_store.forget_stores()
        _replace(mlflow.tracking.fluent, "_active_experiment_id", None, cleanup)
        cleanup.callback(end_runs)

    _AfterImport("mlflow", hook, cleanup)


@contextmanager
def own_tracking_kept(context: WorkerContext, attempt: Attempt) -> Iterator[None]:
    """Redirects a function's own calls to the trackers that the search has on. The caller puts the environment back."""
    tracking = context.settings.tracking
    with ExitStack() as cleanup:
        if tracking.wandb or tracking.mlflow:
            if attempt.kind is AttemptKind.TRAIN:
                folder = cleanup.enter_context(trial_folders(context.store, attempt)).own
                cleanup.enter_context(filled_meanwhile(folder))
                cleanup.callback(hide_in_tracker_logs, folder)
            else:
                folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            os.environ[RESUMES_VARIABLE] = str(folder / RESUMES_FILE)
            if tracking.wandb:
                _keep_wandb(folder, trials_wandb_id(context, attempt), cleanup)
            if tracking.mlflow:
                _keep_mlflow(folder, tracking, cleanup)
        yield
