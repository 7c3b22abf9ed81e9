"""Checks that the built-in loop can use the GPUs that a search asks for."""

from __future__ import annotations

from tuner.spec.files.document import Document
from tuner.spec.settings.blocks import Resources


def check_gpus_of_task(document: Document, resources: Resources) -> None:
    """Reports ranks that would share a card, and warns of cards that would stay idle."""
    gpu = resources.gpu
    if gpu == "auto":
        return
    if 0 < gpu < 1 and resources.workers > 1:
        message = "a trial's ranks cannot share a GPU, since NCCL refuses that. Write `gpu: 1`, or `workers: 1`."
        document.fault(("resources", "gpu"), message)
    if gpu > 1:
        document.warn(
            ("resources", "gpu"),
            f"each rank trains on one GPU, so the other {gpu - 1:g} stay idle unless the task uses them itself. "
            f"To train on all of them, write `gpu: 1` and `workers: {gpu * resources.workers:g}`.",
        )
