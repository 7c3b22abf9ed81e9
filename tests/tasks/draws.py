"""Gives the trackers one of everything."""

import torch
from noisy import Noisy

import tuner


class Draws(Noisy):
    def loss(self, batch):
        terms = super().loss(batch)
        return terms | {"ap": tuner.PrecisionRecall(batch[0].sum(1).sigmoid(), batch[1] > 0)}

    def evaluate(self, trial):
        return super().evaluate(trial) | {"picture": tuner.Image(torch.eye(8)), "words": "<script>alert(1)</script>"}
