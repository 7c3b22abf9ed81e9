"""`tuner best --export` for a `Task`: what its own `export` writes, or else its tensors as safetensors."""

from __future__ import annotations

import stat
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from tuner.errors import InputError, SearchFailed
from tuner.record.results import Result
from tuner.record.run import Run
from tuner.record.trials import KeptFile
from tuner.runners.failures import users_traceback
from tuner.runners.task.artifacts import read_state
from tuner.runners.task.loading import load_task
from tuner.training.state.exports import model_tensors

WEIGHTS = "weights.safetensors"


def write_model(run: Run, result: Result, folder: Path) -> None:
    """Writes the result's model into an empty folder."""
    usual_mode = folder.stat().st_mode & 0o666
    weights = run.weights(result.training, result.repeat)
    tensors = _tensors_to_export(run, weights)
    if tensors is None:
        _call_export(run, result, weights, folder)
    else:
        try:
            save_file(tensors, folder / WEIGHTS)
        except SafetensorError as error:  # which is how it reports a full disk
            raise OSError(str(error)) from error
    # safetensors makes files that only their owner can read.
    for file in folder.rglob("*"):
        if file.is_file() and not file.is_symlink():
            file.chmod(stat.S_IMODE(file.stat().st_mode) | usual_mode)


def _call_export(run: Run, result: Result, weights: KeptFile, folder: Path) -> None:
    try:
        task = load_task(run, result.training, result.repeat, weights, device=None)
        with torch.no_grad():
            task.export(folder)
    except Exception as error:
        raise SearchFailed(
            f"{run.store}: the task's export failed. The weights are safe, and tuner.load_best gives the task with "
            f"them.\n{users_traceback(error)}"
        ) from error


def _tensors_to_export(run: Run, weights: KeptFile) -> dict[str, torch.Tensor] | None:
    """Returns the model's tensors by name, or None if its task has an `export` of its own."""
    saved = read_state(run.store, weights.saved)
    if saved["has_export"]:
        return None
    tensors = model_tensors(saved)
    if not tensors:
        raise InputError(
            f"{run.store}: the winner has no tensors to export. Keep the model's modules or tensors on the task, "
            "and out of `transient`. `tuner best` gives its config."
        )
    # safetensors refuses tensors that share memory, as tied weights do.
    return {name: tensor.to_dense().contiguous().clone() for name, tensor in tensors.items()}
