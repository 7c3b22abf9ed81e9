"""Shows a command what W&B's own agent would show it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tuner.runners.base import WorkerContext
from tuner.search.attempts import Attempt
from tuner.spec.macros import WANDB_FILE, tuned_values
from tuner.spec.writer import as_yaml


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
    file.write_text(as_yaml({"wandb_version": 1, **wrapped}), "utf-8")
    defaults = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables = {name: environment.get(name, value) for name, value in defaults.items()}
    yield variables | {"WANDB_DIR": str(trial_dir), "WANDB_SWEEP_PARAM_PATH": str(file)}
    if not (trial_dir / "wandb").exists():
        file.unlink(missing_ok=True)
