"""Habits that keep state in data sets, samplers and loaders."""

import random

import numpy as np
import torch
from torch.utils import data

from tests.training.habits.base import Habit, pull
from tests.training.tasks import X, Y


class Noisy(data.Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(1)

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + self.rng.random() / 10, Y[index]


class GeneratorsInTheData(Habit):
    def setup(self, task, trial):
        task.order = torch.Generator().manual_seed(2)
        task.train_data = trial.loader(data.Subset(Noisy(), range(42)), 11, shuffle=True, generator=task.order)


class GeneratorInALoadersWorker(Habit):
    def setup(self, task, trial):
        task.train_data = trial.loader(Noisy(), 11, num_workers=1, persistent_workers=True)


class Curriculum(Habit):
    def start_epoch(self, task, trial):
        if trial.epochs == 2:
            harder = data.TensorDataset(X + torch.rand(()), Y)
            task.train_data = trial.loader(harder, batch_size=11, shuffle=True)


class OwnStream(data.IterableDataset):
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        return ((X[index], Y[index]) for index in (self.rng.randrange(len(X)) for _ in X))


class GeneratorInAStream(Habit):
    def setup(self, task, trial):
        task.train_data = trial.loader(OwnStream(), batch_size=11)


class SwapsLoaders(Habit):
    def setup(self, task, trial):
        task.second_stage = trial.loader(data.TensorDataset(2 * X, Y), batch_size=11, shuffle=True)

    def start_epoch(self, task, trial):
        if trial.epochs == 1:
            task.train_data = task.second_stage


class MakesALoaderOnce(Habit):
    def setup(self, task, trial):
        task.has_switched = False
        task.state["factor"] = 1

    def start_epoch(self, task, trial):
        if trial.epochs and not task.has_switched:
            task.has_switched = True
            task.state["factor"] += 1
            task.train_data = trial.loader(data.TensorDataset(X * task.state["factor"], Y), 11, shuffle=True)


class Shifted(data.IterableDataset):
    passes = 0
    shift = 0.0

    def __iter__(self):
        self.passes += 1
        return zip(X + self.shift + self.passes / 10, Y, strict=True)


class ValuesInADataSetAndAClosure(Habit):
    def setup(self, task, trial):
        factor = 1.0

        def decay(by):
            nonlocal factor
            factor *= by
            return factor

        task.decay = decay
        task.stream = Shifted()
        task.train_data = trial.loader(task.stream, batch_size=11)

    def start_epoch(self, task, trial):
        if trial.epochs == 1:
            task.stream.shift = 0.5

    def after_step(self, task, trial):
        task.decay(0.9)

    def term(self, task, x, y):
        return pull(task, task.decay(1))


class ChoosesItsExamples(Habit):
    def setup(self, task, trial):
        task.subset = data.Subset(data.TensorDataset(X, Y), list(range(len(X))))
        task.sampler = data.WeightedRandomSampler(torch.ones(len(X)), len(X))
        task.train_data = trial.loader(task.subset, batch_size=11, sampler=task.sampler)

    def start_epoch(self, task, trial):
        if trial.epochs == 1:
            task.subset.indices = task.subset.indices[::-1]
            task.sampler.weights[:10] *= 5
