"""`loop.compile` from one trial to the next."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.training.tasks import Regression
from tuner.runners.task.isolation import isolated
from tuner.spec.settings.blocks import Loop
from tuner.training import compiling
from tuner.training.compiling import ModuleCompiler

LOOP = Loop.model_validate({"length": "1 step"})
COMPILED = LOOP.model_copy(update={"compile": True})
INPUTS = torch.linspace(-1, 1, 4)


@pytest.fixture
def fresh():
    compiling._kept.drop()
    yield
    compiling._kept.drop()


@pytest.fixture
def graphs(fresh, monkeypatch):
    """Gains each graph that is compiled, without Inductor, which takes half a minute."""
    found = []

    def counting(graph, inputs):
        found.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counting))
    return found


def run_trial(*modules, loop=COMPILED):
    with isolated(loop):
        compiler = ModuleCompiler(loop)
        for module in modules:
            expected = module(INPUTS)
            compiler.compile_in_place(module)
            assert torch.equal(module(INPUTS), expected)


class Broken(nn.Module):
    """Has two graphs, which Dynamo keeps with the code of this class."""

    def __init__(self, act):
        super().__init__()
        self.act = act

    def forward(self, inputs):
        inputs = self.act(inputs)
        torch._dynamo.graph_break()
        return self.act(inputs)


ACTIVATIONS = [torch.relu, torch.tanh, torch.sigmoid]


@pytest.mark.parametrize(
    ("written", "accumulate", "mode"),
    [
        (True, 2, None),
        ("reduce-overhead", 1, "reduce-overhead"),
        ("reduce-overhead", 2, "default"),
        ("max-autotune", 2, "max-autotune-no-cudagraphs"),
    ],
)
def test_accumulation_compiles_without_cuda_graphs(written, accumulate, mode):
    assert compiling.compile_mode(LOOP.model_copy(update={"compile": written, "accumulate": accumulate})) == mode


@pytest.mark.slow
def test_trials_of_one_shape_trace_once_and_score_as_they_would_alone(train, graphs):
    def scores(lr, **loop):
        return train(Regression, {"optimizer": {"name": "SGD", "lr": lr}}, **loop).scores

    scores(0.1, compile=True)
    traced = len(graphs)
    assert scores(0.05) == scores(0.05, compile=True)
    assert len(graphs) == traced > 0
    scores(0.05, compile=True, kernels="deterministic")
    assert len(graphs) == 2 * traced


@pytest.mark.slow
def test_a_third_rate_of_dropout_is_not_traced_and_each_trial_drops_at_its_own(fresh, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    ones = torch.ones(10_000)
    counts = []
    for rate in (0.1, 0.2, 0.5, 0.75):
        with isolated(COMPILED):
            model = nn.Sequential(nn.Dropout(rate), nn.ReLU())
            ModuleCompiler(COMPILED).compile_in_place(model)
            torch.manual_seed(0)
            output = model(ones)
            assert output.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
            assert (output == 0).float().mean().item() == pytest.approx(rate, abs=0.02)
            assert torch.equal(model.eval()(ones), ones)
        counts.append(compiling._counts())
    assert counts[1] == counts[2] == counts[3]


@pytest.mark.slow
def test_a_trial_never_gets_a_graph_that_lacks_its_hook_or_has_anothers(graphs):
    for factor in (None, 2, 3, None):
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        if factor:
            model[0].register_forward_hook(lambda layer, inputs, output, factor=factor: output * factor)
        run_trial(model)
    assert len(graphs) == 3


@pytest.mark.slow
def test_earlier_trials_and_other_modules_never_use_up_dynamos_limit(graphs):
    def own(module):
        return module(INPUTS)

    with torch._dynamo.config.patch(cache_size_limit=2):
        for activation in [nn.ReLU(), nn.Tanh(), nn.Sigmoid()]:
            with isolated(LOOP):
                torch.compile(own)(activation)
        assert len(graphs) == 3
        run_trial(nn.ReLU(), nn.Tanh(), nn.Sigmoid())
        assert len(graphs) == 6

        for _ in range(2):
            for act in ACTIVATIONS:
                run_trial(Broken(act))
            assert len(graphs) == 12

        compiling._kept.drop()
        run_trial(*map(Broken, ACTIVATIONS))  # the last of which is one too many
        assert len(graphs) == 16
        run_trial(Broken(ACTIVATIONS[-1]))
        assert len(graphs) == 18


@pytest.mark.slow
def test_graphs_do_not_pile_up(graphs, monkeypatch):
    monkeypatch.setattr(compiling, "MAX_KEPT_TRACES", 1)
    for module in (nn.ReLU(), nn.ReLU(), nn.Tanh(), nn.ReLU()):
        run_trial(module)
    assert len(graphs) == 3


@pytest.mark.gpu
def test_inductor_compiles_once_for_trials_of_one_shape(train, fresh):
    class OneSize(Regression):
        def setup(self, config, trial):
            super().setup(config, trial)
            self.valid_data = self.train_data

    def scores(lr, **loop):
        config = {"optimizer": {"name": "SGD", "lr": lr}, "batch_size": 43}
        return train(OneSize, config, device="cuda", **loop).scores

    before = compiling._counts()
    scores(0.1, compile=True)
    traced = compiling._counts()
    assert scores(0.05, compile=True) == pytest.approx(scores(0.05), rel=1e-4)
    assert compiling._counts() == traced != before
