"""A trial that was paused and resumed is bit for bit the one that was not."""

import collections
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

from tests.training.tasks import Regression, X, Y, assert_same_weights
from tuner.errors import TaskError


class Jittered(data.Dataset):
    loads = 0

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        Jittered.loads += 1
        return X[index] + 0.1 * (torch.randn(4) + random.random() + np.random.rand()), Y[index]


class Stream(data.IterableDataset):
    def __iter__(self):
        return (Jittered()[index] for index in torch.randperm(len(X)))


class OwnOrder(data.Sampler):
    def __init__(self):
        self.rng = random.Random(0)

    def __len__(self):
        return len(X)

    def __iter__(self):
        return iter(self.rng.sample(range(len(X)), len(X)))


LOADERS = {
    "shuffled": lambda: {"dataset": Jittered(), "shuffle": True},
    "workers": lambda: {"dataset": Jittered(), "shuffle": True, "num_workers": 2},
    "persistent workers": lambda: {
        "dataset": Jittered(),
        "shuffle": True,
        "num_workers": 1,
        "persistent_workers": True,
    },
    "own generator": lambda: {"dataset": Jittered(), "shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "own sampler": lambda: {"dataset": Jittered(), "sampler": OwnOrder()},
    "weighted": lambda: {"dataset": Jittered(), "sampler": data.WeightedRandomSampler(range(1, 44), 43)},
    "stream": lambda: {"dataset": Stream()},
    "stream with a worker": lambda: {"dataset": Stream(), "num_workers": 1},
}


class Everything(Regression):
    transient = ("scratch",)

    def setup(self, config, trial):
        super().setup(config, trial)
        self.model.insert(2, nn.Dropout(0.3))
        self.train_data = trial.loader(data.DataLoader(batch_size=8, **LOADERS[config["loader"]]()))
        self.parts = {"scales": [nn.Linear(1, 1)]}
        self.scratch = nn.Linear(1, 1)
        self.extra = torch.optim.Adam(self.parts["scales"][0].parameters(), lr=0.01)
        trial.schedule(torch.optim.lr_scheduler.StepLR(self.extra, 1, 0.5), every="epoch")
        self.rng = np.random.default_rng(0)
        self.state.update(recent=collections.deque(maxlen=3), total=np.float32(0), epochs=0)

    def start_epoch(self, trial):
        self.shift = torch.rand(())
        self.state["epochs"] += 1

    def loss(self, batch):
        loss = (
            (self.parts["scales"][0](self.model(batch[0])) - batch[1] + self.shift * self.rng.random()).square().mean()
        )
        if self.training:
            self.state["recent"].append(loss.item())
            self.state["total"] += np.float32(self.trial.every("4 steps"))
        return loss * (1 + sum(self.state["recent"]) + float(self.state["total"]) + self.state["epochs"]) / 10


CONFIG = {"optimizer": {"name": "AdamW", "lr": 0.01, "schedule": {"kind": "cosine", "warmup": "4 steps"}}}


@pytest.mark.parametrize("loader", LOADERS)
def test_exact_in_mid_epoch_and_between_epochs(train, loader):
    config = {**CONFIG, "loader": loader}
    straight = train(Everything, config, length="20 steps")
    resumed = train(Everything, config, length="20 steps", pause_at=2).resumed(6).resumed(15).resumed()
    assert resumed.scores == straight.scores
    assert resumed.task.state == straight.task.state
    assert_same_weights(resumed.task.model, straight.task.model)


def test_exact_with_accumulation_and_the_scaler(train):
    loop = {"length": "4 epochs", "accumulate": 4, "precision": "fp16", "clip_norm": 0.5}
    config = {**CONFIG, "loader": "shuffled"}
    straight, resumed = train(Everything, config, **loop), train(Everything, config, pause_at=3, **loop).resumed()
    assert resumed.scores == straight.scores
    assert (
        resumed.trainer.components.updater.scaler.state_dict()
        == straight.trainer.components.updater.scaler.state_dict()
    )


def test_seeking_loads_no_skipped_example(train):
    paused = train(Everything, {**CONFIG, "loader": "shuffled"}, length="1 epoch", pause_at=4)
    Jittered.loads = 0
    paused.resumed()
    assert Jittered.loads == 43 - 4 * 8


def test_the_cadence_of_evaluation_never_changes_training(train):
    config = {**CONFIG, "loader": "shuffled"}
    often, seldom = (
        train(Everything, config, evaluate_every="1 step"),
        train(Everything, config, evaluate_every="9 epochs"),
    )
    assert (len(often.scores), len(seldom.scores)) == (12, 1)
    assert_same_weights(often.task.model, seldom.task.model)


def test_each_epoch_and_seed_has_its_own_order(train):
    class Watches(Regression):
        def setup(self, config, trial):
            super().setup(config, trial)
            self.train_data, self.firsts = trial.loader(data.TensorDataset(X, Y), batch_size=43, shuffle=True), []

        def loss(self, batch):
            self.firsts += [tuple(batch[1].flatten().tolist())] * self.training
            return super().loss(batch)

    assert len({order for seed in (1, 2) for order in train(Watches, seed=seed).task.firsts}) == 4


def test_state_is_saved_by_name_without_pickled_objects(train, tmp_path):
    paused = train(Everything, {**CONFIG, "loader": "shuffled"}, pause_at=1)
    held = torch.load(tmp_path / paused.of("checkpoint")[0]["file"]["path"], weights_only=True)["held"]
    assert {"model", "optimizers.0", "parts.scales.0", "extra", "rng"} <= set(held) and "scratch" not in held

    class Keeps(Regression):
        def start_epoch(self, trial):
            self.state["things"] = [object()]

    with pytest.raises(TaskError, match=r"self.state\['things'\]\[...\] is a object"):
        train(Keeps)


def test_checkpoints_come_in_any_unit(train):
    def saved_at(every):
        return [event["at"]["steps"] for event in train(Regression, checkpoint_every=every).of("checkpoint")]

    assert (saved_at("1 epoch"), saved_at("5 steps"), saved_at("40 examples"), saved_at(None)) == (
        [6],
        [5, 10],
        [5, 11],
        [],
    )
