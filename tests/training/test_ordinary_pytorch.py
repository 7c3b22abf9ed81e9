"""What plain PyTorch trains, the loop trains, and it counts what was really there."""

import collections

import pytest
import torch
import torchmetrics
from torch import nn
from torch.optim import swa_utils
from torch.utils import data
from torch.utils.checkpoint import checkpoint

import tuner
from tests.training.tasks import Regression, X, Y, assert_same_weights, network
from tuner.errors import TaskError

TOKENS = torch.arange(40).reshape(8, 5) % 7
LABELS = (TOKENS + 1) % 7
LABELS[2:4] = -100


class Masked(tuner.Task):
    def setup(self, config, trial):
        self.train_data = self.valid_data = trial.loader(data.TensorDataset(TOKENS, LABELS), config["batch_size"])
        self.model = nn.Embedding(7, 7)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.5)

    def loss(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0]).flatten(0, 1), batch[1].flatten())


class CountsTokens(Masked):
    def count(self, batch):
        return int((batch[1] != -100).sum())


class DividesByHand(CountsTokens):
    def loss(self, batch):
        is_counted = batch[1] != -100
        logits = self.model(batch[0]).transpose(1, 2)
        return (nn.functional.cross_entropy(logits, batch[1], reduction="none") * is_counted).sum() / is_counted.sum()


@pytest.mark.parametrize("task", [Masked, CountsTokens, DividesByHand])
def test_a_batch_whose_labels_are_all_masked_weighs_nothing(train, task):
    whole = train(task, {"batch_size": 8})
    assert train(task, {"batch_size": 2}, accumulate=4).scores == pytest.approx(whole.scores)
    alone = train(task, {"batch_size": 1}, diverge_after=2)
    assert alone.outcome.state == "completed"
    assert alone.trainer.components.updater.tally.skipped == 4


def test_a_trial_in_which_nothing_counts_has_diverged(train):
    class CountsNothing(Masked):
        def count(self, batch):
            return 0

        def evaluate(self, trial):
            return {"loss": 1.0}

    assert "no batch had an example that counts" in train(CountsNothing, {"batch_size": 2}).outcome.reason


@pytest.mark.parametrize("how", ["ready batches", "tensors of indices"])
def test_batches_that_the_data_makes_weigh_their_examples(train, how):
    class Uneven(Regression):
        def setup(self, config, trial):
            super().setup(config, trial)
            parts = torch.arange(43).split([40, 3])
            if how == "ready batches":
                self.valid_data = trial.loader([(X[part], Y[part]) for part in parts], batch_size=None)
            else:
                self.valid_data = trial.loader(data.TensorDataset(X, Y), batch_size=None, sampler=parts)

    assert train(Uneven).scores == pytest.approx(train(Regression).scores)


def test_a_term_that_some_batches_lack_is_a_mean_over_the_others(train):
    class Sometimes(Regression):
        def loss(self, batch):
            return {"loss": super().loss(batch), **({"rare": 3.0} if len(batch[0]) == 3 else {})}

    assert train(Sometimes, accumulate=6).of("log")[0]["metrics"]["rare"] == 3


def test_a_models_output_may_hold_more_than_terms(train):
    output = collections.namedtuple("Output", ["loss", "cache"])

    class AsAttribute(Regression):
        def loss(self, batch):
            return output(super().loss(batch), object())

    class AsDict(Regression):
        def loss(self, batch):
            return {"loss": super().loss(batch), "cache": object(), "hidden": (batch[0], batch[1])}

    assert train(AsAttribute).scores == train(AsDict).scores == train(Regression).scores


def test_reentrant_checkpointing_with_an_update_of_one_optimizer(train):
    class Two(Regression):
        def setup(self, config, trial):
            super().setup(config, trial)
            self.front = nn.Linear(4, 4)
            self.front_optimizer = torch.optim.SGD(self.front.parameters(), lr=0.01)

        def loss(self, batch):
            hidden = self.front(batch[0])
            if self.config["reentrant"] and self.training:
                return (checkpoint(self.model, hidden, use_reentrant=True) - batch[1]).square().mean()
            return super().loss((hidden, batch[1]))

        def train_step(self, trial):
            trial.update(self.loss, self.optimizers)
            trial.update(self.loss, self.front_optimizer)

    plain = train(Two, {"reentrant": False}).task
    reentrant = train(Two, {"reentrant": True}).task
    assert_same_weights(plain.front, reentrant.front)
    assert torch.equal(plain.model[0].weight.grad, reentrant.model[0].weight.grad)


class StartsLate(Regression):
    def setup(self, config, trial):
        super().setup(config, trial)
        self.rates = {"swa": swa_utils.SWALR(self.optimizers[0], swa_lr=0.01, anneal_epochs=1)}

    def start_epoch(self, trial):
        if trial.epochs >= 5:
            self.rates["swa"].step()


def test_a_scheduler_may_start_late(train):
    assert train(StartsLate, length="6 epochs").task.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.01)
    with pytest.warns(UserWarning, match="Nothing stepped the scheduler self.rates.swa"):
        assert train(StartsLate, length="4 epochs").outcome.state == "completed"


def test_a_scheduler_that_no_code_uses_is_refused(train):
    class Forgets(Regression):
        def setup(self, config, trial):
            super().setup(config, trial)
            self.decay = torch.optim.lr_scheduler.StepLR(self.optimizers[0], 1)

        def start_epoch(self, trial):
            pass

    with pytest.raises(TaskError, match=r"Nothing steps the scheduler self\.decay"):
        train(Forgets, length="9 epochs")


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_schedule_free_optimizer_trains_as_its_manual_says(train, by_hand):
    class Free(Regression):
        def evaluate(self, trial):
            if not by_hand:
                return super().evaluate(trial)
            self.optimizers[0].eval()
            results = super().evaluate(trial)
            self.optimizers[0].train()
            return results

    config = {"optimizer": {"name": "schedulefree.SGDScheduleFree", "lr": 0.1}, "batch_size": 43}
    training = train(Free, config, length="5 steps", final="all")
    model = network()
    optimizer = type(training.task.optimizers[0])(model.parameters(), lr=0.1)
    optimizer.train()
    for _ in range(5):
        optimizer.zero_grad()
        (model(X) - Y).square().mean().backward()
        optimizer.step()
    optimizer.eval()
    assert training.best == pytest.approx((model(X) - Y).square().mean().item(), rel=1e-5)
    assert training.of("final")[0]["metrics"]["loss"] == training.best


class Announced(data.TensorDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch


class AnnouncedOrder(data.SequentialSampler):
    set_epoch = Announced.set_epoch


def test_set_epoch_reaches_through_wrappers(train):
    class Wraps(Regression):
        def setup(self, config, trial):
            super().setup(config, trial)
            self.inner = Announced(X, Y)
            joined = data.ConcatDataset([trial.split(self.inner)[0], data.TensorDataset(X, Y)])
            self.order = AnnouncedOrder(joined)
            self.train_data = trial.loader(joined, batch_sampler=data.BatchSampler(self.order, 50, False))

    task = train(Wraps, length="3 epochs").task
    assert task.inner.epoch == task.order.epoch == 2


def test_a_metric_inside_a_module_is_treated_as_a_bare_one(train):
    class Nested(Regression):
        def setup(self, config, trial):
            super().setup(config, trial)
            self.metrics = nn.ModuleDict({"squared": torchmetrics.MeanSquaredError()})

        def loss(self, batch):
            self.metrics["squared"].update(self.model(batch[0]).detach(), batch[1])
            return {"loss": super().loss(batch), "squared": self.metrics["squared"]}

    assert train(Nested, metric="squared").scores == pytest.approx(train(Regression).scores)
