import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import tuner
from tests.training.tasks import OneWeight, Regression, X, Y, assert_same_weights, network


def plain_loop(batch_size, precision="fp32", clip=lambda parameters: None):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    for _ in range(2):
        for x, y in zip(X.split(batch_size), Y.split(batch_size), strict=True):
            optimizer.zero_grad()
            with torch.autocast("cpu", {"fp16": torch.float16}.get(precision, torch.bfloat16), precision[2:] == "16"):
                loss = (model(x) - y).square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            clip(model.parameters())
            scaler.step(optimizer)
            scaler.update()
    return model


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
def test_parity_with_a_plain_loop(train, precision):
    assert_same_weights(train(Regression, precision=precision).task.model, plain_loop(8, precision))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("setting", "clip"), [("clip_norm", nn.utils.clip_grad_norm_), ("clip_value", nn.utils.clip_grad_value_)]
)
def test_clipping_comes_after_unscaling(train, precision, setting, clip):
    expected = plain_loop(8, precision, lambda parameters: clip(parameters, 0.05))
    assert_same_weights(train(Regression, precision=precision, **{setting: 0.05}).task.model, expected, atol=1e-6)


def test_four_batches_of_8_are_one_of_32_even_when_the_last_is_short(train):
    done = train(Regression, accumulate=4)
    assert_same_weights(done.task.model, plain_loop(32), atol=1e-6)
    assert (done.trainer.progress.steps, done.task.trial.total_steps, done.task.trial.examples) == (4, 4, 86)


def test_a_bad_update_is_skipped_and_counted(train):
    done = train(OneWeight, {"gradients": [1, math.nan, 2, math.inf, 4]}, length="1 epoch")
    assert (done.scores, done.outcome.state, done.of("log")[-1]["metrics"]["skipped_updates"]) == (
        [-7],
        "completed",
        2,
    )


def test_a_run_of_bad_updates_is_divergence(train):
    done = train(OneWeight, {"gradients": [1] + [math.nan] * 20}, diverge_after=4)
    assert (done.outcome.state, done.outcome.reason, done.trainer.progress.steps) == (
        "diverged",
        "the loss was nan in 4 updates in a row",
        5,
    )


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda self, _: self.weight.detach(), "no gradient"),
        (lambda self, _: self.weight.sqrt(), "gradient was not finite"),
    ],
)
def test_a_finite_loss_without_a_usable_gradient(train, loss, reason):
    done = train(type("Task", (OneWeight,), {"loss": loss}), {"gradients": [1.0]})
    assert reason in done.outcome.reason
    assert done.task.weight.item() == 0


def test_a_skipped_batch_leaves_no_trace_in_batch_norm(train):
    class Normalised(Regression):
        def setup(self, config, trial):
            super().setup(config, trial)
            self.model.insert(0, nn.BatchNorm1d(4, affine=False))

        def loss(self, batch):
            return super().loss([batch[0] * (math.nan if self.trial.steps == 2 else 1), batch[1]])

    assert train(Normalised).outcome.state == "completed"


def test_sparse_and_dense_parameters_split_and_clip_together(train):
    class Sparse(tuner.Task):
        def setup(self, config, trial):
            self.model = nn.ModuleDict(
                {"table": nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)}
            )
            self.model.bias = nn.Parameter(torch.zeros(()))
            self.optimizers = trial.optimizers(self.model, config)
            self.train_data = self.valid_data = trial.loader(TensorDataset(torch.tensor([1, 1, 1])), batch_size=3)

        def loss(self, batch):
            return self.model["table"](batch[0]).sum() + 4 * self.model.bias

    # The gradients are 3 and 4, so the norm is 5.
    model = train(Sparse, {"name": "SGD", "lr": 1, "weight_decay": 0.5}, length="1 step", clip_norm=1).task.model
    assert [*model["table"].weight.flatten().tolist(), model.bias.item()] == pytest.approx([0, -0.6, 0, -0.8])
    assert [type(optimizer).__name__ for optimizer in train(Sparse, {"name": "adamw"}).task.optimizers] == [
        "AdamW",
        "SparseAdam",
    ]


def test_an_update_touches_its_own_optimizers_alone(train):
    class Game(OneWeight):
        def setup(self, config, trial):
            super().setup(config, trial)
            self.other = nn.Parameter(torch.ones(()))
            self.other_optimizer = torch.optim.SGD([self.other], lr=1)

        def loss(self, batch):
            return {"loss": self.weight * self.other * batch[0].sum(), "seen": batch[0].sum()}

        def train_step(self, trial):
            batches = trial.next_batches()
            self.terms = [
                trial.update(self.loss, optimizer, batches=batches)
                for optimizer in (self.optimizer, self.other_optimizer)
            ]

    done = train(Game, {"gradients": [2.0]}, length="1 step")
    assert (done.task.weight.item(), done.task.other.item(), done.task.trial.examples) == (-2, 5, 1)
    assert [(terms["loss"].item(), terms["loss"].requires_grad) for terms in done.task.terms] == [
        (0, False),
        (-4, False),
    ]
    assert done.of("log")[0]["metrics"]["other_optimizer/gradient_norm"] == 4


def test_an_optimizer_that_needs_a_closure(train):
    assert train(Regression, {"optimizer": {"name": "LBFGS"}, "batch_size": 43}).scores[-1] < 0.01


@pytest.mark.slow
def test_a_compiled_checkpoint_loads_without_compile_and_the_reverse(train, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))  # Inductor takes half a minute
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    done = train(Regression, {"batch_size": 43}, compile=True, length="3 steps", evaluate_every="9 steps", pause_at=1)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    done = done.resumed(pause_at=2, compile=False).resumed(compile=True)
    assert_same_weights(done.task.model, train(Regression, {"batch_size": 43}, length="3 steps").task.model, atol=1e-6)


def test_kernel_settings_reach_torch_and_do_not_outlast_their_trial(train):
    class Reports(OneWeight):
        def evaluate(self, trial):
            return {"loss": torch.are_deterministic_algorithms_enabled() + 2 * torch.backends.cudnn.benchmark}

    scores = [
        train(Reports, {"gradients": [1.0]}, kernels=kernels).best
        for kernels in ("deterministic", "benchmark", "default")
    ]
    assert scores == [1, 2, 0]
