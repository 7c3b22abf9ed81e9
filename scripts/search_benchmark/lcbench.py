"""LCBench, through YAHPO Gym's surrogate (Pfisterer et al. 2022; training runs by Zimmer et al. 2021)."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from .problem import Problem, Range

EPOCHS = 52
RANGES: dict[str, Range] = {  # the model reads them in this order, after the epoch
    "batch_size": ("logint", 16, 512),
    "learning_rate": ("loguniform", 1e-4, 0.1),
    "momentum": ("uniform", 0.1, 0.99),
    "weight_decay": ("uniform", 1e-5, 0.1),
    "num_layers": ("int", 1, 5),
    "max_units": ("logint", 64, 1024),
    "max_dropout": ("uniform", 0.0, 1.0),
}
MOST_LAYERS = 4


def trusted_bounds(key: str) -> tuple[float, float]:
    """The surrogate has artefacts near the ends of each range, so the outer twentieths are cut off."""
    kind, low, high = RANGES[key]
    if key == "num_layers":
        return low, MOST_LAYERS
    if kind.endswith("int"):
        low, high = low - 0.5, high + 0.5
    marks = np.geomspace(low, high, 21) if kind.startswith("log") else np.linspace(low, high, 21)
    return (round(marks[1]), round(marks[-2])) if kind.endswith("int") else (marks[1], marks[-2])


class LCBench:
    def __init__(self, folder: Path) -> None:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        settings.log_severity_level = 3
        self.model = onnxruntime.InferenceSession(str(folder / "model.onnx"), settings)
        self.task_codes = json.loads((folder / "encoding.json").read_text())["OpenML_task_id"]
        self.reference = json.loads((folder / "reference.json").read_text())
        self.bounds = np.array([trusted_bounds(key) for key in RANGES])

    def searches(self, seeds: int) -> list[tuple[Problem, int]]:
        return [
            (Problem(task, "max", EPOCHS, RANGES, partial(self.curve, task)), 1000 * (10 + repeat) + position)
            for repeat in range(seeds)
            for position, task in enumerate(self.reference["tasks"])
        ]

    def curve(self, task: str, config: Mapping[str, Any], _seed: int) -> Iterator[float]:
        values = np.clip([config[key] for key in RANGES], *self.bounds.T)
        # The surrogate's first epoch is an artefact too: the curve starts at its second and repeats its last.
        features = np.array([[epoch, *values] for epoch in [*range(2, EPOCHS + 1), EPOCHS]], dtype=np.float32)
        codes = np.full((EPOCHS, 1), self.task_codes[task], dtype=np.int32)
        predictions = self.model.run(None, {"x_cat": codes, "x_cont": features})[0]
        return iter((predictions[:, 1].astype(float) / 100).tolist())

    def regret(self, task: str, best: np.ndarray) -> np.ndarray:
        scale = self.reference["tasks"][task]
        return np.asarray((scale["optimum"] - best) / (scale["optimum"] - scale["worst"]))
