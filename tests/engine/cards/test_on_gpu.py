"""NVML and torch's own figures, on a real card. Run with `-s` to see what was measured."""

import socket
import time

import pytest

from tests.support import runs_of
from tuner.cluster.doctor.node_facts import sharing_facts
from tuner.engine.cards.nvml import visible_cards

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

GIB = 2**30
QUEUE = {"objective": {"metric": "score", "mode": "max"}, "search": {"method": "queue", "verify": False}}
BURN = """
import sys
import time

import torch


def train(config):
    ballast = torch.empty(int(config["gib"] * 2**30), dtype=torch.uint8, device="cuda")
    matrix = torch.ones(4096, 4096, device="cuda")
    began = time.monotonic()
    while time.monotonic() - began < 2:
        (matrix @ matrix).sum().item()
    del ballast
    return 1.0


if __name__ == "__main__":
    print(f"score={train({'gib': float(sys.argv[1])})}")
"""


def check_peak(trial, gib):
    """The CUDA context and the matrices come on top."""
    assert gib * GIB <= trial["peak_bytes"] < (gib + 2.5) * GIB


def test_the_first_visible_card_is_torchs_and_gives_its_figures():
    import torch

    reader = visible_cards()[0]
    properties = torch.cuda.get_device_properties(0)
    began = time.perf_counter()
    before = reader.read()
    print(before, f"took {time.perf_counter() - began:.4f} s", reader.memory_by_process(), sharing_facts())
    assert reader.card.uuid.endswith(str(properties.uuid))
    assert reader.card.total_bytes == pytest.approx(properties.total_memory, rel=0.05)
    torch.cuda.empty_cache()
    before = reader.read()
    ballast = torch.ones(GIB, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    after = reader.read()
    del ballast
    assert after.used_bytes - before.used_bytes >= GIB and before.free_bytes - after.free_bytes >= GIB


def test_a_function_on_ray_has_its_own_peak_and_its_card_is_measured(project):
    (project.folder / "burn.py").write_text(BURN)
    runs = runs_of({"gib": 4}, {"gib": 1})  # the second must not inherit the peak of the first
    project.write(QUEUE, task="burn.py:train", base={"gib": 1}, runs=runs, search={"concurrency": 1})
    began = time.monotonic()
    print(project.call("tune-run", "search.yaml", "--no-dashboard").stdout)
    seconds = time.monotonic() - began
    status = project.json("status", project.run)
    print(status["gpu_hours"], status["cards"], [trial.get("peak_bytes") for trial in status["trials"]])
    (card,) = status["cards"]
    held = status["gpu_hours"] * 3600
    assert 4 < held < seconds
    assert (card["node"], card["most_trials"]) == (socket.gethostname(), 1)
    assert card["peak_bytes"] >= 4 * GIB
    assert card["utilisation"] * held > 2 and card["utilisation"] <= 1
    assert 10 < card["joules"] / held < 1500
    check_peak(status["trials"][0], 4)
    check_peak(status["trials"][1], 1)


def test_a_command_tells_its_peak_from_inside(project):
    (project.folder / "burn.py").write_text(BURN)
    project.write(QUEUE, command="python burn.py ${gib}", base={"gib": 3}, runs=[{}], resources={"gpu": 1})
    print(project.call("tune-run", "search.yaml", "--address", "inline").stdout)
    check_peak(project.status()["trials"][0], 3)
