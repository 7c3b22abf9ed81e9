"""Times one update in tuner's loop and in a plain one."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from scripts.gpu_benchmark.plain_loop import PlainLoop
from scripts.gpu_benchmark.task import Benchmarked
from scripts.gpu_benchmark.workloads import WORKLOADS
from tuner.runners.task.isolation import isolated
from tuner.runners.task.standalone import LocalFiles
from tuner.spec.settings.blocks import Loop, Objective
from tuner.training.interfaces import TrainerConfig
from tuner.training.trainer import Trainer

ROUNDS = 3  # after one that warms up


def update_milliseconds(name: str, device: torch.device) -> dict[str, float]:
    """Returns the time of an update, with the drawing of its batch, in the plain loop, in tuner's, and with a graph."""
    config = {"workload": name, "lr": 3e-4, "dropout": 0.1}
    workload = WORKLOADS[name]
    seconds = {}
    for side in ("plain", "tuner", "graph"):
        loop = Loop.model_validate({"length": "100 epochs", "precision": workload.precision, "graph": side == "graph"})
        with isolated(loop), tempfile.TemporaryDirectory() as folder:
            if side == "plain":
                seconds[side] = _median_seconds(PlainLoop(config, device).train_epoch, device)
                continue
            settings = TrainerConfig(config, loop, Objective(metric="loss", mode="min"), seed=0)
            trainer = Trainer(Benchmarked, settings, files=LocalFiles(Path(folder)), device=device)
            trainer.set_up()
            seconds[side] = _median_seconds(_epoch_of(trainer, workload.batches), device)
            trainer.close()
            if (graph := trainer.components.graph) and graph.obstacle:
                raise RuntimeError(f"{name} was not replayed, since {graph.obstacle}")
    return {side: 1e3 * taken / workload.batches for side, taken in seconds.items()}


def _epoch_of(trainer: Trainer, batches: int) -> Callable[[], None]:
    def train_epoch() -> None:
        for _ in range(batches):
            trainer.train_step(lambda seconds: seconds)

    return train_epoch


def _median_seconds(train_epoch: Callable[[], None], device: torch.device) -> float:
    times = []
    for _ in range(1 + ROUNDS):
        began = time.perf_counter()
        train_epoch()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])
