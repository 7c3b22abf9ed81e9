"""Uses every source of randomness, a schedule and state of its own, so that any inexact resume shows."""

import os
import random
import signal
import time

import numpy as np
import torch
from notes import is_first_time, note
from torch import nn

import tuner


class Points(torch.utils.data.Dataset):
    def __init__(self, size, jitter):
        generator = torch.Generator().manual_seed(size)
        self.x, self.jitter = torch.randn(size, 4, generator=generator), jitter

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = self.jitter * (torch.randn(4) + random.random() + np.random.rand())
        return self.x[index] + noise, self.x[index].sum(0, keepdim=True).sin()


class Noisy(tuner.Task):
    def setup(self, config, trial):
        self.config = config
        self.model = trial.prepare(
            nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(config["dropout"]), nn.Linear(8, 1))
        )
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=config["lr"])
        data = Points(41, config["dropout"] / 10)
        self.train_data = trial.loader(data, batch_size=8, shuffle=True, num_workers=config["loader_workers"])
        self.valid_data = trial.loader(Points(13, 0), batch_size=4)
        self.schedule = trial.schedule(torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, trial.total_steps))
        self.state["seen"] = 0

    def loss(self, batch):
        trial = self.trial
        if self.training:
            time.sleep(self.config["sleep"])
            self.state["seen"] += 1
            note(
                "steps",
                trial=trial.number,
                step=trial.steps,
                rank=trial.rank,
                node=os.environ.get("RAY_RAYLET_PID", os.getppid()),
            )
            is_last_rank = trial.rank == trial.world_size - 1
            if trial.steps == self.config["die_at"] and is_last_rank and is_first_time(trial.number):
                os.kill(os.getpid(), signal.SIGKILL)
            if trial.steps == self.config["raise_at"] and is_last_rank:
                raise ValueError("only this rank")
        x, y = batch
        return {"loss": (self.model(x) - y).square().mean() * (1 + self.state["seen"] / 1000)}
