"""Habits that keep tensors and plain values in containers and objects."""

import collections
import copy
import dataclasses
import datetime
from types import SimpleNamespace

import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.optim import lr_scheduler

from tests.training.habits.base import Habit, adam, bias, error, pull
from tests.training.tasks import X


class EmaInADict(Habit):
    def setup(self, task, trial):
        task.shadow = {"bias": bias(task).clone()}

    def after_step(self, task, trial):
        task.shadow["bias"].data.lerp_(bias(task), 0.1)

    def term(self, task, x, y):
        return pull(task, task.shadow["bias"])


class EmaByParameter(Habit):
    def setup(self, task, trial):
        task.by_parameter = {weight: weight.detach().clone() for weight in task.model[0].parameters()}
        task.by_id = {}

    def after_step(self, task, trial):
        for weight, average in task.by_parameter.items():
            task.by_parameter[weight] = task.by_id[id(weight)] = 0.9 * average + 0.1 * weight.detach()

    def term(self, task, x, y):
        key = task.model[0].bias
        return pull(task, task.by_parameter[key] + task.by_id.get(id(key), 0))


class RecentInADeque(Habit):
    def setup(self, task, trial):
        task.recent = collections.deque(maxlen=3)
        task.counts = np.zeros(2)

    def after_step(self, task, trial):
        task.recent.append((bias(task).clone(), trial.steps))
        task.counts += 0.01

    def term(self, task, x, y):
        return pull(task, sum(value / (1 + step) for value, step in task.recent) + float(task.counts[0]))


@dataclasses.dataclass(slots=True)
class Part:
    network: nn.Module
    optimizer: torch.optim.Optimizer
    noise: np.random.Generator


class PlainObjects(Habit):
    def setup(self, task, trial):
        network = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Linear(4, 1))
        part = Part(network, adam(network.parameters()), np.random.default_rng(0))
        task.parts = SimpleNamespace(inner={"all": (part,)}, owner=task)
        task.parts.decay = lr_scheduler.ExponentialLR(part.optimizer, 0.9)

    def after_step(self, task, trial):
        task.parts.decay.step()

    def term(self, task, x, y):
        part = task.parts.inner["all"][0]
        return error(part.network, x, y + part.noise.random())


class TrainingMetrics(Habit):
    def setup(self, task, trial):
        task.metrics = {"train": torchmetrics.MetricCollection([torchmetrics.MeanMetric(), torchmetrics.CatMetric()])}
        task.state["seen"] = 0.0

    def after_step(self, task, trial):
        task.metrics["train"].update(bias(task)[:1].clone())
        results = task.metrics["train"].compute()
        task.state["seen"] = float(results["MeanMetric"] + results["CatMetric"].sum() / 10)

    def term(self, task, x, y):
        return pull(task, task.state["seen"])


class Tracker:
    def __init__(self):
        self.mean = None
        self.centres = torch.zeros(0, 8)


class TensorsThatAppearOrGrow(Habit):
    def setup(self, task, trial):
        task.tracker = Tracker()
        task.model.register_buffer("memory", torch.zeros(1, 8), persistent=False)
        task.model.register_buffer("seen", torch.zeros(1, 8))

    def after_step(self, task, trial):
        tracker = task.tracker
        tracker.centres = torch.cat([tracker.centres, bias(task)[None]])
        tracker.mean = tracker.centres.mean(0).numpy()
        task.model.memory += bias(task) / 10
        task.model.seen = tracker.centres / 2

    def term(self, task, x, y):
        mean = 0 if task.tracker.mean is None else torch.tensor(task.tracker.mean)
        return pull(task, mean + task.model.memory[0] + task.model.seen.mean(0))


class Ramp:
    def __init__(self):
        self.value = 0.0
        self.seen = {"steps": []}


class PlainValues(Habit):
    def setup(self, task, trial):
        task.updates = 0
        task.ramp = Ramp()
        task.targets = [0.3, 0.2, 0.1, 0.4, 0.5, 0.6]

    def start_epoch(self, task, trial):
        task.target = task.targets.pop()

    def after_step(self, task, trial):
        task.updates += 1
        task.ramp.value = 0.5 * task.ramp.value + 0.1
        task.ramp.seen["steps"].append(trial.steps)
        if trial.steps == 6:
            task.late = {"since": datetime.timedelta(days=2), "tags": {"a"}}

    def term(self, task, x, y):
        late = task.late["since"].days if hasattr(task, "late") else 0
        return pull(task, task.updates / 9 + task.ramp.value + sum(task.ramp.seen["steps"]) / 99 + task.target + late)


class FillsALongList(Habit):
    def setup(self, task, trial):
        task.slots = [None] * 2000
        task.priorities = [0.0] * 2000

    def after_step(self, task, trial):
        task.slots[trial.steps] = bias(task).clone()
        task.priorities[trial.steps] = 0.1

    def term(self, task, x, y):
        return pull(task, sum(task.priorities) + sum(slot for slot in task.slots if slot is not None) / 10)


class FitsEstimators(Habit):
    def setup(self, task, trial):
        from sklearn.preprocessing import StandardScaler

        task.scaler = StandardScaler().fit(X[:2].numpy())
        task.sobol = torch.quasirandom.SobolEngine(4)

    def after_step(self, task, trial):
        task.scaler.partial_fit(task.sobol.draw(2).numpy())
        if trial.steps == 3:
            task.early_scaler = copy.deepcopy(task.scaler)

    def term(self, task, x, y):
        return pull(task, float(task.scaler.mean_[0] + getattr(task, "early_scaler", task.scaler).mean_[1]))
