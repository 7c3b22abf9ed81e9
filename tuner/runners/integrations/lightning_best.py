"""Carries the best model of each of Lightning's own `ModelCheckpoint`s over a pause.

Its file may be gone by the resume, and Lightning forgets its score if the folder is another, as each logger's is.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from tuner.runners.working_folder.changes import stamp_of

CHECKPOINT = "checkpoint.ckpt"


def _keepers(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.checkpoint_callbacks if hasattr(callback, "best_k_models")]


def _stamp(path: str) -> list[int] | None:
    """Returns the stamp that a file keeps when a resumed trial gets its working folder back, if it exists."""
    return list(stamp_of(os.stat(path))) if os.path.isfile(path) else None


def best_models(trainer: Any) -> list[tuple[str, Any]]:
    """Returns the path and the score of each callback's best model."""
    return [(keeper.best_model_path, keeper.best_model_score) for keeper in _keepers(trainer)]


def save_best_models(trainer: Any, before_batch: list[tuple[str, Any]], folder: Path) -> dict[str, Any]:
    """Copies each best model that is not the present one beside the checkpoint, and returns where each is.

    Args:
        trainer: The trainer.
        before_batch: What `best_models` gave before the latest batch was trained on.
        folder: The checkpoint's folder.
    """
    saved = {}
    for index, (keeper, (path, score)) in enumerate(zip(_keepers(trainer), before_batch, strict=True)):
        stamp = _stamp(keeper.best_model_path)
        if stamp is None:
            continue
        name = CHECKPOINT
        if keeper.best_model_path == path and keeper.best_model_score is score:
            name = f"earlier-best-{index}.ckpt"
            shutil.copyfile(path, folder / name)
        saved[keeper.state_key] = {"name": name, "stamp": stamp}
    return saved


def restore_best_models(trainer: Any, checkpoint: dict[str, Any], saved: dict[str, Any], folder: Path) -> None:
    """Makes the records in a checkpoint that is being loaded name files that hold those models."""
    for keeper in _keepers(trainer):
        record = checkpoint.get("callbacks", {}).get(keeper.state_key)
        if not record:
            continue
        record["dirpath"] = keeper.dirpath
        best = saved.get(keeper.state_key)
        lost = record["best_model_path"]
        if not best or _stamp(lost) == best["stamp"]:
            continue
        os.makedirs(keeper.dirpath, exist_ok=True)
        path = os.path.join(keeper.dirpath, os.path.basename(lost))
        if os.path.exists(path):  # a file of the user's has this name
            descriptor, path = tempfile.mkstemp(".ckpt", f"{Path(lost).stem}-", keeper.dirpath)
            os.close(descriptor)
        shutil.copyfile(folder / best["name"], path)
        record["best_k_models"] = {
            path if key == lost else key: value for key, value in record["best_k_models"].items()
        }
        record.update({key: path for key in ("best_model_path", "kth_best_model_path") if record[key] == lost})
