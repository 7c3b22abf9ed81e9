"""The problem as a task. It is repeatable, and uses all three generators, so that an inexact resume shows."""

import random
from typing import Any

import numpy as np
import torch
from line import BATCH_SIZE, EXAMPLES, Weights

import tuner


class SeededWeights(Weights):
    def noise(self) -> torch.Tensor:
        return 0.5 * torch.randn_like(self.weight) + 0.1 * (random.random() - np.random.rand())


class Line(tuner.Task):
    def setup(self, config: dict[str, Any], trial: tuner.Trial) -> None:
        self.model = trial.prepare(SeededWeights())
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=config["lr"])
        self.schedule = trial.schedule(torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99))
        self.train_data = trial.loader(EXAMPLES, batch_size=BATCH_SIZE, shuffle=True)
        self.valid_data = trial.loader(EXAMPLES, batch_size=BATCH_SIZE)

    def loss(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return self.model(**batch)
