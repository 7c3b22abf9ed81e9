"""Training, pausing, evaluating and loading on a second device: the stand-in, or whichever TEST_DEVICE names.

test_devices.py runs this file in a process of its own, since a device cannot be unregistered.
"""

import copy
import os
import warnings
from collections import deque
from contextlib import contextmanager

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import tuner
from tests.training.tasks import Regression, X, Y
from tuner.runners.task.standalone import LocalFiles
from tuner.spec.settings.blocks import Loop, Objective
from tuner.training.data import batches
from tuner.training.interfaces import TrainerConfig
from tuner.training.optim import fusing, tally, update
from tuner.training.ranks import Ranks
from tuner.training.trainer import Trainer

DEVICE = os.environ.get("TEST_DEVICE", "standin:0")
KIND = torch.device(DEVICE).type if "standin" not in DEVICE else "standin"
if KIND == "standin":
    from tests.tasks import standin


@contextmanager
def counting_waits(counts):
    if KIND == "standin":
        before = standin.Card.waits
        yield
        counts.append(standin.Card.waits - before)
        return
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    torch.cuda.set_sync_debug_mode("default")
    counts.append(sum("synchronizing" in str(warning.message) for warning in caught))


class Average:
    """An average of the weights that keeps whatever it is given, as many libraries' do."""

    def __init__(self, model):
        self.shadow = [parameter.detach().clone() for parameter in model.parameters()]

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


class Spread(Regression):
    def setup(self, config, trial):
        super().setup(config | {"optimizer": {"name": "AdamW", "lr": 0.01}}, trial)
        self.average = Average(self.model)
        self.recent = deque(maxlen=3)
        self.history = []

    def train_step(self, trial):
        loss = trial.update(self.loss)["loss"]
        for shadow, parameter in zip(self.average.shadow, self.model.parameters(), strict=True):
            shadow.lerp_(parameter.detach(), 0.5)
        self.recent.append(loss)
        self.history.append(loss.cpu())
        if trial.steps == 2:
            self.teacher = copy.deepcopy(self.model)

    def evaluate(self, trial):
        on_device = torch.stack([*self.recent, self.average.shadow[0].sum(), self.teacher[0].weight.sum()]).sum()
        return {"loss": super().evaluate(trial)["loss"] + on_device.item() + torch.stack(self.history).mean().item()}


def test_the_device_refuses_to_mix_with_the_cpu():
    there = torch.ones(2, device=DEVICE)
    for mix in (lambda: there + torch.ones(2), lambda: torch.stack([there.sum(), torch.tensor(1.0)])):
        with pytest.raises(RuntimeError, match="device"):
            mix()
    assert (there * torch.tensor(2.0)).tolist() == [2, 2]


def test_training_gives_the_scores_of_the_cpu(train):
    loop = {"accumulate": 2, "clip_norm": 0.5, "histograms": True}
    assert train(Regression, device=DEVICE, **loop).scores == pytest.approx(train(Regression, **loop).scores, rel=1e-4)


def test_each_tensor_returns_to_its_kind_of_device_after_a_pause_and_a_load(train):
    loop = {"device": DEVICE, "kernels": "deterministic", "final": "all"}
    resumed = train(Spread, pause_at=4, **loop).resumed()
    assert resumed.scores == train(Spread, **loop).scores
    assert resumed.of("final")[0]["metrics"]["loss"] == resumed.best

    loaded = resumed.place.trainer_for(resumed.attempt, resumed.artifacts, is_loading=True)
    loaded.set_up()
    loaded.load_weights(resumed.artifacts.read_weights(resumed.weights))
    assert loaded.evaluate()["loss"] == resumed.best
    for task in (resumed.task, loaded.task):
        tensors = [task.average.shadow[0], task.recent[0], task.teacher[0].weight, task.history[0]]
        assert [tensor.device.type for tensor in tensors] == [KIND, KIND, KIND, "cpu"]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_term_that_is_sometimes_a_plain_zero_and_metrics_of_every_kind(train, accumulate):
    class Mixed(Regression):
        def setup(self, config, trial):
            super().setup(config, trial)
            self.error = torchmetrics.MeanAbsoluteError()
            self.state["calls"] = 0

        def loss(self, batch):
            self.state["calls"] += 1
            output = self.model(batch[0])
            penalty = output.abs().mean() if self.state["calls"] % 2 else 0.0
            self.trial.log("logged", penalty)
            self.error.update(output.detach(), batch[1])
            terms = {"penalty": penalty, "error": self.error, "median": tuner.Median(output)}
            return {"loss": super().loss(batch) + penalty, **terms}

    def numbers(training):
        entries = [event["metrics"] for event in training.of("log") + training.of("evaluation")]
        return [value for entry in entries for name, value in entry.items() if name != "examples_per_second"]

    there = train(Mixed, device=DEVICE, accumulate=accumulate, pause_at=2).resumed()
    here = train(Mixed, accumulate=accumulate, pause_at=2).resumed()
    assert len(numbers(here)) > 10
    assert numbers(there) == pytest.approx(numbers(here), rel=1e-3)


@pytest.mark.parametrize("loop", [{}, {"accumulate": 3, "clip_norm": 0.1, "clip_value": 1.0}])
def test_an_unfused_step_waits_for_the_device_once_and_so_does_a_validation_set(train, loop):
    steps, evaluations = [], []

    class Counted(Regression):
        def setup(self, config, trial):
            super().setup({"optimizer": {"name": "SGD", "lr": 0.1, "fused": False}}, trial)
            self.model.insert(1, trial.prepare(nn.BatchNorm1d(8)))
            self.valid_data = trial.loader(TensorDataset(X, Y, torch.arange(len(X))), batch_size=10)  # with labels

        def loss(self, batch):
            return {"loss": super().loss(batch), "size": batch[0].abs().mean()}

        def train_step(self, trial):
            with counting_waits(steps):
                trial.log("again", trial.update(self.loss)["size"])

        def evaluate(self, trial):
            with counting_waits(evaluations):
                return super().evaluate(trial)

    train(Counted, device=DEVICE, **loop)
    assert (set(steps), evaluations) == ({1}, [1, 1])


class LateReadout:
    """Reads nothing until it is asked, as on a GPU. The wait for an earlier update's numbers leaves the card busy."""

    is_deferred = True

    def __init__(self, values):
        self.values = values

    def numbers(self):
        return [float(standin.to_host(value)) for value in self.values]


class BesideATwin(Ranks):
    """The first of two ranks, of which the other computes the same."""

    def sums(self, *numbers):
        return [2 * number for number in numbers]

    def add_up(self, tensor):
        tensor.mul_(2)

    def copy_from_first(self, tensors):
        pass


@pytest.mark.parametrize("collate", [None, lambda rows: default_collate(rows)], ids=["resident", "copied"])
@pytest.mark.parametrize(("ranks", "accumulate"), [(Ranks(), 2), (BesideATwin(0, 2), 1)], ids=["batches", "ranks"])
def test_a_fused_update_waits_only_for_labels_that_may_be_masked(ranks, accumulate, collate, monkeypatch, tmp_path):
    labels = torch.arange(48) % 3
    labels[::4] = -100
    labels[16 : 16 + 4 * ranks.size] = -100  # all of one batch in the third update

    class Classifier(tuner.Task):
        def setup(self, config, trial):
            data = TensorDataset(X[torch.arange(48) % 43], labels)
            self.train_data = trial.loader(data, batch_size=4 * ranks.size, collate_fn=collate)
            self.model = trial.prepare(nn.Linear(4, 3))
            self.optimizers = trial.optimizers(self.model, {"name": "SGD", "lr": 0.1, **config})

        def loss(self, batch):
            if self.trial.steps == 4:
                batch[1].fill_(-100)
            return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def trained(device, **config):
        loop = Loop.model_validate({"length": "1 epoch", "accumulate": accumulate})
        settings = TrainerConfig(config, loop, Objective(metric="loss", mode="min"), seed=0)
        trainer = Trainer(Classifier, settings, files=LocalFiles(tmp_path), device=torch.device(device), ranks=ranks)
        trainer.set_up()
        waits = []
        for _ in range(6):
            with counting_waits(waits):
                trainer.train_step(float)
        return waits, trainer.task.model.weight.cpu(), trainer.components.updater.state_dict()

    monkeypatch.setattr(update.Updater, "_gradient_sync", lambda *_: None)
    _, *expected = trained("cpu", fused=False)
    if KIND == "standin":
        monkeypatch.setattr(fusing, "_fits", lambda optimizer, group: True)
        monkeypatch.setattr(tally, "Readout", LateReadout)
    waits, weight, counts = trained(DEVICE)
    assert [step for step, count in enumerate(waits) if count and step] == [2, 4]
    torch.testing.assert_close(weight, expected[0])
    assert counts == expected[1]


@pytest.mark.parametrize(
    ("make", "is_pinned"),
    [
        (lambda trial, data, **options: trial.loader(data, **options), True),
        (lambda trial, data, **options: trial.loader(data, pin_memory=False, **options), False),
        (lambda trial, data, **options: trial.loader(DataLoader(data, **options)), False),
        (lambda trial, data, **options: trial.loader(DataLoader(data, pin_memory=True, **options)), True),
    ],
)
def test_pin_memory_is_honoured_and_an_expanded_tensor_can_be_pinned(train, monkeypatch, make, is_pinned):
    pinned = []
    really_pin = torch.Tensor.pin_memory

    def pin(tensor):
        pinned.append(tensor)
        if KIND == "cuda":
            return really_pin(tensor)
        return torch.empty_strided(tensor.shape, tensor.stride()).copy_(tensor)  # as torch's own kernel does

    def collate(examples):
        x, y = default_collate(examples)
        return x, y, torch.ones(1).expand(len(x), 3)

    class Expanded(Regression):
        def setup(self, config, trial):
            super().setup(config, trial)
            self.train_data = self.valid_data = make(trial, TensorDataset(X, Y), batch_size=8, collate_fn=collate)

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: False)
    monkeypatch.setattr(batches, "PINNING_DEVICES", (KIND,))
    assert train(Expanded, device=DEVICE).outcome.state == "completed"
    assert bool(pinned) == is_pinned
