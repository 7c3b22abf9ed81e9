"""Hears the scalars that W&B syncs from TensorBoard, where the worker would not find their event files."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from tuner_connection import WANDB_DIR_VARIABLE, WANDB_LOG

from .wandb_metrics import history_of
from .wrapping import call_after


def _is_read_by_worker(folder: Path) -> bool:
    own_folders = [Path(os.environ[name]).resolve() for name in (WANDB_DIR_VARIABLE, "PWD") if name in os.environ]
    return any(own in (folder, *folder.parents) for own in own_folders)


def _hear_event(writer: Any, event: Any) -> None:
    wandb: Any = sys.modules.get("wandb")
    if not getattr(wandb, "run", None) or not wandb.patched["tensorboard"]:
        return
    folder = Path(writer.get_logdir()).resolve()
    if _is_read_by_worker(folder):
        return
    metrics = {}
    for value in event.summary.value:
        if value.HasField("simple_value"):
            metrics[value.tag] = value.simple_value
        elif value.metadata.plugin_data.plugin_name == "scalars":
            for number in (*value.tensor.float_val, *value.tensor.double_val):
                metrics[value.tag] = number
    history_of(wandb.run).send(WANDB_LOG, metrics, event.step, context=folder.name)


def hook_writer(module: Any) -> None:
    """Listens to the `EventFileWriter` of TensorBoard or tensorboardX."""
    call_after(module.EventFileWriter, "add_event", _hear_event)
