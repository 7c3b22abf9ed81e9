"""The work that the engine is timed on."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

import tuner


def tiny_problem(lr: float) -> tuple[nn.Module, torch.optim.Optimizer, TensorDataset]:
    x = torch.randn(256, 16, generator=torch.Generator().manual_seed(0))
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
    return model, torch.optim.Adam(model.parameters(), lr=lr), TensorDataset(x, x.sum(1, keepdim=True).tanh())


class Tiny(tuner.Task):
    def setup(self, config: dict[str, Any], trial: tuner.Trial) -> None:
        self.model, self.optimizer, data = tiny_problem(config["lr"])
        self.train_data = trial.loader(data, batch_size=32, shuffle=True)
        self.valid_data = trial.loader(data, batch_size=256)

    def loss(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.model(batch[0]), batch[1])


class Timed(tuner.Task):
    """Each step keeps a core busy for a set time, and notes when it did."""

    def setup(self, config: dict[str, Any], trial: tuner.Trial) -> None:
        self.config = config

    def train_step(self, trial: tuner.Trial) -> None:
        if seconds := self.config["step_seconds"]:
            began, matrix = time.time(), torch.ones(200, 200)
            while time.time() - began < seconds:
                matrix @ matrix
            with open(Path(__file__).with_name(f"busy-{os.getpid()}.txt"), "a") as file:
                print(began, time.time(), file=file)

    def evaluate(self, trial: tuner.Trial) -> dict[str, Any]:
        return {"loss": abs(self.config["lr"] - 0.01) + 1 / trial.steps}
