import math

import pytest
import safetensors.torch
import torch
from torch.optim import lr_scheduler

import tuner
from tests.support import NOISY
from tests.training.tasks import OneWeight, Regression, assert_same_weights, network
from tuner.errors import TaskError


class Rates(Regression):
    def setup(self, config, trial):
        super().setup(config, trial)
        self.rates = []

    def train_step(self, trial):
        self.rates.append(self.optimizers[0].param_groups[0]["lr"])
        super().train_step(trial)


def cosine(share):
    return (1 + math.cos(math.pi * share)) / 2


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ({"warmup": "4 steps"}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"warmup": "24 examples"}, [1 / 3, 2 / 3, 1, 1, 1, 1]),
        ({"kind": "linear", "warmup": "2 steps"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"kind": "cosine", "warmup": "0.5 epochs", "floor": 0.2}, [1 / 3, 2 / 3, 1, 1, 0.8, 0.4]),
        ("cosine", [cosine(step / 6) for step in range(6)]),
        ({"kind": "multistep", "milestones": ["2 steps", "32 examples"], "gamma": 0.5}, [1, 1, 0.5, 0.5, 0.25, 0.25]),
        ({"kind": "exponential", "start": "2 steps", "gamma": 0.25, "every": "2 steps"}, [1, 1, 1, 0.5, 0.25, 0.125]),
        ({"kind": "cosine_restarts", "period": "2 steps", "growth": 2}, [1, 0.5, 1, cosine(0.25), 0.5, cosine(0.75)]),
    ],
)
def test_schedules_worked_out_by_hand_also_across_a_resume(train, schedule, factors):
    first = train(Rates, {"optimizer": {"name": "SGD", "lr": 0.01, "schedule": schedule}}, length="1 epoch", pause_at=3)
    assert first.resumed().task.rates == pytest.approx([0.01 * factor for factor in factors])


def test_groups_and_freezing_by_pattern(train):
    groups = [{"match": "*.bias", "weight_decay": 0}, {"match": "2", "lr_factor": 0.1}]
    task = train(
        Regression, {"optimizer": {"name": "torch.optim.AdamW", "lr": 0.5, "groups": groups, "freeze": ["0.weight"]}}
    ).task
    names = {parameter: name for name, parameter in task.model.named_parameters()}
    found = {
        names[parameter]: (group["lr"], group["weight_decay"])
        for group in task.optimizers[0].param_groups
        for parameter in group["params"]
    }
    assert found == {"0.bias": (0.5, 0), "2.weight": (0.05, 0.01), "2.bias": (0.05, 0)}
    assert task.model[0].weight.equal(network()[0].weight)


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        ({"name": "AdamV"}, "Did you mean 'Adam"),
        ({"weight_decy": 1}, "Did you mean 'weight_decay'"),
        ({"freeze": ["encoder.*"]}, "matches no parameter"),
        ({"groups": [{"match": "bias", "lr_factor": 2}]}, "matches no parameter"),
        ({"schedule": {"kind": "cosine_restarts"}}, "needs `period`"),
        ({"schedule": {"warm_up": "1 epoch"}}, "Did you mean 'warmup'"),
    ],
)
def test_refusals(train, block, expected):
    with pytest.raises(TaskError, match=expected):
        train(Regression, {"optimizer": block})


@pytest.mark.parametrize("base", [Regression, Rates], ids=["default step", "own step"])
def test_a_scheduler_that_nothing_steps_is_an_error(train, base):
    class Forgets(base):
        def setup(self, config, trial):
            super().setup(config, trial)
            self.decay = lr_scheduler.StepLR(self.optimizers[0], 1)

    with pytest.raises(TaskError, match=r"Nothing steps the scheduler self\.decay"):
        train(Forgets)


@pytest.mark.parametrize("is_scheduled", [True, False])
def test_reduce_on_plateau_gets_the_objective(train, is_scheduled):
    class Reduces(OneWeight):
        def setup(self, config, trial):
            super().setup(config, trial)
            self.reducer = lr_scheduler.ReduceLROnPlateau(self.optimizer, factor=0.5, patience=0)
            if is_scheduled:
                trial.schedule(self.reducer, every="evaluation")

    assert train(Reduces, {"gradients": [1.0]}, mode="max", length="4 epochs").scores == [-1, -2, -2.5, -2.75]


def test_a_warm_start_reports_what_did_not_fit(train, tmp_path):
    weights = {"net.0.weight": torch.ones(8, 4), "net.0.bias": torch.ones(3), "net.head.weight": torch.ones(1)}
    safetensors.torch.save_file(weights, tmp_path / "start.safetensors")
    done = train(Regression, {"optimizer": {"lr": 0, "warm_start": str(tmp_path / "start.safetensors")}})
    (report,) = done.of("model")[0]["warm_starts"]
    assert (report["missing"], report["unexpected"]) == (["0.bias", "2.weight", "2.bias"], ["0.bias", "head.weight"])
    assert done.task.model[0].weight.equal(torch.ones(8, 4))


def test_a_warm_start_from_another_runs_winner(train, project):
    run = project.write(NOISY).inline()
    done = train(Regression, {"optimizer": {"lr": 0, "warm_start": str(project.run)}})
    assert done.task.model[0].weight.equal(tuner.load_best(run).model[0].weight)


def test_snapshots_are_the_weights_at_each_restart(train):
    class Ensemble(Regression):
        def evaluate(self, trial):
            self.members = [self.model[2].bias.item() for _ in trial.snapshots()]
            return super().evaluate(trial)

    config = {"optimizer": {"schedule": {"kind": "cosine_restarts", "period": "1 epoch", "snapshots": True}}}
    done = train(Ensemble, config, length="3 epochs", pause_at=8).resumed()
    shorter = [train(Regression, config, length=f"{epochs} epochs").task.model for epochs in (1, 2, 3)]
    assert done.task.members == [model[2].bias.item() for model in shorter]
    assert_same_weights(done.task.model, shorter[-1])
