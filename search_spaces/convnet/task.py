"""A convolutional classifier of scikit-learn's digits, with mixup, cosine restarts and a snapshot ensemble."""

from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import TensorDataset

import tuner


def digits() -> TensorDataset:
    pixels, labels = load_digits(return_X_y=True)
    return TensorDataset(torch.tensor(pixels / 16).float().reshape(-1, 1, 8, 8), torch.tensor(labels))


def block(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]


class ConvNet(tuner.Task):
    def setup(self, config: dict[str, Any], trial: tuner.Trial) -> None:
        width, self.mixup = config["width"], config["mixup"]
        layers = [*block(1, width), *block(width, 2 * width), nn.Flatten(), nn.Linear(8 * width, 10)]
        self.model = trial.prepare(nn.Sequential(*layers))
        self.optimizers = trial.optimizers(self.model, config["optimizer"])
        data = trial.cached("digits", digits)
        train, valid = trial.split(data, stratify=data.tensors[1])
        self.train_data = trial.loader(train, batch_size=config["batch_size"], shuffle=True)
        self.valid_data = trial.loader(valid, batch_size=1024)

    def loss(self, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        images, labels = batch
        if self.training:
            share, partner = torch.distributions.Beta(self.mixup, self.mixup).sample(), torch.randperm(len(images))
            targets = one_hot(labels, 10).float()
            logits = self.model(share * images + (1 - share) * images[partner])
            return {"loss": cross_entropy(logits, share * targets + (1 - share) * targets[partner])}
        logits = self.model(images)
        return {"loss": cross_entropy(logits, labels), "accuracy": (logits.argmax(1) == labels).float().mean()}

    def evaluate(self, trial: tuner.Trial) -> dict[str, Any]:
        results = super().evaluate(trial)
        if trial.is_final:
            images, labels = (torch.cat(column) for column in zip(*self.valid_data, strict=True))
            votes = [self.model(images).softmax(1) for _ in trial.snapshots()]
            if votes:  # a trial that was stopped before its first restart has no snapshot
                is_right = trial.gather(torch.stack(votes).mean(0).argmax(1) == labels)
                results["ensemble_accuracy"] = is_right.float().mean()
                if len(wrong := trial.gather(images)[~is_right]):
                    results["mistakes"] = tuner.Image(wrong[:36])
        return results
