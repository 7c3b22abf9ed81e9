"""Tell two interleaved spirals apart. Replace the data, the model and the loss with your own."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import tuner


def spirals(count: int = 2000) -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    label = torch.arange(count) % 2
    radius = torch.rand(count, generator=generator)
    angle = 3 * torch.pi * radius + torch.pi * label
    points = 3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    return TensorDataset(points + 0.1 * torch.randn(count, 2, generator=generator), label)


class Spirals(tuner.Task):
    def setup(self, config: dict[str, Any], trial: tuner.Trial) -> None:
        train, valid = trial.split(trial.cached("data", spirals), valid=0.25)
        width = config["model"]["width"]
        layers = [nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2)]
        self.model = trial.prepare(nn.Sequential(*layers))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=config["lr"])
        self.train_data = trial.loader(train, batch_size=config["batch_size"], shuffle=True)
        self.valid_data = trial.loader(valid, batch_size=512)

    def loss(self, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        points, label = batch
        logits = self.model(points)
        return {"loss": cross_entropy(logits, label), "accuracy": (logits.argmax(1) == label).float().mean()}
