"""Shows a command what W&B's own agent would show it, and gives MLflow a store."""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tuner.core.files import MARKER
from tuner.core.tracking import RESUMES_FILE, RESUMES_VARIABLE, WANDB_SCRIPT_LOG, wandb_run_id
from tuner.planning.attempts import Attempt
from tuner.runners.base import WorkerContext
from tuner.runners.command import startup
from tuner.runners.command.startup.tuner_connection import (
    SLURM_RANK_VARIABLE,
    WANDB_DIR_VARIABLE,
    WANDB_OFFLINE_VARIABLE,
    WANDB_PLACEHOLDER,
    WANDB_RUN_VARIABLE,
    WANDB_TRACKED_VARIABLE,
)
from tuner.runners.command.startup.tuner_hooks.mlflow_store import STORE_VARIABLE, TRACKED_VARIABLE
from tuner.runners.tracker_logs import hide_in_tracker_logs
from tuner.spec.commands.macros import WANDB_FILE, tuned_values
from tuner.spec.files.writer import as_yaml
from tuner.spec.settings.blocks import Tracking


def _unless_set(environment: Mapping[str, str], defaults: dict[str, str]) -> dict[str, str]:
    return {name: environment.get(name) or value for name, value in defaults.items()}


def _agent_variables(run_id: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that put a script's W&B run into a sweep. It is offline unless `environment` says not."""
    variables = _unless_set(environment, {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"})
    variables |= {"WANDB_SWEEP_ID": WANDB_PLACEHOLDER, "WANDB_RUN_ID": run_id}
    if variables["WANDB_MODE"] in ("offline", "dryrun", "disabled"):
        variables |= _unless_set(environment, {"WANDB_ENTITY": WANDB_PLACEHOLDER, "WANDB_PROJECT": WANDB_PLACEHOLDER})
        variables[WANDB_OFFLINE_VARIABLE] = "1"
    return variables


def repeat_variables(number: int, declared: Collection[str] = ()) -> dict[str, str]:
    """Returns what a W&B script needs, besides `WANDB_SWEEP_PARAM_PATH`, to repeat a trial offline.

    Args:
        number: The trial's number.
        declared: The variables of `environment.variables`, which the user has to set.
    """
    variables = _agent_variables(f"again-{number}", {})
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [*startup.__path__, os.environ.get("PYTHONPATH")]))
    return {name: value for name, value in variables.items() if name == "PYTHONPATH" or name not in declared}


def mlflow_variables(trial_dir: Path, environment: Mapping[str, str], tracking: Tracking) -> dict[str, str]:
    """Returns the variables that give MLflow a store in the trial's folder, unless the user has exported one."""
    variables = _unless_set(environment, {"MLFLOW_DISABLE_TELEMETRY": "true"})
    exported = environment.get("MLFLOW_TRACKING_URI")
    if tracking.mlflow:
        variables[TRACKED_VARIABLE] = exported or tracking.mlflow.uri or ""
    elif exported:
        return variables
    store = (trial_dir / "mlruns").absolute().as_uri()  # files, since MLflow's lightest package has no database
    return variables | {"MLFLOW_TRACKING_URI": store, STORE_VARIABLE: store, "MLFLOW_ALLOW_FILE_STORE": "true"}


def trials_wandb_id(context: WorkerContext, attempt: Attempt) -> str:
    """Returns the id of the W&B run that the follower keeps for this trial."""
    return wandb_run_id(json.loads(context.store.read(MARKER))["id"], attempt.number)


def hand_over_wandb_files(trial_dir: Path) -> None:
    """Renames a script's `.wandb` files, which are now a part of its trial's run and no runs of their own."""
    for file in trial_dir.glob("wandb/offline-run-*/*.wandb"):
        file.rename(file.with_suffix(WANDB_SCRIPT_LOG))


@contextmanager
def wandb_agent(
    context: WorkerContext, attempt: Attempt, inputs: Path, trial_dir: Path, environment: Mapping[str, str]
) -> Iterator[dict[str, str]]:
    """Writes the trial's values into `inputs` as W&B reads them, and gives the variables to add to `environment`.

    The file is kept only if the script starts W&B, since the command that repeats the trial then needs it.
    """
    values = json.loads(json.dumps(tuned_values(attempt.params, attempt.config)))
    wrapped = {key: {"value": value} for key, value in values.items()}
    file = inputs / WANDB_FILE
    was_kept = file.exists()  # by an earlier attempt
    file.write_text(as_yaml({"wandb_version": 1, **wrapped}), "utf-8")

    run_id = f"{secrets.token_hex(4)}-{attempt.number}"
    # With a tracker on, the script logs into the trial's folder whatever is exported, and the follower takes it on.
    tracking = context.settings.tracking
    environment = dict(environment)
    if tracking.wandb:
        run_id = trials_wandb_id(context, attempt)
        if environment.get("WANDB_MODE") != "disabled":
            environment["WANDB_MODE"] = "offline"
    variables = _agent_variables(run_id, environment) | mlflow_variables(trial_dir, environment, tracking)
    variables |= {
        "WANDB_DIR": str(trial_dir),
        "WANDB_SWEEP_PARAM_PATH": str(file),
        WANDB_DIR_VARIABLE: str(trial_dir),
        WANDB_RUN_VARIABLE: run_id,
    }
    if tracking.wandb:
        variables[WANDB_TRACKED_VARIABLE] = "1"
        variables |= _unless_set(environment, {"WANDB_SILENT": "true"})  # or it would ask the user to sync this part
    if tracking.wandb or tracking.mlflow:
        variables[RESUMES_VARIABLE] = str(trial_dir / RESUMES_FILE)
    if SLURM_RANK_VARIABLE in environment:  # the worker's own rank must not silence the command
        variables[SLURM_RANK_VARIABLE] = "0"
    try:
        yield variables
    finally:
        hide_in_tracker_logs(trial_dir)
        if tracking.wandb:
            hand_over_wandb_files(trial_dir)
        if not was_kept and not (trial_dir / "wandb").exists():
            file.unlink(missing_ok=True)
