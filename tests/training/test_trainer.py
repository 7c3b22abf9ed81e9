"""The trainer by itself, with no search around it."""

import pytest
import torch

from tests.training.tasks import Regression
from tuner.runners.task.standalone import LocalFiles
from tuner.spec.settings.blocks import Loop, Objective
from tuner.training.interfaces import TrainerCallback, TrainerConfig
from tuner.training.optim.retuning import retuned
from tuner.training.trainer import Trainer


class InterruptsAtStep8(TrainerCallback):
    def should_interrupt(self, before, at):
        return at.steps == 8


def set_up(folder, task=Regression, callback=None):
    config = TrainerConfig({}, Loop.model_validate({"length": "3 epochs"}), Objective(metric="loss", mode="min"), 3)
    trainer = Trainer(task, config, files=LocalFiles(folder), device=torch.device("cpu"), callback=callback)
    trainer.set_up()
    return trainer


def to_the_end(trainer):
    results = []
    while not trainer.is_finished:
        results.append(trainer.train_until_evaluation())
    return results


class SchedulesLate(Regression):
    """Its schedule is made after setup, and so is saved with references to the trainer's own parts."""

    def train_step(self, trial):
        if trial.steps == 2:
            self.optimizers = trial.optimizers(self.model, {"name": "SGD", "lr": 0.1, "schedule": "linear"})
        super().train_step(trial)


@pytest.mark.parametrize("task", [Regression, SchedulesLate])
def test_it_saves_between_evaluations_and_another_goes_on_exactly(tmp_path, task):
    straight = to_the_end(set_up(tmp_path, task))
    first = set_up(tmp_path, task, InterruptsAtStep8())
    assert [first.train_until_evaluation(), first.train_until_evaluation()] == [straight[0], {}]
    first.save(tmp_path)

    second = set_up(tmp_path, task)
    second.load(tmp_path)
    assert (second.progress.steps, to_the_end(second)) == (8, straight[1:])


CYCLED = {"initial_lr": 1.0, "momentum": 0.9}  # a group whose momentum a scheduler moves


@pytest.mark.parametrize(
    ("saved", "old", "new", "expected"),
    [
        ({"betas": (0.9, 0.99)}, {"betas": (0.9, 0.99)}, {"betas": (0.5, 0.99)}, {"betas": (0.5, 0.99)}),
        (CYCLED | {"momentum": 0.7}, CYCLED, CYCLED | {"momentum": 0.5}, CYCLED | {"momentum": 0.7}),
        ({"epsilon": 0.25}, {"epsilon": 1.0}, {"epsilon": 0.5}, {"epsilon": 0.125}),
        ({"weights": [0.25]}, {"weights": [1.0]}, {"weights": [0.5]}, {"weights": [0.25]}),
        ({"milestones": {3: 1}}, {"milestones": {3: 1}}, {"milestones": {5: 1}}, {"milestones": {5: 1}}),
        ([{"lr": 0.5}, {"lr": 7.0}], [{"lr": 1.0}], [{"lr": 4.0}], [{"lr": 2.0}, {"lr": 7.0}]),  # a later group
        ({"lr": torch.tensor(0.5)}, {"lr": 1.0}, {"lr": 4.0}, {"lr": 2.0}),
        ({"lr": 0.0}, {"lr": 0.0}, {"lr": 4.0}, {"lr": 4.0}),
    ],
)
def test_a_new_configs_values_replace_those_that_training_left_alone(saved, old, new, expected):
    assert retuned(saved, old, new) == expected
