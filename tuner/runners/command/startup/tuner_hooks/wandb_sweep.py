"""Shows a script's W&B runs as those of a sweep.

The script finds the agent's variables in its environment. W&B itself does not see the placeholders among them, so a
run's files name no sweep or entity that a server would refuse, and can still be synced.
"""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tuner_connection import (
    WANDB_DIR_VARIABLE,
    WANDB_LOG,
    WANDB_OFFLINE_VARIABLE,
    WANDB_PLACEHOLDER,
    WANDB_RUN_VARIABLE,
    WANDB_TRACKED_VARIABLE,
    send,
)

from . import wandb_metrics, wandb_offline
from .wandb_calls import write_calls_down
from .wrapping import by_name, wrap

_sweep_runs = {os.environ.get(WANDB_RUN_VARIABLE)}  # their ids


@contextmanager
def _without_placeholders() -> Iterator[None]:
    names = ("WANDB_SWEEP_ID", "WANDB_ENTITY", "WANDB_PROJECT")
    hidden = {name: os.environ.pop(name) for name in names if os.environ.get(name) == WANDB_PLACEHOLDER}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _call_without_placeholders(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _without_placeholders():
        return original(*args, **kwargs)


def _start_run(init: Callable[..., Any], options: dict[str, Any]) -> Any:
    try:
        return init(**options)
    except Exception as error:
        if "is in use" not in str(error) or "id" in options:
            raise
    return init(**options, id=uuid.uuid4().hex[:8])  # another run of this trial is still open under the trial's id


def _init(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    options = by_name(original, args, kwargs)
    for option in ("entity", "project"):
        if options.get(option) == WANDB_PLACEHOLDER:  # a logger has copied it from the environment
            del options[option]
    is_in_sweep = os.environ.get("WANDB_SWEEP_ID") == WANDB_PLACEHOLDER
    if WANDB_DIR_VARIABLE in os.environ:
        folder = os.environ[WANDB_DIR_VARIABLE]
        os.environ.setdefault("WANDB_DIR", folder)
        if WANDB_TRACKED_VARIABLE in os.environ:
            options["dir"] = folder  # where the follower can read it while the trial runs
        os.makedirs(os.path.join(folder, "wandb"), exist_ok=True)  # tells the worker that the script has started W&B

    with _without_placeholders():
        for option, variable in (("id", "WANDB_RUN_ID"), ("entity", "WANDB_ENTITY"), ("project", "WANDB_PROJECT")):
            if is_in_sweep and variable in os.environ:  # in a sweep, the agent's values win
                options.pop(option, None)
        run = _start_run(original, options)

    if WANDB_TRACKED_VARIABLE in os.environ:
        write_calls_down(run)
    if is_in_sweep:
        _sweep_runs.add(run.id)
    if not run.disabled:
        send(WANDB_LOG)
        if not run.name:  # the server would have made one up
            run.name = f"run-{run.id}"
    return run


def _show_sweep_id(run_class: Any) -> None:
    recorded = run_class.sweep_id.fget
    recorded_settings = run_class.settings.fget

    def sweep_id(run: Any) -> str | None:
        return recorded(run) or (WANDB_PLACEHOLDER if run.id in _sweep_runs else None)

    def settings(run: Any) -> Any:
        copy = recorded_settings(run)
        if hasattr(copy, "model_copy"):  # older settings are frozen
            copy = copy.model_copy(update={"sweep_id": run.sweep_id})
        return copy

    run_class.sweep_id = property(sweep_id)
    run_class.settings = property(settings)


def hook_wandb(wandb: Any) -> None:
    """Hooks into the `wandb` package."""
    if not hasattr(wandb, "sdk"):  # a file of the user's that has the same name
        return
    run_class = wandb.sdk.wandb_run.Run
    for owner, name in ((wandb, "setup"), (wandb, "login"), (wandb.Api, "__init__")):  # each reads the environment
        wrap(owner, name, _call_without_placeholders)
    wrap(wandb, "init", _init)
    _show_sweep_id(run_class)
    wandb_metrics.listen_to(run_class)
    if WANDB_OFFLINE_VARIABLE in os.environ:
        wandb_offline.replace_server(wandb, run_class)
