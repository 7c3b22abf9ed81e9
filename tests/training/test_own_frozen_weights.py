"""A resume and a final evaluation read only those frozen tensors that the task no longer has."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from tests.training.conftest import Training
from tests.training.tasks import Regression
from tuner.runners.task import artifacts
from tuner.training.checkpoint import frozen


class TwoLayers(Regression):
    """Changes its frozen layers after the first step, and is at its best after the third."""

    def setup(self, config, trial):
        super().setup(config, trial)
        self.layers = nn.ModuleList([nn.Linear(100, 100, bias=False) for _ in range(2)]).requires_grad_(False)

    def train_step(self, trial):
        if trial.steps == 0 and self.config["change"] != "none":
            self.layers[0].weight.copy_(self.layers[1].weight + 1)
        if trial.steps == 0 and self.config["change"] == "a swap":
            self.layers[0], self.layers[1] = self.layers[1], self.layers[0]
        if trial.steps == 4 and self.config["change"] != "none":
            self.layers[1].weight.mul_(2)
        trial.update(self.loss)

    def evaluate(self, trial):
        sums = [layer.weight.sum().item() for layer in self.layers]
        return {"loss": (0 if trial.is_final else abs(trial.steps - 3)) + (sums[0] + 2 * sums[1]) / 1e6}


@pytest.mark.parametrize(("change", "reads"), [("none", 0), ("values", 2), ("a swap", 4)])
def test_only_what_differs_is_read(train, monkeypatch, change, reads):
    monkeypatch.setattr(frozen, "MIN_TOTAL_BYTES", 0)
    loop = {"length": "6 steps", "evaluate_every": "1 step", "final": "all"}
    straight = train(TwoLayers, {"change": change}, **loop)
    place = replace(straight.place, shares_frozen_tensors=True)
    paused = Training(place, replace(straight.attempt, id="paused"), pause_at=4)

    read = []
    read_shared = artifacts.read_shared
    monkeypatch.setattr(artifacts, "read_shared", lambda store, file: read.append(file) or read_shared(store, file))
    resumed = paused.resumed()
    assert resumed.weights.shared
    assert len(read) == reads
    assert resumed.scores == straight.scores
    assert resumed.of("final")[0]["metrics"]["loss"] == straight.best
    torch.testing.assert_close(resumed.task.layers.state_dict(), straight.task.layers.state_dict(), rtol=0, atol=0)
