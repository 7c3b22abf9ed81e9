import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import tuner


def digits() -> TensorDataset:
    pixels, labels = load_digits(return_X_y=True)
    return TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(labels))


class Digits(tuner.Task):
    def setup(self, config: dict, trial: tuner.Trial) -> None:
        train, valid = trial.split(trial.cached("digits", digits), valid=0.25)
        width = config["width"]
        self.model = trial.prepare(nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=config["lr"])
        self.train_data = trial.loader(train, batch_size=config["batch_size"], shuffle=True)
        self.valid_data = trial.loader(valid, batch_size=512)

    def loss(self, batch: list[torch.Tensor]) -> dict:
        x, y = batch
        logits = self.model(x)
        return {"loss": cross_entropy(logits, y), "accuracy": (logits.argmax(1) == y).float().mean()}
