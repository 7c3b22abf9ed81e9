"""LCBench, through YAHPO Gym's surrogate (Pfisterer et al. 2022; training runs by Zimmer et al. 2021)."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from .problem import Config, Problem, Range

EPOCHS = 52
RANGES: dict[str, Range] = {  # the model reads them in this order, after the epoch
    "batch_size": Range("logint", 16, 512),
    "learning_rate": Range("loguniform", 1e-4, 0.1),
    "momentum": Range("uniform", 0.1, 0.99),
    "weight_decay": Range("uniform", 1e-5, 0.1),
    "num_layers": Range("int", 1, 5),
    "max_units": Range("logint", 64, 1024),
    "max_dropout": Range("uniform", 0.0, 1.0),
}
MAX_LAYERS = 4


def trusted_bounds(key: str) -> tuple[float, float]:
    """The surrogate has artefacts near the ends of each range, so the outer twentieths are cut off."""
    span = RANGES[key]
    if key == "num_layers":
        return span.low, MAX_LAYERS
    padding = 0.5 if span.is_integer else 0
    spacing = np.geomspace if span.is_log else np.linspace
    marks = spacing(span.low - padding, span.high + padding, 21)
    if span.is_integer:
        marks = marks.round()
    return marks[1], marks[-2]


class LCBench:
    """The surrogate in a folder, and the tasks that its reference.json lists."""

    def __init__(self, folder: Path) -> None:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        settings.log_severity_level = 3
        self._model = onnxruntime.InferenceSession(str(folder / "model.onnx"), settings)
        self._task_codes = json.loads((folder / "encoding.json").read_text())["OpenML_task_id"]
        self._bounds = np.array([trusted_bounds(key) for key in RANGES])
        self.tasks = json.loads((folder / "reference.json").read_text())["tasks"]

    def in_epochs(self, task: str) -> Problem:
        return Problem(task, "max", EPOCHS, 20, RANGES, partial(self._curve, task), partial(self._regret, task))

    def in_seconds(self, task: str) -> Problem:
        """The same task with a budget in time: that of ten trainings of a typical config."""
        rng = np.random.default_rng(0)
        configs = [{key: span.draw(rng) for key, span in RANGES.items()} for _ in range(100)]
        typical = float(np.mean([self._seconds(task, config) for config in configs]))
        return replace(self.in_epochs(task), trainings=10, seconds=lambda config: self._seconds(task, config) / typical)

    def _predict(self, task: str, config: Config, epochs: list[int]) -> np.ndarray:
        features = np.empty((len(epochs), 1 + len(RANGES)), dtype=np.float32)
        features[:, 0] = epochs
        features[:, 1:] = np.clip([config[key] for key in RANGES], *self._bounds.T)
        codes = np.full((len(epochs), 1), self._task_codes[task], dtype=np.int32)
        return np.asarray(self._model.run(None, {"x_cat": codes, "x_cont": features})[0], dtype=float)

    def _curve(self, task: str, config: Config, seed: int) -> np.ndarray:
        # The surrogate's first epoch is an artefact too: the curve starts at its second and repeats its last.
        return self._predict(task, config, [*range(2, EPOCHS + 1), EPOCHS])[:, 1] / 100

    def _seconds(self, task: str, config: Config) -> float:
        return float(self._predict(task, config, [EPOCHS])[0, 0])

    def _regret(self, task: str, config: Config, score: float) -> float:
        ends = self.tasks[task]
        return float((ends["optimum"] - score) / (ends["optimum"] - ends["worst"]))
