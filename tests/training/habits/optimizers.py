"""Habits with optimizers, their groups and their schedules."""

import random

import schedulefree
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

from tests.training.habits.base import Habit, adam, error


class ParametersInAnyOrder(Habit):
    def setup(self, task, trial):
        task.unordered = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
        task.weights = list(set(task.unordered.parameters()))
        random.SystemRandom().shuffle(task.weights)
        task.averages = [weight.detach().clone() for weight in task.weights]
        task.unordered_optimizer = adam(task.weights)

    def after_step(self, task, trial):
        for average, weight in zip(task.averages, task.weights, strict=True):
            average.lerp_(weight.detach(), 0.1)

    def term(self, task, x, y):
        return error(task.unordered, x, y) + max(average.sum().abs() for average in task.averages)


class AddsGroupsFromAList(Habit):
    def setup(self, task, trial):
        task.stages = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
        task.waiting = list(task.stages)
        task.stage_optimizer = adam(task.waiting.pop().parameters())

    def start_epoch(self, task, trial):
        if trial.epochs in (1, 2):
            task.stage_optimizer.add_param_group({"params": task.waiting.pop().parameters(), "lr": 0.003})

    def term(self, task, x, y):
        return error(task.stages, x, y)


class LateOptimizerAndSchedule(Habit):
    def setup(self, task, trial):
        task.phased = nn.Linear(4, 1)
        task.phase = trial.optimizers(task.phased, {"name": "SGD", "lr": 0.1})

    def start_epoch(self, task, trial):
        if trial.epochs == 1:
            rate = 0.8
            task.phase = adam(task.phased.parameters())
            trial.schedule(lr_scheduler.LambdaLR(task.phase, lambda step: rate**step))
        if trial.epochs == 3:
            task.phase = trial.optimizers(task.phased, {"lr": 0.05, "schedule": "cosine"})

    def term(self, task, x, y):
        return error(task.phased, x, y)


class LateAveraging(Habit):
    def setup(self, task, trial):
        task.base = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 1))
        task.base_optimizer = torch.optim.SGD(task.base.parameters(), lr=0.05)
        task.averaged = swa_utils.AveragedModel(task.base)
        task.swa_rate = trial.schedule(swa_utils.SWALR(task.base_optimizer, swa_lr=0.01), every="epoch")

    def start_epoch(self, task, trial):
        if trial.epochs >= 2:
            task.averaged.update_parameters(task.base)

    def term(self, task, x, y):
        return error(task.base, x, y) + error(task.averaged, x, y).detach()


class ScheduleFree(Habit):
    def setup(self, task, trial):
        task.free = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 1))
        task.free_optimizers = trial.optimizers(task.free[0], {"name": "AdamWScheduleFree", "lr": 0.05})
        task.wrapper = schedulefree.ScheduleFreeWrapper(torch.optim.SGD(task.free[1].parameters(), lr=0.01))

    def term(self, task, x, y):
        return error(task.free, x, y)


class Lookahead(torch.optim.Optimizer):
    """As it is usually copied around: it shares the inner optimizer's groups, and saves nothing of its own."""

    def __init__(self, inner):
        self.inner = inner
        self.param_groups = inner.param_groups
        self.state = inner.state
        self.defaults = inner.defaults
        self.slow = [weight.detach().clone() for weight in inner.param_groups[0]["params"]]
        self.count = 0

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()
        self.count += 1
        if self.count % 3 == 0:
            for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
                fast.data.copy_(slow.lerp_(fast.data, 0.5))

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class WrappedOptimizer(Habit):
    def setup(self, task, trial):
        task.ahead = nn.Linear(4, 1)
        task.lookahead = Lookahead(adam(task.ahead.parameters()))

    def after_step(self, task, trial):
        task.lookahead.param_groups[0]["lr"] *= 0.9

    def term(self, task, x, y):
        return error(task.ahead, x, y)
