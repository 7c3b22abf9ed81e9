"""Keeps W&B offline whatever a script asks for, and answers the calls that expect a server."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from tuner_connection import WANDB_PLACEHOLDER, WANDB_TRACKED_VARIABLE

from .wrapping import by_name, wrap

ADDRESS = "https://wandb.invalid"  # a reserved name, which never resolves


def _restore_variables() -> None:
    """Scripts set `WANDB_MODE`, and those with folds delete all of W&B's variables."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    if os.environ.get("WANDB_MODE") != "disabled":
        os.environ["WANDB_MODE"] = "offline"


def _setup(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _restore_variables()
    return original(*args, **kwargs)


def _init(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _restore_variables()
    options = by_name(original, args, kwargs)
    settings = options.get("settings")
    mode_in_settings = settings.get("mode") if isinstance(settings, dict) else getattr(settings, "mode", None)
    is_disabled = "disabled" in (options.get("mode") or os.environ["WANDB_MODE"], mode_in_settings)
    options["mode"] = "disabled" if is_disabled else "offline"
    return original(**options)


def _agent(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Runs the function once, since this process is one trial."""
    function = by_name(original, args, kwargs).get("function")
    if function is None:
        raise SystemExit("tuner takes the place of wandb.agent. Give it the command that the agent would run.")
    function()


def _use_artifact(original: Callable[..., Any], run: Any, artifact_or_name: Any, *args: Any, **kwargs: Any) -> Any:
    if run.offline and isinstance(artifact_or_name, str):
        problem = f"The artifact {artifact_or_name} is on W&B's server, and tuner keeps W&B offline."
        if WANDB_TRACKED_VARIABLE in os.environ:
            raise RuntimeError(f"{problem} Under tracking.wandb, fetch it with wandb.Api().artifact(NAME).")
        raise RuntimeError(f"{problem} Set WANDB_MODE=online before you start the search.")
    return run.log_artifact(artifact_or_name)


def _project_url(run: Any) -> str:
    return f"{ADDRESS}/{run.entity}/{run.project}"


def replace_server(wandb: Any, run_class: Any) -> None:
    """Hooks into the `wandb` package and its `Run`."""
    wrap(wandb, "setup", _setup)
    wrap(wandb, "init", _init)
    wrap(wandb, "login", lambda *_, **__: True)
    wrap(wandb, "sweep", lambda *_, **__: WANDB_PLACEHOLDER)
    wrap(wandb, "agent", _agent)

    wrap(wandb.Artifact, "wait", lambda _, artifact, *__, **___: artifact)
    wrap(run_class, "link_artifact", lambda _, run, artifact, *__, **___: artifact)
    wrap(run_class, "use_artifact", _use_artifact)

    recorded_entity = run_class.entity.fget
    run_class.entity = property(lambda run: recorded_entity(run) or WANDB_PLACEHOLDER)
    run_class.path = property(lambda run: f"{run.entity}/{run.project}/{run.id}")
    run_class.project_url = property(_project_url)
    run_class.url = property(lambda run: f"{_project_url(run)}/runs/{run.id}")
    run_class.sweep_url = property(lambda run: run.sweep_id and f"{_project_url(run)}/sweeps/{run.sweep_id}")
    for name in ("url", "project_url", "sweep_url"):
        if hasattr(run_class, f"get_{name}"):  # as older versions spell them
            setattr(run_class, f"get_{name}", getattr(run_class, name).fget)
