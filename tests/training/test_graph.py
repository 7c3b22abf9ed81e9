"""`loop.graph`, with real CUDA graphs where there is a GPU, and with recorded operators on the CPU."""

import itertools
import math
import random
import warnings

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import TensorDataset

import tuner
from tests.training.recorded_ops import OpRecorder
from tuner.training.cuda_graph.graphed_step import RECORDERS

ADAM = {"lr": 0.02, "schedule": {"kind": "cosine", "warmup": "5 steps"}}
SGD = {"name": "SGD", "lr": 0.05, "momentum": 0.9, "schedule": "cosine"}


class Network(tuner.Task):
    """Thirteen batches in an epoch, of which the last is short."""

    def setup(self, config, trial):
        inputs = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))
        targets = inputs.sum(1, keepdim=True)
        self.valid_data = trial.loader(TensorDataset(inputs[:16].clone(), targets[:16]), batch_size=16)
        inputs[: config.get("bad_rows", 0)] = math.nan
        self.train_data = trial.loader(TensorDataset(inputs, targets), batch_size=8, shuffle=True)
        layers = nn.Linear(4, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 1)
        self.model = trial.prepare(nn.Sequential(*layers))
        self.weight = 1.0
        self.add_optimizer(config, trial)

    def add_optimizer(self, config, trial):
        self.optimizers = trial.optimizers(self.model, config.get("optimizer", ADAM))

    def loss(self, batch):
        error = mse_loss(self.model(batch[0]).float(), batch[1])
        return {"loss": self.factor() * error, "error": error}

    def factor(self):
        return self.weight


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def both(request, train, monkeypatch):
    """Trains a task with and without the graph, and asserts that they agree. Returns the first, and its warnings."""
    monkeypatch.setitem(RECORDERS, "cpu", OpRecorder)

    def both(task, config=None, **loop):
        loop |= {"device": request.param, "kernels": "deterministic" if request.param == "cuda" else "default"}
        eager = train(task, config, **loop)
        with warnings.catch_warnings(record=True, action="always") as caught:
            graphed = train(task, config, graph=True, **loop)
        tolerance = 1e-4 if loop.get("precision", "fp32") == "fp32" else 0.02
        assert graphed.scores == pytest.approx(eager.scores, rel=tolerance)
        for ours, theirs in zip(graphed.of("log"), eager.of("log"), strict=True):
            del ours["metrics"]["examples_per_second"], theirs["metrics"]["examples_per_second"]
            assert ours["metrics"] == pytest.approx(theirs["metrics"], rel=tolerance)
        graphed.graph = graphed.trainer.components.graph
        graphed.again = lambda **more: train(task, config, graph=True, **loop, **more)
        return graphed, " ".join(str(warning.message) for warning in caught if "loop.graph" in str(warning.message))

    both.device = request.param
    return both


@pytest.mark.parametrize("optimizer", [ADAM, SGD], ids=["adam", "sgd"])
def test_replays_keep_schedules_clipping_dropout_and_skips_and_a_pause_changes_no_bit(both, optimizer):
    done, warned = both(Network, {"optimizer": optimizer, "bad_rows": 2}, clip_norm=0.5)
    assert not warned
    assert done.graph.replays >= 15  # of 26 updates, so it was captured only once
    assert done.of("log")[-1]["metrics"]["skipped_updates"] >= 2
    assert done.again(pause_at=9).resumed().scores == done.scores


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_replayed(train, precision):
    loop = {"device": "cuda", "precision": precision, "length": "6 epochs", "kernels": "deterministic"}
    graphed = train(Network, graph=True, **loop)
    assert graphed.trainer.components.graph.replays > 50
    assert graphed.scores == pytest.approx(train(Network, **loop).scores, rel=0.05)
    assert train(Network, graph=True, pause_at=30, **loop).resumed().scores == graphed.scores


class Annealed(Network):
    def add_optimizer(self, config, trial):
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.02)

    def start_epoch(self, trial):
        self.weight = 10.0**trial.epochs
        self.model[0].requires_grad_(trial.epochs > 0)


def test_what_a_hook_changes_is_captured_again_and_the_tasks_own_optimizer_is_fused(both):
    done, warned = both(Annealed)
    assert (warned, done.graph.replays > 12) == ("", True)


class TwoPlayers(Network):
    """Has three updates in a step, two draws that may span two epochs, batches of its own, and an average."""

    def add_optimizer(self, config, trial):
        self.body = trial.optimizers(self.model[:2], ADAM)
        self.head = trial.optimizers(self.model[4], SGD)
        self.average = self.model[4].weight.detach().clone()

    def train_step(self, trial):
        for _ in range(2):
            batches = trial.next_batches()
            trial.update(self.loss, self.body, batches=batches)["error"].zero_()
        trial.update(self.loss, self.head, batches=[(-inputs, -targets) for inputs, targets in batches])
        self.average.lerp_(self.model[4].weight.detach(), 0.1)

    def evaluate(self, trial):
        return {"loss": super().evaluate(trial)["loss"] + self.average.abs().sum().item()}


def test_a_tasks_own_step_is_replayed_whole(both):
    done, warned = both(TwoPlayers, {"bad_rows": 1}, length="4 epochs", evaluate_every="2 epochs")
    assert (warned, done.graph.replays >= 8) == ("", True)  # of 26 steps
    assert done.again(pause_at=11).resumed().scores == done.scores


class Labelled(Network):
    """One batch of each epoch has only masked labels."""

    def setup(self, config, trial):
        super().setup(config, trial)
        inputs, targets = self.train_data.dataset.tensors
        labels = (targets[:, 0] > 0).long()
        labels[72:76] = -100
        self.train_data = self.valid_data = trial.loader(TensorDataset(inputs, labels), batch_size=4)

    def loss(self, batch):
        return cross_entropy(self.model(batch[0]) * torch.arange(2, device=batch[0].device), batch[1])


def test_accumulated_batches_are_replayed_unless_one_is_all_masked(both):
    done, warned = both(Labelled, accumulate=2)
    assert (warned, done.graph.replays >= 15) == ("", True)
    assert done.of("log")[-1]["metrics"]["skipped_updates"] == 0


class Waits(Network):
    def factor(self):
        return 1 + (self.model[0].weight.sum().item() > 0)


class Counts(Network):
    def factor(self):
        self.weight *= 0.99
        return self.weight


class Draws(Network):
    def factor(self):
        return random.random()


class ReadsSteps(Network):
    def factor(self):
        return 1 + (self.trial.steps > 20)


class ReadsAnIterator(Network):
    def setup(self, config, trial):
        super().setup(config, trial)
        self.transient = ["extra"]
        self.extra = itertools.cycle(self.valid_data)

    def train_step(self, trial):
        trial.update(self.loss)
        trial.update(self.loss, batches=[next(self.extra)])


class StepsByHand(Network):
    def train_step(self, trial):
        trial.update(self.loss)
        self.optimizers[0].step()


class StepsItsScheduler(Network):
    def add_optimizer(self, config, trial):
        (optimizer,) = trial.optimizers(self.model, {"lr": 0.02})
        self.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 24)

    def train_step(self, trial):
        trial.update(self.loss)
        self.scheduler.step()


class BreaksOff(Network):
    """The capture fails while a layer is frozen, the model is in eval mode and the weight is another."""

    def train_step(self, trial):
        terms = trial.update(self.loss)
        self.model.eval()[0].requires_grad_(False)
        self.weight *= 2
        terms["loss"].item()
        self.weight /= 2
        self.model.train()[0].requires_grad_(True)


class CyclesMomentum(Network):
    def add_optimizer(self, config, trial):
        (optimizer,) = trial.optimizers(self.model, {"lr": 0.02})
        trial.schedule(OneCycleLR(optimizer, 0.02, total_steps=trial.total_steps))


class Unfused(Network):
    def add_optimizer(self, config, trial):
        self.optimizer = torch.optim.RMSprop(self.model.parameters())


class ReadsTheScheduler(Network):
    """Nothing on the host shows this, so only the comparison can find it."""

    def add_optimizer(self, config, trial):
        (optimizer,) = trial.optimizers(self.model, {"lr": 0.02})
        self.scheduler = trial.schedule(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99))

    def factor(self):
        return 1 + self.scheduler.last_epoch


@pytest.mark.parametrize(
    ("task", "reason"),
    [
        (Waits, "cannot be captured: called a synchronizing CUDA operation"),
        (Counts, "changes self.weight on the host"),
        (Draws, "changes the random state of python"),
        (ReadsSteps, "uses trial.steps"),
        (ReadsAnIterator, "may read from self.extra"),
        (StepsByHand, "does not leave its optimizers to trial.update"),
        (StepsItsScheduler, "changes self.scheduler on the host"),
        (BreaksOff, "cannot be captured: called a synchronizing CUDA operation"),
        (CyclesMomentum, "changes more of the optimizer than its learning rate"),
        (Unfused, "RMSprop is not fused"),
        (ReadsTheScheduler, "in a replay, and"),
    ],
)
def test_what_cannot_be_replayed_trains_eagerly_with_the_reason(both, task, reason):
    done, warned = both(task)
    assert reason in warned
    assert done.graph.replays == 0


@pytest.mark.gpu
def test_a_loss_that_synchronizes_leaves_the_device_usable(train):
    class Synchronizes(Network):
        def factor(self):
            torch.cuda.synchronize()
            return 1

    with pytest.warns(UserWarning, match="cannot be captured"):
        refused = train(Synchronizes, device="cuda", graph=True)
    assert refused.scores == pytest.approx(train(Network, device="cuda").scores, rel=1e-4)
    assert train(Network, device="cuda", graph=True).trainer.components.graph.replays > 0


@pytest.mark.gpu
def test_capturing_again_and_again_does_not_grow(train):
    held = []

    class Measured(Annealed):
        def start_epoch(self, trial):
            held.append(torch.cuda.memory_reserved())

    train(Measured, device="cuda", graph=True, length="12 epochs")
    assert all(later <= earlier for earlier, later in itertools.pairwise(held[4:])), held


def test_on_another_device_it_trains_as_usual(train):
    with warnings.catch_warnings(action="error"):
        assert train(Network, graph=True).scores == train(Network).scores
