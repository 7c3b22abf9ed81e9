"""The task of the GPU check: a multilayer perceptron on synthetic data."""

from __future__ import annotations

import json
import os
import time
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import tuner

FEATURES = 64
CLASSES = 4
BATCHES = 16  # in an epoch
GREEDY_TRIALS = (24, 25, 26)


def examples(count: int) -> TensorDataset:
    inputs = torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs[:, :CLASSES].argmax(1))


def network(width: int, depth: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Linear(FEATURES, width), nn.ReLU()]
    for _ in range(depth):
        layers += [nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, CLASSES))


class Perceptron(tuner.Task):
    def setup(self, config: dict[str, Any], trial: tuner.Trial) -> None:
        data = examples(BATCHES * config["batch_size"])
        self.train_data = trial.loader(data, batch_size=config["batch_size"], shuffle=True)
        self.valid_data = trial.loader(data, batch_size=config["batch_size"])
        self.model = trial.prepare(network(config["width"], config["depth"]))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=config["lr"])

    def loss(self, batch: Any) -> dict[str, Any]:
        inputs, labels = batch
        logits = self.model(inputs)
        return {"loss": cross_entropy(logits, labels), "accuracy": logits.argmax(1) == labels}


class Neighbour(Perceptron):
    """Waits until another trial is set up too, and notes which card it has."""

    def setup(self, config: dict[str, Any], trial: tuner.Trial) -> None:
        super().setup(config, trial)
        (trial.folder / "card.json").write_text(json.dumps(os.environ.get("CUDA_VISIBLE_DEVICES")))
        deadline = time.monotonic() + 120
        while len(list(trial.folder.parents[1].glob("*/files/card.json"))) < 2:
            if time.monotonic() > deadline:
                raise RuntimeError("no second trial ran beside this one")
            time.sleep(0.1)


class Greedy(Perceptron):
    """Some trials take most of the card's memory for a moment, which nothing in their configs foretells."""

    def start_epoch(self, trial: tuner.Trial) -> None:
        time.sleep(0.2)  # as if it waited for data, so that the search lasts while more workers start
        if trial.device.type == "cuda" and trial.number in GREEDY_TRIALS and trial.epochs == 6:
            total = torch.cuda.get_device_properties(trial.device).total_memory
            torch.empty(int(0.6 * total), dtype=torch.uint8, device=trial.device)
