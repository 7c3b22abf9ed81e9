"""Fused optimizers, and updates that the device applies or skips by itself."""

import math

import pytest
import torch
from torch import nn
from torch.nn.functional import embedding

from tests.training.test_graph import Network
from tuner.training.optim.optimizers import build_optimizers

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize(
    ("block", "fused"),
    [
        ({}, True),
        ({"name": "SGD"}, True),
        ({"fused": False}, False),
        ({"foreach": True}, None),
        ({"name": "NAdam"}, None),
    ],
)
def test_an_optimizer_is_fused_unless_the_config_chooses_or_torch_has_none(block, fused):
    (optimizer,) = build_optimizers(nn.Linear(2, 2), block)
    assert optimizer.param_groups[0].get("fused") is fused


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adagrad"])
def test_the_device_skips_just_what_the_host_would(train, device, name):
    block = {"name": name, "lr": 0.02} | ({"momentum": 0.9} if name == "SGD" else {})
    fused, plain = (
        train(Network, {"optimizer": block | choice, "bad_rows": 6}, device=device, clip_norm=0.5)
        for choice in ({}, {"foreach": False})
    )
    assert fused.scores == pytest.approx(plain.scores, rel=1e-4)
    assert fused.task.model[1].num_batches_tracked == plain.task.model[1].num_batches_tracked < 20
    for ours, theirs in zip(fused.of("log"), plain.of("log"), strict=True):
        for term in ("loss", "gradient_norm", "skipped_updates"):
            assert ours["metrics"][term] == pytest.approx(theirs["metrics"][term], rel=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_skips_that_are_read_late_still_mean_divergence(train, device):
    class Explodes(Network):
        def factor(self):
            return math.inf if self.trial.steps >= 3 else 1

    done = train(Explodes, device=device, diverge_after=4)
    assert done.outcome.reason == "the loss was inf in 4 updates in a row"
    assert all(parameter.isfinite().all() for parameter in done.task.model.parameters())


@pytest.mark.parametrize("kind", ["sparse", "half", "joins late", "strided"])
def test_parameters_that_the_kernels_do_not_fit_are_stepped_as_before(kind):
    def trained(**choice):
        weights = nn.ParameterList([torch.ones(4, 6), torch.ones(4, 6)])
        if kind == "strided":
            weights[0] = torch.ones(4, 12)[:, ::2]
        weights.to(torch.bfloat16 if kind == "half" else torch.float32)
        (optimizer,) = build_optimizers(weights, {"name": "SGD", "lr": 0.1, "momentum": 0.5, **choice})
        for step in range(3):
            optimizer.zero_grad()
            used = weights[:1] if kind == "joins late" and not step else weights
            sum(embedding(torch.tensor([1]), weight, sparse=kind == "sparse").sum() for weight in used).backward()
            optimizer.step()
        return [weight.tolist() for weight in weights]

    assert trained() == trained(fused=False)


@pytest.mark.parametrize("block", [{}, {"name": "SGD", "lr": 0.1, "momentum": 0.9}])
def test_a_model_may_turn_to_channels_last_after_its_first_steps(block):
    def trained(**choice):
        torch.manual_seed(0)
        model = nn.Conv2d(2, 3, 2)
        (optimizer,) = build_optimizers(model, block | choice)
        for memory_format in (torch.contiguous_format, torch.channels_last, torch.channels_last):
            model.to(memory_format=memory_format).zero_grad()
            model(torch.randn(1, 2, 3, 3)).square().sum().backward()
            optimizer.step()
        return model.weight

    torch.testing.assert_close(trained(), trained(fused=False))


def test_a_hook_on_the_step_does_not_run_for_a_skipped_update(train):
    steps = []

    class Hooked(Network):
        def add_optimizer(self, config, trial):
            super().add_optimizer(config, trial)
            self.optimizers[0].register_step_post_hook(lambda *_: steps.append(trial.steps))

    skipped = train(Hooked, {"bad_rows": 2}).of("log")[-1]["metrics"]["skipped_updates"]
    assert (skipped > 0, len(steps)) == (True, 26 - skipped)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_no_update_waits_for_the_card(train, precision):
    class Strict(Network):
        def train_step(self, trial):
            torch.cuda.set_sync_debug_mode("error" if 14 < trial.steps < 24 else "default")
            try:
                trial.update(self.loss)
            finally:
                torch.cuda.set_sync_debug_mode("default")

    done = train(Strict, {"bad_rows": 2}, device="cuda", precision=precision, clip_norm=1.0)
    assert done.trainer.progress.steps == 26
