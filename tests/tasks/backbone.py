"""A small head on a frozen backbone of 2 MB, whose last layer is tied to its first."""

import os
import signal
from pathlib import Path

import torch
from torch import nn

import tuner

WIDTH = 512


def backbone(seed):
    generator = torch.Generator().manual_seed(seed)
    layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3)))
    layers[2].weight = layers[0].weight
    for weight in layers.parameters():
        weight.data = torch.randn(WIDTH, WIDTH, generator=generator) / WIDTH**0.5
    return layers


class Backbone(tuner.Task):
    def setup(self, config, trial):
        self.config = config
        self.backbone = trial.prepare(backbone(config["backbone"]), frozen=True)
        if trial.is_loading:  # so that only the run's files can make it right
            for weight in self.backbone.parameters():
                weight.data.zero_()
        self.head = trial.prepare(nn.Linear(WIDTH, 1))
        self.ballast = nn.Parameter(torch.zeros(config["ballast"]))
        if config["source"]:
            both = nn.ModuleDict({"backbone": self.backbone, "head": self.head})
            trial.optimizers(both, {"lr": 0, "warm_start": config["source"]})
        self.optimizer = torch.optim.Adam([*self.head.parameters(), self.ballast], lr=config["lr"])
        inputs = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(0))
        rows = torch.utils.data.TensorDataset(inputs, inputs[:, :1])
        self.train_data = trial.loader(rows, batch_size=8, shuffle=True)
        self.valid_data = trial.loader(rows, batch_size=16)

    def loss(self, batch):
        inputs, targets = batch
        return (self.head(self.backbone(inputs)) - targets).square().mean() + (self.ballast - 1).square().mean()

    def train_step(self, trial):
        if trial.steps == self.config["change_at"]:
            self.backbone[1].weight.data.numpy()[7, 7] += 1  # which no version counter sees
        if trial.steps == self.config["die_at"] and not (died := Path(__file__).with_name(".died")).exists():
            died.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if trial.steps == self.config["raise_at"]:
            raise ValueError("as asked")
        trial.update(self.loss)
