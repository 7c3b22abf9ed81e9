from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch

from tests.training.tasks import Regression
from tuner.training.data.batches import on_device

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Sample:
    values: torch.Tensor


class WithDropout(Regression):
    def setup(self, config, trial):
        super().setup(config, trial)
        self.model.insert(2, torch.nn.Dropout(0.5))

    def loss(self, batch):
        self.seen = batch[0].device.type, self.model(batch[0]).dtype
        return super().loss(batch)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_any_nested_batch_reaches_the_device(device):
    one = torch.ones(1)
    moved = on_device({"a": [one, (one, "text")], "b": Pair(one, Sample(one))}, torch.device(device))
    tensors = [moved["a"][0], moved["a"][1][0], moved["b"].first, moved["b"].second.values]
    assert ({tensor.device.type for tensor in tensors}, moved["a"][1][1]) == ({device}, "text")


@pytest.mark.gpu
def test_placement_and_fp16(train):
    done = train(WithDropout, device="cuda", precision="fp16", length="10 epochs")
    assert done.task.seen == ("cuda", torch.float16)
    assert done.scores[-1] < done.scores[0]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_resume_restores_cudas_generator_and_the_scaler(train, precision):
    loop = {"device": "cuda", "precision": precision, "kernels": "deterministic"}
    straight, resumed = train(WithDropout, **loop), train(WithDropout, pause_at=4, **loop).resumed()
    assert resumed.scores == straight.scores
    assert resumed.trainer.components.updater.state_dict() == straight.trainer.components.updater.state_dict()
