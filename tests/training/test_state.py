"""State is found wherever a task keeps it: neither a pause nor a load changes the model."""

import random
from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from tests.training.habits import HABITS, Mixed
from tests.training.tasks import Regression, X, Y
from tuner.record.formats.saved_state import upgraded
from tuner.training.checkpoint.tensor_files import load_state
from tuner.training.state.exports import model_tensors
from tuner.training.state.values import map_tensors

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "error:self\\.")
STEPS = 18  # four to an epoch


def loaded(training):
    trainer = training.place.trainer_for(training.attempt, training.artifacts, is_loading=True)
    trainer.set_up()
    trainer.load_weights(training.artifacts.read_weights(training.weights))
    return trainer


def assert_pauses_change_nothing(train, habits, pauses, **loop):
    config = {"habits": habits}
    straight = train(Mixed, config, length=f"{STEPS} steps", **loop)
    assert straight.outcome.state == "completed"
    assert loaded(straight).evaluate()["loss"] == straight.best

    paused = train(Mixed, config, length=f"{STEPS} steps", pause_at=pauses[0], **loop)
    for step in pauses[1:]:
        paused = paused.resumed(step)
    finished = paused.resumed(final="all")
    assert finished.scores == straight.scores
    assert finished.of("final")[0]["metrics"]["loss"] == straight.best


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.slow
def test_each_habit(train, habit):
    assert_pauses_change_nothing(train, [habit], [1, 5, 8, 10, 14])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_a_mix_of_habits(train, seed):
    rng = random.Random(seed)
    habits = rng.sample(sorted(HABITS), 5)
    pauses = sorted(rng.sample(range(1, STEPS), 3))
    assert_pauses_change_nothing(train, habits, pauses, evaluate_every=f"{rng.randint(2, 7)} steps")


@pytest.mark.parametrize("where", ["setup", "start_epoch", "train_step"])
def test_a_submodule_keeps_its_mode(train, where):
    class Freezes(Regression):
        def setup(self, config, trial):
            super().setup(config, trial)
            self.model.insert(1, nn.BatchNorm1d(8))
            self.model[1].train(where != "setup")

        def start_epoch(self, trial):
            if where == "start_epoch" and not trial.epochs:
                self.model[1].eval()

        def train_step(self, trial):
            if where == "train_step" and not trial.steps:
                self.model[1].eval()
            assert self.model[0].training
            super().train_step(trial)

    task = train(Freezes, evaluate_every="2 steps", pause_at=7).resumed().task
    assert task.model[1].num_batches_tracked == 0


def test_data_stays_out_of_the_files(train, tmp_path):
    class Holds(Regression):
        def setup(self, config, trial):
            super().setup(config, trial)
            self.table = torch.randn(100_000, 4)
            self.arrays = SimpleNamespace(x=self.table.numpy().copy())
            self.cached = trial.cached("rows", lambda: {"x": torch.randn(100_000, 4)})

        def start_epoch(self, trial):
            self.row = self.table[trial.epochs]
            self.rows = [(torch.randn(4), torch.randn(1)) for _ in range(500)]
            self.train_data = trial.loader(self.rows, batch_size=100)

    paused = train(Holds, pause_at=7)
    assert paused.of("checkpoint")[0]["file"]["bytes"] < 100_000
    assert paused.weights.size < 50_000  # it has digests of a sample of the rows, which would take 200 kB themselves


def test_an_export_has_the_trained_tensors_wherever_they_are(train, tmp_path):
    training = train(Mixed, {"habits": ["EmaInADict", "PlainObjects", "GeneratorsInTheData"]})
    tensors = model_tensors(load_state(tmp_path / training.weights.path))
    network = {f"parts.inner.all.0.network.{layer}.{name}" for layer in (0, 2) for name in ("weight", "bias")}
    assert set(tensors) == {"shadow.bias", *network, *(f"model.{name}" for name in training.task.model.state_dict())}


def test_state_on_the_class_is_each_trials_own(train):
    class Remembers(Regression):
        state = {"seen": [], "by_layer": {"first": torch.zeros(())}}

        def start_epoch(self, trial):
            self.state["seen"].append(trial.epochs)
            self.state["by_layer"]["first"] += 1

    assert train(Remembers).task.state == train(Remembers).task.state == {"seen": [0, 1], "by_layer": {"first": 2}}


def test_gradients_that_a_step_by_hand_has_added_up_survive(train):
    class ByHand(Regression):
        def train_step(self, trial):
            self.loss(trial.next_batches()[0]).backward()
            if trial.steps % 3 == 2:
                self.optimizers[0].step()
                self.optimizers[0].zero_grad()

    assert train(ByHand, pause_at=4).resumed().scores == train(ByHand).scores


def test_two_shuffled_loaders_have_their_own_orders(train):
    class Pairs(Regression):
        def setup(self, config, trial):
            super().setup(config, trial)
            self.sides = [self.shuffled(), self.shuffled()]
            self.orders = []

        def shuffled(self):
            return self.trial.loader(range(20), batch_size=20, shuffle=True)

        def read(self):
            loaders = [*self.sides, self.shuffled(), self.shuffled()]
            self.orders += [tuple(next(iter(loader)).tolist()) for loader in loaders]

        def train_step(self, trial):
            self.read()
            super().train_step(trial)

        def evaluate(self, trial):
            self.read()
            return super().evaluate(trial)

    orders = train(Pairs, length="3 steps").task.orders
    assert len(set(orders)) == len(orders) == 16
    assert train(Pairs, length="3 steps", pause_at=2).resumed().task.orders == orders


def test_the_training_loaders_order_is_as_released(train):
    class Second(Regression):
        def setup(self, config, trial):
            super().setup(config, trial)
            self.train_data = trial.loader(range(len(X)), batch_size=6, shuffle=True)

        def train_step(self, trial):
            self.first = trial.next_batches()[0].tolist()

    assert train(Second, length="1 step").task.first == [20, 26, 3, 42, 16, 34]


EVERY = """
class Counts(Regression):
    def train_step(self, trial):
        {edit}
        super().train_step(trial)
        if trial.every("4 steps"):
            self.state.setdefault("steps", []).append(trial.steps)
"""


@pytest.mark.parametrize("edit", ["# a\n\n\n        # comment", "trial.every('3 steps')\n        unused = 1"])
def test_every_keeps_its_place_after_an_edit(train, edit):
    def task_class(edit):
        names = {"Regression": Regression}
        exec(EVERY.format(edit=edit), names)
        return names["Counts"]

    paused = train(task_class(""), pause_at=6)
    paused.place = replace(paused.place, task_class=task_class(edit))
    assert paused.resumed().task.state["steps"] == [4, 8]


class Average:
    """Like many such classes, it keeps whatever `load_state_dict` is given."""

    def __init__(self, device):
        self.tensors = {"near": torch.zeros(2, device=device), "far": [torch.zeros(2)]}

    def state_dict(self):
        return self.tensors

    def load_state_dict(self, state):
        self.tensors = state


def test_a_tensor_returns_to_the_kind_of_device_that_it_came_from(train):
    class Spread(Regression):
        def setup(self, config, trial):
            self.average = Average(trial.device)
            self.train_data = trial.loader(TensorDataset(X, Y))

    def trainer():
        made = replace(place, device=torch.device("meta")).trainer_for(done.attempt, done.artifacts)
        made.set_up()
        return made

    def as_in_a_file(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype)

    done = train(Regression, length="1 step")
    place = replace(done.place, task_class=Spread)
    first = trainer()
    first.task.recent = deque([torch.ones(2, device="meta"), torch.ones(2)])
    first.task.state["history"] = [torch.ones(2), torch.ones(2, device="meta")]
    second = trainer()
    second.load_weights(map_tensors(first.weights(), as_in_a_file))

    task = second.task
    tensors = [task.average.tensors["near"], *task.average.tensors["far"], *task.recent, *task.state["history"]]
    assert [tensor.device.type for tensor in tensors] == ["meta", "cpu", "meta", "cpu", "cpu", "meta"]


def test_a_checkpoint_of_format_1_resumes(train):
    class Counts(Regression):
        def train_step(self, trial):
            super().train_step(trial)
            if trial.every("4 steps"):
                self.state.setdefault("steps", []).append(trial.steps)

    config = {"optimizer": {"lr": 0.01, "schedule": "cosine"}}
    paused = train(Counts, config, pause_at=7)
    saved = paused.trainer.state_dict()
    old = {key: saved[key] for key in ("held", "ranks", "updater", "log", "loop")}
    old["state"] = {"steps": [4]}
    old["counters"] = {"steps": 7, "seconds": 0.0, "_gates": {"train_step:1 4 steps True": (1, 4)}}
    own = old["ranks"][0]
    del own["tensors"]
    own["feed"] = {"epochs": 1, "examples": 51, "drawn": 1, "is_open": True, "earlier_passes": 1}

    trainer = paused.place.trainer_for(paused.attempt, paused.artifacts)
    trainer.set_up()
    trainer.load_state_dict(upgraded(old))
    for _ in range(5):
        trainer.train_step(lambda seconds: 0.0)
    assert trainer.task.state == {"steps": [4, 8]}
    assert trainer.evaluate()["loss"] == train(Counts, config).scores[-1]


def test_start_epoch_may_use_up_what_an_earlier_epoch_made(train):
    class Rewinds(Regression):
        def start_epoch(self, trial):
            if trial.epochs == 0:
                self.first = {name: value.clone() for name, value in self.model.state_dict().items()}
            if trial.epochs == 1:
                self.model.load_state_dict(self.first)
                del self.first

    with pytest.warns(UserWarning, match="its first run had removed self.first"):
        assert train(Rewinds, pause_at=3).resumed(8).resumed(9).resumed().scores == train(Rewinds).scores
