"""A habit is a way to keep state in a task. `Mixed` has whichever of them its config names."""

import torch
from torch import nn
from torch.utils import data

import tuner
from tests.training.tasks import X, Y

HABITS = {}


class Habit:
    """Keeps nothing itself. Each method gets the task, and `term` is added to the loss."""

    def __init_subclass__(cls):
        HABITS[cls.__name__] = cls()

    def setup(self, task, trial): ...

    def start_epoch(self, task, trial): ...

    def after_step(self, task, trial): ...

    def term(self, task, x, y):
        return 0.0


class Mixed(tuner.Task):
    def setup(self, config, trial):
        self.names = config["habits"]
        self.model = trial.prepare(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1)))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.train_data = trial.loader(data.TensorDataset(X, Y), batch_size=11, shuffle=True)
        self.valid_data = trial.loader(data.TensorDataset(X, Y), batch_size=43)
        for name in self.names:
            HABITS[name].setup(self, trial)

    def start_epoch(self, trial):
        for name in self.names:
            HABITS[name].start_epoch(self, trial)

    def train_step(self, trial):
        trial.update(self.loss)
        for name in self.names:
            HABITS[name].after_step(self, trial)

    def loss(self, batch):
        return error(self.model, *batch) + sum(HABITS[name].term(self, *batch) for name in self.names)


def error(model, x, y):
    return (model(x) - y).square().mean()


def bias(task):
    return task.model[0].bias.detach()


def pull(task, target):
    """Makes both training and the score depend on the target."""
    return (task.model[0].bias - target).square().mean()


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.01)
