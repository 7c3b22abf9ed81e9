"""Habits that change a task's modules as it trains."""

import copy

import torch
from torch import nn
from torch.nn.utils import prune

from tests.training.habits.base import Habit, adam, error


class UnfreezesOnce(Habit):
    def setup(self, task, trial):
        task.model[0].weight.requires_grad_(False)

    def start_epoch(self, task, trial):
        if trial.epochs == 1:
            task.model[0].weight.requires_grad_(True)


class ChangesModules(Habit):
    def after_step(self, task, trial):
        if trial.steps == 2:
            task.model[1].eval()
            task.model[2].p = 0.5


class LateTeacher(Habit):
    def start_epoch(self, task, trial):
        if trial.epochs == 1:
            task.teacher = copy.deepcopy(task.model).eval().requires_grad_(False)

    def term(self, task, x, y):
        return error(task.model, x, task.teacher(x)) if hasattr(task, "teacher") else 0.0


class GrowsAndPrunes(Habit):
    def setup(self, task, trial):
        task.growing = nn.Sequential(nn.Linear(4, 1))
        task.growing_optimizer = adam(task.growing.parameters())

    def start_epoch(self, task, trial):
        if trial.epochs == 1:
            task.growing.append(nn.Linear(1, 1))
            task.growing_optimizer.add_param_group({"params": task.growing[-1].parameters()})
        if trial.epochs == 2:
            prune.l1_unstructured(task.growing[0], "weight", 0.5)

    def term(self, task, x, y):
        return error(task.growing, x, y)


class Lazy(Habit):
    def setup(self, task, trial):
        task.lazy = trial.prepare(nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.LazyLinear(1)))
        task.lazy_optimizer = trial.optimizers(task.lazy, {"lr": 0.01})

    def term(self, task, x, y):
        return error(task.lazy, x, y)


class Scripted(Habit):
    def setup(self, task, trial):
        task.scripted = torch.jit.script(nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.5), nn.Linear(3, 1)))
        task.wrapped = nn.DataParallel(nn.Linear(1, 1))
        task.scripted_optimizer = adam([*task.scripted.parameters(), *task.wrapped.parameters()])

    def term(self, task, x, y):
        return error(task.wrapped, task.scripted(x), y)


class ReplacesAHeadInAStep(Habit):
    def setup(self, task, trial):
        task.heads = {"current": nn.Linear(4, 1)}
        task.heads["optimizer"] = adam(task.heads["current"].parameters())

    def after_step(self, task, trial):
        if trial.steps in (2, 8):
            head = nn.Sequential(nn.Linear(4, trial.steps), nn.Linear(trial.steps, 1))
            head[0].register_forward_hook(lambda module, inputs, output: output * 2)
            task.heads = {"current": head, "optimizer": adam(head.parameters())}

    def term(self, task, x, y):
        return error(task.heads["current"], x, y)


class ParametrizesLate(Habit):
    def setup(self, task, trial):
        task.bounded = nn.Linear(4, 1)
        task.bounded_optimizer = adam(task.bounded.parameters())

    def start_epoch(self, task, trial):
        if trial.epochs == 1:
            nn.utils.parametrizations.spectral_norm(task.bounded)
        if trial.epochs == 2:
            task.bounded_copy = copy.deepcopy(task.bounded)

    def term(self, task, x, y):
        return error(task.bounded, x, y) + error(getattr(task, "bounded_copy", task.bounded), x, y)


class MasksGradientsLate(Habit):
    def setup(self, task, trial):
        task.model[3].bias.register_hook(lambda gradient: gradient / 2)

    def start_epoch(self, task, trial):
        if trial.epochs == 1:
            mask = torch.rand(8, 4) < 0.5
            task.model[0].weight.register_hook(lambda gradient: gradient * mask)

    def after_step(self, task, trial):
        def shrink(parameter):
            parameter.grad /= 3

        if trial.steps == 6 and task.model[0].bias.requires_grad:
            task.model[0].bias.register_post_accumulate_grad_hook(shrink)
