"""Hyperparameter tuning on Ray. Names load on first use, so that `import tuner` costs nothing."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tuner.api import load_best, load_ensemble, run, trainable
    from tuner.engine.simulation import simulate
    from tuner.errors import InputError, SearchFailed
    from tuner.runners.calls import get_checkpoint, report
    from tuner.training.evaluation.media import Audio, Image
    from tuner.training.evaluation.metrics import Median, PrecisionRecall, RecallAt
    from tuner.training.task import Task
    from tuner.training.trial import Trial
    from tuner.views.results import open_run

__all__ = [
    "Audio",
    "Image",
    "InputError",
    "Median",
    "PrecisionRecall",
    "RecallAt",
    "SearchFailed",
    "Task",
    "Trial",
    "get_checkpoint",
    "load_best",
    "load_ensemble",
    "open_run",
    "report",
    "run",
    "simulate",
    "trainable",
]

_HOMES = {
    "tuner.api": ["load_best", "load_ensemble", "run", "trainable"],
    "tuner.views.results": ["open_run"],
    "tuner.errors": ["InputError", "SearchFailed"],
    "tuner.engine.simulation": ["simulate"],
    "tuner.runners.calls": ["get_checkpoint", "report"],
    "tuner.training.evaluation.media": ["Audio", "Image"],
    "tuner.training.evaluation.metrics": ["Median", "PrecisionRecall", "RecallAt"],
    "tuner.training.task": ["Task"],
    "tuner.training.trial": ["Trial"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'tuner' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
