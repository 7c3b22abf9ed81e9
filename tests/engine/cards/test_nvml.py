"""Finding and reading cards, and what the doctor says of them."""

import time

import pytest

from tests.fake_nvml import CARD, GB, FakeCards, pynvml
from tuner.cluster.doctor.findings import diagnose
from tuner.cluster.doctor.node_facts import NodeFacts, TorchFacts, sharing_facts
from tuner.engine.cards.monitor import CardMonitor
from tuner.engine.cards.nvml import visible_cards


@pytest.fixture
def cards(tmp_path, monkeypatch):
    return FakeCards(tmp_path / "cards", count=3).install(monkeypatch)


@pytest.mark.parametrize(
    ("visible", "indices"),
    [
        (None, [0, 1, 2]),
        ("2, 0", [2, 0]),
        ("GPU-00000001-fake,0", [1, 0]),
        ("GPU-00000002", [2]),
        ("1,-1,2", [1]),
        ("", []),
        ("NoDevFiles", []),
    ],
)
def test_the_visible_cards_are_those_that_cuda_would_take(cards, monkeypatch, visible, indices):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = [(reader.card.index, reader.card.uuid) for reader in visible_cards()]
    assert found == [(index, cards.cards[index]["uuid"]) for index in indices]


def test_a_reading_has_the_whole_card_and_power_only_in_the_place_of_energy(cards):
    cards.change(0, neighbour=3 * GB)
    cards.change(1, lacks=["energy"], watts=70)
    pynvml.use(GB, busy=0.25)
    first, second, _ = (reader.read() for reader in visible_cards())
    assert (first.utilisation, first.used_bytes, first.free_bytes, first.watts) == (0.25, 4 * GB, 12 * GB, 100)
    assert first.joules == pytest.approx(100 * first.time, abs=100)
    assert (second.utilisation, second.used_bytes, second.joules, second.watts) == (0, 0, None, 70)


def test_a_mig_instance_has_its_cards_index_and_its_own_memory(cards, monkeypatch):
    cards.cards.append(CARD | {"uuid": "MIG-abc", "instance_of": 1, "total": 5 * GB})
    cards.change(3, lacks=["utilisation", "energy", "power"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-abc")
    (reading,) = [reader.read() for reader in visible_cards()]
    assert (reading.card.index, reading.card.key, reading.free_bytes) == (1, "MIG-abc", 5 * GB)
    assert (reading.utilisation, reading.joules, reading.watts) == (None, None, None)


def held(gpus, **options):
    monitor = CardMonitor(gpus, **options)
    monitor.close()
    return sorted({(reading.card.index, reading.used_bytes) for reading in monitor.collect()})


def test_a_worker_holds_as_many_of_the_visible_cards_as_it_was_granted(cards, monkeypatch):
    assert [held(0), held(0.25), held(2)] == [[], [(0, 0)], [(0, 0), (1, 0)]]
    monkeypatch.setenv("TUNER_DEVICE", "cuda:2")
    assert held(1, is_optional=True) == [(2, 0)]


def test_a_repeated_reading_has_the_energy_of_its_own_time(cards):
    monitor = CardMonitor(1)
    monitor.close()
    (first,) = monitor.collect()[-1:]
    time.sleep(0.05)
    (later,) = monitor.collect()
    assert (later.joules - first.joules) / (later.time - first.time) == pytest.approx(100, rel=0.01)


def test_without_a_driver_only_a_card_that_was_granted_is_held(tmp_path, monkeypatch):
    FakeCards(tmp_path, count=0).install(monkeypatch)
    assert [held(1), held(1, is_optional=True)] == [[(0, None)], []]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    assert [held(1), held(1, is_optional=True)] == [[(5, None)], []]


@pytest.mark.parametrize(
    ("card", "has_mps", "expected"),
    [
        ({}, False, ["ok mps not running"]),
        ({"is_exclusive": True}, True, ["ok mps running"]),
        ({"is_exclusive": True}, False, ["warning mps a card's compute mode"]),
        ({"lacks": ["energy", "power"]}, True, ["ok nvml a card does not give its energy", "ok mps"]),
        ({"lacks": ["memory"]}, True, ["warning nvml NVML cannot read", "ok mps"]),
        ({"name": "Another"}, True, ["warning nvml the cards differ", "ok mps"]),
    ],
)
def test_the_doctor_says_when_mps_would_help_and_what_cannot_be_measured(cards, monkeypatch, card, has_mps, expected):
    cards.change(1, **card)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(cards.folder))
    if has_mps:
        (cards.folder / "control").touch()
    node = NodeFacts("node", {}, TorchFacts(gpus=["Fake GPU"]), sharing=sharing_facts())
    findings = diagnose(node, storage="/runs", own_versions={}, ray_gpus=None)
    said = [f"{found.level} {found.topic} {found.text}" for found in findings if found.topic in ("mps", "nvml")]
    assert [line[: len(start)] for line, start in zip(said, expected, strict=True)] == expected
