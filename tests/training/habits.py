"""Ways in which people keep state in a task. `Mixed` has whichever of them its config names."""

import collections
import copy
import dataclasses
import datetime
import random
from types import SimpleNamespace

import numpy as np
import schedulefree
import torch
import torchmetrics
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler, swa_utils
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


class ParametersInAnyOrder(Habit):
    def setup(self, task, trial):
        task.unordered = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
        task.weights = list(set(task.unordered.parameters()))
        random.SystemRandom().shuffle(task.weights)
        task.averages = [each.detach().clone() for each in task.weights]
        task.unordered_optimizer = adam(task.weights)

    def after_step(self, task, trial):
        for average, weight in zip(task.averages, task.weights, strict=True):
            average.lerp_(weight.detach(), 0.1)

    def term(self, task, x, y):
        return error(task.unordered, x, y) + max(each.sum().abs() for each in task.averages)


class UnfreezesOnce(Habit):
    def setup(self, task, trial):
        task.model[0].weight.requires_grad_(False)

    def start_epoch(self, task, trial):
        if trial.epochs == 1:
            task.model[0].weight.requires_grad_(True)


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


class ChangesModules(Habit):
    def after_step(self, task, trial):
        if trial.steps == 2:
            task.model[1].eval()
            task.model[2].p = 0.5


class EmaInADict(Habit):
    def setup(self, task, trial):
        task.shadow = {"bias": bias(task).clone()}

    def after_step(self, task, trial):
        task.shadow["bias"].data.lerp_(bias(task), 0.1)

    def term(self, task, x, y):
        return pull(task, task.shadow["bias"])


class EmaByParameter(Habit):
    def setup(self, task, trial):
        task.by_parameter = {each: each.detach().clone() for each in task.model[0].parameters()}
        task.by_id = {}

    def after_step(self, task, trial):
        for each, average in task.by_parameter.items():
            task.by_parameter[each] = task.by_id[id(each)] = 0.9 * average + 0.1 * each.detach()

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
        return pull(task, sum(each / (1 + step) for each, step in task.recent) + float(task.counts[0]))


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


class LateTeacher(Habit):
    def start_epoch(self, task, trial):
        if trial.epochs == 1:
            task.teacher = copy.deepcopy(task.model).eval().requires_grad_(False)

    def term(self, task, x, y):
        return error(task.model, x, task.teacher(x)) if hasattr(task, "teacher") else 0.0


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


class Scripted(Habit):
    def setup(self, task, trial):
        task.scripted = torch.jit.script(nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.5), nn.Linear(3, 1)))
        task.wrapped = nn.DataParallel(nn.Linear(1, 1))
        task.scripted_optimizer = adam([*task.scripted.parameters(), *task.wrapped.parameters()])

    def term(self, task, x, y):
        return error(task.wrapped, task.scripted(x), y)


class Lookahead(torch.optim.Optimizer):
    """As it is usually copied around: it shares the inner optimizer's groups, and saves nothing of its own."""

    def __init__(self, inner):
        self.inner = inner
        self.param_groups = inner.param_groups
        self.state = inner.state
        self.defaults = inner.defaults
        self.slow = [each.detach().clone() for each in inner.param_groups[0]["params"]]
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


class FillsALongList(Habit):
    def setup(self, task, trial):
        task.slots = [None] * 2000
        task.priorities = [0.0] * 2000

    def after_step(self, task, trial):
        task.slots[trial.steps] = bias(task).clone()
        task.priorities[trial.steps] = 0.1

    def term(self, task, x, y):
        return pull(task, sum(task.priorities) + sum(slot for slot in task.slots if slot is not None) / 10)


class ChoosesItsExamples(Habit):
    def setup(self, task, trial):
        task.subset = data.Subset(data.TensorDataset(X, Y), list(range(len(X))))
        task.sampler = data.WeightedRandomSampler(torch.ones(len(X)), len(X))
        task.train_data = trial.loader(task.subset, batch_size=11, sampler=task.sampler)

    def start_epoch(self, task, trial):
        if trial.epochs == 1:
            task.subset.indices = task.subset.indices[::-1]
            task.sampler.weights[:10] *= 5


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
