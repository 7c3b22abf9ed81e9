import copy
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tuner.training.cache import TrialCache
from tuner.training.state import module_backup

INPUTS = torch.linspace(-1, 1, 600).reshape(4, 150)


def make():
    model = nn.Sequential(nn.Linear(150, 150), nn.BatchNorm1d(150), nn.Linear(150, 150))
    model[2].weight = model[0].weight
    model.settings = SimpleNamespace(labels=["a"])
    return model


def trial_of(entries):
    return TrialCache(entries, SimpleNamespace(mark_cached=lambda value: None), nullcontext)


def train(model):
    model(INPUTS).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()


def behaviour(model):
    outputs = model(INPUTS)
    outputs.square().sum().backward()
    state = {name: tensor.tolist()[:2] if tensor.ndim else tensor.item() for name, tensor in model.state_dict().items()}
    gradients = [parameter.grad.sum().item() for parameter in model.parameters()]
    return outputs.tolist(), state, gradients, repr(model), model.settings, model[2].weight is model[0].weight


CHANGES = {
    "training": train,
    "a write through NumPy": lambda model: model[0].weight.data.numpy().fill(0),
    "a new head": lambda model: model.append(nn.Linear(150, 2)),
    "a replaced layer": lambda model: setattr(model, "1", nn.Identity()),
    "freezing": lambda model: model.requires_grad_(False).eval(),
    "another type": lambda model: model.half(),
    "a forward hook": lambda model: model[0].register_forward_hook(lambda _, __, output: output * 0),
    "a gradient hook": lambda model: model[0].weight.register_hook(lambda gradient: gradient * 0),
    "a parametrization": lambda model: nn.utils.parametrizations.weight_norm(model[0]),
    "a setting": lambda model: model.settings.labels.append("b"),
}


@pytest.mark.parametrize("is_large", [False, True], ids=["small", "large"])
@pytest.mark.parametrize("change", CHANGES)
def test_each_trial_gets_a_cached_module_as_it_was_made(change, is_large, monkeypatch, caplog):
    if is_large:
        monkeypatch.setattr(module_backup, "MAX_COPIED_MODEL_BYTES", 0)
    entries = {}
    loads = []

    def load():
        loads.append(1)
        return {"model": make(), "name": "tiny"}

    expected = behaviour(trial_of({}).get("key", make))
    for _ in range(3):
        CHANGES[change](trial_of(entries).get("key", load)["model"])
    assert behaviour(trial_of(entries).get("key", load)["model"]) == expected
    is_loaded_again = is_large and change in ("training", "a write through NumPy")
    assert len(loads) == 1 + is_loaded_again
    assert ("An earlier trial changed the weights" in caplog.text) == is_loaded_again


def test_a_trial_keeps_its_own_changes():
    trial = trial_of({})
    model = trial.get("key", make)
    train(model)
    trained = copy.deepcopy(model.state_dict())
    assert trial.get("key", make) is model
    torch.testing.assert_close(model.state_dict(), trained)
