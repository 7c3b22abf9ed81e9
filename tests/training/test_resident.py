"""What stays on the device between batches and between trials, and what is copied.

These need a GPU. test_devices.py also runs them on the stand-in, apart from those that are about CUDA itself.
"""

import os
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, RandomSampler, Subset, TensorDataset, WeightedRandomSampler

import tuner
from tests.training.conftest import Training
from tests.training.tasks import Regression, X, Y
from tuner.training.cache import TrialCache
from tuner.training.checkpoint import frozen
from tuner.training.checkpoint.storages import digest_of
from tuner.training.checksums import checksum
from tuner.training.data import copying, loader, resident
from tuner.training.data.loader import Loader
from tuner.training.data.resident import ResidentTensors
from tuner.training.ranks import Ranks

IS_STANDIN = "standin" in os.environ.get("TEST_DEVICE", "")
if IS_STANDIN:
    import tests.tasks.standin  # noqa: F401
else:
    pytestmark = pytest.mark.gpu
DEVICE = torch.device("standin:0" if IS_STANDIN else "cuda:0")
CPU = torch.device("cpu")
needs_cuda = pytest.mark.skipif(IS_STANDIN, reason="is about CUDA itself")


class Traffic(TorchDispatchMode):
    """Lists the size in bytes of each copy between the host and the device."""

    def __init__(self):
        super().__init__()
        self.up, self.down = [], []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        name = operation.overloadpacket.__name__
        if name in ("_to_copy", "to", "copy_"):
            source = arguments[name == "copy_"]
            if isinstance(source, torch.Tensor) and source.is_cpu != result.is_cpu:
                (self.up if source.is_cpu else self.down).append(source.nbytes)
        return result


def loader_of(data, device=DEVICE, kept=None, ranks=None, **options):
    if device == CPU:
        options["worker_init_fn"] = abs  # any function keeps it on the general path, with which the other is compared
    return Loader(DataLoader(data, **options), 7, ranks or Ranks(), device, kept or ResidentTensors(), lambda: True)


def listed(batches):
    return [([tensor.tolist() for tensor in drawn.batch], drawn.size, drawn.is_last) for drawn in batches]


def numbered(count=23):
    return TensorDataset(torch.arange(count * 200.0).view(count, 200), torch.arange(count))


ORDERS = {
    "in order": lambda data: {"batch_size": 5},
    "shuffled": lambda data: {"batch_size": 5, "shuffle": True},
    "whole batches": lambda data: {"batch_size": 5, "shuffle": True, "drop_last": True},
    "a generator": lambda data: {"batch_size": 5, "shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "replacement": lambda data: {"batch_size": 2, "sampler": RandomSampler(data, replacement=True)},
    "fewer": lambda data: {"batch_size": 2, "sampler": RandomSampler(data, num_samples=7)},
    "weighted": lambda data: {"batch_size": 3, "sampler": WeightedRandomSampler(range(1, len(data) + 1), 12)},
    "ragged": lambda data: {"batch_sampler": [[3], [0, -1, 2], [4, 4]]},
}


@pytest.mark.parametrize("order", ORDERS)
def test_the_device_makes_the_batches_that_the_host_would(order, monkeypatch):
    monkeypatch.setattr(loader, "READ_AHEAD", 3)
    whole = numbered()
    nested = Subset(Subset(whole, range(22, 1, -1)), torch.arange(0, 21, 2))
    for data, ranks, skip in [(whole, Ranks(), 0), (nested, Ranks(), 1), (nested, Ranks(1, 2), 0)]:
        here, there = (loader_of(data, device, ranks=ranks, **ORDERS[order](data)) for device in (CPU, DEVICE))
        for epoch in range(2):
            with Traffic() as traffic:
                batches = list(there.epoch(epoch, skip))
            assert {tensor.device for drawn in batches for tensor in drawn.batch} == {DEVICE}
            assert listed(batches) == listed(here.epoch(epoch, skip))
        assert 0 < sum(traffic.up) < whole.tensors[0][0].nbytes  # only indices, which take less than one example


def test_a_sampler_may_give_pairs_of_indices():
    pairs = [[[0, 1], [2, 3]], [[4, 5]]]
    here, there = (loader_of(numbered(), device, batch_sampler=pairs) for device in (CPU, DEVICE))
    assert listed(there.epoch(0)) == listed(here.epoch(0))


def test_a_batch_needs_no_copy_and_no_wait_and_changing_it_leaves_the_data_alone():
    data = loader_of(numbered(), batch_size=2, shuffle=True)
    expected = listed(data.epoch(0))
    batches = data.epoch(0)
    next(batches)
    with Traffic() as traffic:
        for drawn in batches:
            drawn.batch[0].zero_()
    assert traffic.up == traffic.down == []
    assert listed(data.epoch(0)) == expected
    if not IS_STANDIN:
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert len(list(data.epoch(1))) == 12
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_the_tasks_changes_to_its_data_reach_the_batches():
    def seen(device):
        dataset = numbered()
        data = loader_of(dataset, device, batch_size=4)
        batches = data.epoch(0)
        found = listed(islice(batches, 2))
        dataset.tensors[1].add_(100)
        found += listed(batches)
        dataset.tensors[1].numpy()[:] = 5
        batches = data.epoch(1)
        found += listed(islice(batches, 2))
        dataset.tensors = dataset.tensors[0], torch.ones(23)
        return found + listed(batches)

    assert seen(DEVICE) == seen(CPU)


def test_a_change_to_a_subsets_indices_reaches_the_next_batch():
    """A resume would see it at once, and has to give the same batches."""
    subset = Subset(numbered(), list(range(8)))
    batches = loader_of(subset, batch_size=4).epoch(0)
    next(batches)
    subset.indices[5] = 20
    assert next(batches).batch[1].tolist() == [4, 20, 6, 7]


def test_data_is_copied_once_for_a_worker_and_only_within_the_limit(monkeypatch):
    size = sum(tensor.nbytes for tensor in numbered().tensors)
    monkeypatch.setattr(resident, "MAX_RESIDENT_BYTES", 1.5 * size)
    kept = ResidentTensors()

    def copies_of_examples(dataset):
        with Traffic() as traffic:
            list(loader_of(dataset, kept=kept, batch_size=10).epoch(0))
        return sum(copied >= 800 for copied in traffic.up)

    first, second, large = numbered(), numbered(22), numbered(40)
    assert [copies_of_examples(data) for data in (first, numbered(), large, first, second, first)] == [1, 0, 4, 0, 1, 1]


def test_an_index_beyond_the_data_is_an_error_on_the_host():
    with pytest.raises(IndexError, match="23 rows"):
        list(loader_of(numbered(), batch_sampler=[[0, 23]]).epoch(0))


def test_a_second_trial_copies_no_data_and_a_resume_is_exact(train):
    class Shuffled(Regression):
        def setup(self, config, trial):
            super().setup(config, trial)
            wide = TensorDataset(X.clone(), Y.clone(), torch.zeros(len(X), 1000))
            self.train_data = trial.loader(wide, batch_size=8, shuffle=True)

    loop = {"device": DEVICE, "kernels": "deterministic"}
    first = train(Shuffled, **loop)
    with Traffic() as traffic:
        second = Training(first.place, replace(first.attempt, id="second"))
    assert 0 < max(traffic.up) < 4000
    assert first.scores == second.scores == train(Shuffled, pause_at=4, **loop).resumed().scores
    assert first.scores == pytest.approx(train(Shuffled).scores, rel=1e-4)


def test_pooled_metrics_are_fetched_once_for_a_validation_set(train):
    class Pooling(Regression):
        def loss(self, batch):
            return {"loss": super().loss(batch), "median": tuner.Median(batch[1])}

    trainer = train(Pooling, device=DEVICE, length="1 step").trainer
    with Traffic() as traffic:
        assert trainer.evaluate()["median"] == pytest.approx(Y.median().item())
    assert Y.nbytes in traffic.down
    assert len(traffic.down) <= 2  # and the means


@needs_cuda
@pytest.mark.parametrize("workers", [0, 1])
def test_a_large_batch_is_copied_beside_the_step_and_is_never_overwritten(workers):
    examples = [torch.full((2**18,), float(number)) for number in range(12)]
    data = loader_of(examples, batch_size=1, pin_memory=True, num_workers=workers)
    overlapped = []
    for epoch in range(2):  # the first also allocates, which may wait for the device
        bounds = []
        for drawn in data.epoch(epoch):
            copying._copy_stream(DEVICE).synchronize()
            overlapped.append(not torch.cuda.current_stream().query())
            torch.cuda._sleep(50_000_000)  # a step that reads its batch long after the host has let go of it
            bounds.append(torch.stack(drawn.batch.aminmax()))
        assert torch.stack(bounds).tolist() == [[number, number] for number in range(12)]
    assert sum(overlapped[12:]) > 6
    data.close()


def backbone():
    model = nn.Sequential(nn.Linear(300, 300), nn.LayerNorm(300), nn.Linear(300, 300))
    if not IS_STANDIN:  # on which `Module.to` unties weights
        model[2].weight = model[0].weight
    return model.requires_grad_(False)


WEIGHT_BYTES = 300 * 300 * 4


def next_trial(entries):
    return TrialCache(entries, SimpleNamespace(mark_cached=lambda value: None), nullcontext)


def prepared(entries, key="backbone", before=lambda model: None):
    cache = next_trial(entries)
    model = cache.get(key, backbone)
    assert all(parameter.is_cpu for parameter in model.parameters())
    before(model)
    cache.move(model, DEVICE)
    cache.free_device()
    return model


def described(model):
    return [(weight.device, weight.dtype, weight.stride(), weight.cpu().sum().item()) for weight in model.parameters()]


def test_a_cached_backbone_is_neither_copied_again_nor_read_back():
    entries = {}
    expected = described(prepared(entries))
    for _ in range(2):
        with Traffic() as traffic:
            model = prepared(entries)
        assert traffic.up == []
        assert 0 < sum(traffic.down) < 1000
        assert described(model) == expected


CHANGES = {
    "a write through data": lambda model: model[0].weight.data[7, 7].add_(1),
    "another type": lambda model: model.half(),
    "a move to the host": lambda model: model.cpu(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_to_a_backbone_on_either_side_reaches_another_trial(change):
    entries = {}
    expected = described(prepared(entries))
    CHANGES[change](prepared(entries))
    assert described(prepared(entries)) == expected
    assert described(prepared(entries, before=CHANGES[change])) == described(prepared({}, before=CHANGES[change]))
    assert described(prepared(entries)) == expected


def test_a_backbone_leaves_the_device_when_a_trial_has_no_use_for_it():
    entries = {}
    first = prepared(entries, "first")
    allocated = None if IS_STANDIN else torch.cuda.memory_allocated()
    prepared(entries, "second")
    assert all(parameter.is_cpu for parameter in first.parameters())
    next_trial(entries).free_device()
    assert IS_STANDIN or torch.cuda.memory_allocated() <= allocated - WEIGHT_BYTES
    with Traffic() as traffic:
        prepared(entries, "first")
    assert WEIGHT_BYTES in traffic.up


def test_a_frozen_tensor_is_read_back_once_to_name_its_file():
    data = torch.randint(256, (300_001,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    there = data.to(DEVICE)
    assert frozen._file_for(there, checksum(there)).digest == digest_of(data)
    with Traffic() as traffic:
        assert frozen._file_for(there, checksum(there)).digest == digest_of(data)
    assert sum(traffic.down) == 5 * 8
    there[-1:].add_(1)
    assert frozen._file_for(there, checksum(there)).digest == digest_of(there.cpu()) != digest_of(data)


class FineTuned(Regression):
    def setup(self, config, trial):
        super().setup(config, trial)
        body = trial.cached("body", lambda: nn.Sequential(nn.Linear(4, 800), nn.Linear(800, 800)).requires_grad_(False))
        self.model = trial.prepare(nn.Sequential(body, nn.Tanh(), nn.Linear(800, 1)))
        self.optimizers = trial.optimizers(self.model[2], {"name": "SGD", "lr": 1e-3})


@needs_cuda
def test_a_later_trial_trains_and_saves_without_moving_its_backbone(train):
    loop = {"device": DEVICE, "kernels": "deterministic", "checkpoint_every": "1 epoch"}
    first = train(FineTuned, **loop)
    place = replace(first.place, shares_frozen_tensors=True)
    Training(place, replace(first.attempt, id="second"))
    with Traffic() as traffic:
        third = Training(place, replace(first.attempt, id="third"))
    assert max(traffic.up + traffic.down) < 100_000
    assert third.scores == first.scores
    assert third.weights.shared
    saved = third.artifacts.read_weights(third.weights)["held"]["model"]
    assert torch.equal(saved["0.1.weight"], third.task.model[0][1].weight.cpu())
    paused = Training(place, replace(first.attempt, id="paused"), pause_at=4)
    with Traffic() as traffic:
        assert paused.resumed().scores == first.scores
    assert max(traffic.up + traffic.down) < 100_000
