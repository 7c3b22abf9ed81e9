"""A task and a function that are slow in the one place that their config names."""

import time

import torch

import tuner

SECONDS = 0.6


class Rows(torch.utils.data.Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(self.seconds / len(self))
        return torch.ones(1)


class Dawdling(tuner.Task):
    def setup(self, config, trial):
        self.slow = config["slow"]
        self.wait("setup")
        self.model = trial.prepare(torch.nn.Linear(1, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.train_data = trial.loader(Rows(SECONDS * (config["slow"] == "data")), batch_size=4)

    def wait(self, place):
        time.sleep(SECONDS * (self.slow == place))

    def loss(self, batch):
        self.wait("updates")
        return self.model(batch).square().mean()

    def evaluate(self, trial):
        self.wait("evaluation")
        return {"score": 1.0}


def train(config):
    for _ in torch.utils.data.DataLoader(Rows(SECONDS * (config["slow"] == "data"))):
        time.sleep(SECONDS / 4 * (config["slow"] == "updates"))
    return 1.0
