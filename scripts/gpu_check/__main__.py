"""Runs everything that needs a GPU, and exits with 1 if any part fails: `python -m scripts.gpu_check`.

It shows the trials one card, so that sharing it is not left to chance.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy

import tuner
from scripts.gpu_check.task import BATCHES, Perceptron, examples, network
from tuner.errors import DeviceError
from tuner.runners.task.isolation import isolated
from tuner.runners.task.standalone import LocalFiles
from tuner.spec.settings.blocks import Loop, Objective
from tuner.training.devices import choose_device, describe
from tuner.training.interfaces import TrainerConfig
from tuner.training.trainer import Trainer

HERE = Path(__file__).parent
SMALL = {"lr": 0.003, "width": 64, "depth": 1, "batch_size": 64}
LARGE = {"lr": 0.0001, "width": 4096, "depth": 8, "batch_size": 4096}  # about 3.3 TFLOP in an update
MAX_OVERHEAD = 0.02
ROUNDS = 5


class CheckFailed(Exception):
    """A part of the check did not give what it should."""


def expect(condition: bool, finding: str) -> str:
    if not condition:
        raise CheckFailed(finding)
    return finding


def marked_tests(device: torch.device, folder: Path) -> str:
    """Runs the tests marked `gpu`."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/training"]
    done = subprocess.run(command, cwd=HERE.parents[1], check=False)
    return expect(done.returncode == 0, f"pytest exited with {done.returncode}")


def run_search(task: str, folder: Path, **blocks: Any) -> Any:
    search = {
        "task": f"{HERE / 'task.py'}:{task}",
        "base": SMALL,
        "objective": {"metric": "accuracy", "mode": "max"},
        "space": {"allocate|lr": {"loguniform": [1e-4, 0.03]}},
        "loop": {"length": "9 epochs"},
        "tracking": {"dashboard": False},
    }
    return tuner.run(search | blocks, storage=folder, name=task, address="local")


def real_search(device: torch.device, folder: Path) -> str:
    """Runs a search that pauses trials, and loads its winner."""
    run = run_search("Perceptron", folder, search={"trials": 8}, resources={"gpu": int(device.type == "cuda")})
    trials = run.status()["trials"]
    devices = {trial.get("device") for trial in trials}
    expect(devices == {describe(device)}, f"the trials trained on {devices}")
    expect(not any(trial["state"] == "failed" for trial in trials), "a trial failed")
    expect(not run.warnings, f"the safety net warned: {run.warnings}")
    task = tuner.load_best(run, device=device)
    loaded = task.evaluate(task.trial)["accuracy"]
    score = run.best()["score"]
    return expect(score > 0.8 and abs(loaded - score) < 0.01, f"the winner scored {score:.3f}, and {loaded:.3f} loaded")


def shared_card(device: torch.device, folder: Path) -> str:
    """Runs two trials at once, each with half of the card."""
    resources = {"cpu": 0.5, "gpu": 0.5 if device.type == "cuda" else 0}
    search = {"method": "random", "trials": 2, "halving": False, "verify": False}
    run = run_search("Neighbour", folder, search=search, plateau=False, resources=resources)
    states = [(trial["state"], trial.get("device")) for trial in run.status()["trials"]]
    expect(states == [("completed", describe(device))] * 2, f"the trials ended as {states}")
    cards = {file.read_text() for file in Path(run).glob("trials/*/files/card.json")}
    return expect(len(cards) == 1, f"two trials ran at once, with CUDA_VISIBLE_DEVICES {', '.join(cards)}")


def seconds_for(epoch: Callable[[], None], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    began = time.perf_counter()
    epoch()
    synchronize()
    return time.perf_counter() - began


def update_overhead(device: torch.device, folder: Path) -> str:
    """Times the built-in update beside a plain loop that does the same work and never waits for the device."""
    config: dict[str, Any] = LARGE if device.type == "cuda" else SMALL
    is_cuda = device.type == "cuda"
    loop = Loop.model_validate({"length": "1000 epochs"})
    settings = TrainerConfig(config, loop, Objective(metric="loss", mode="min"), seed=0)
    data = examples(BATCHES * config["batch_size"])
    model = network(config["width"], config["depth"]).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["lr"])

    def plain_epoch() -> None:
        for rows in torch.randperm(len(data)).split(config["batch_size"]):
            batch = [tensor.pin_memory() if is_cuda else tensor for tensor in data[rows]]
            inputs, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
            optimizer.zero_grad()
            logits = model(inputs)
            (logits.argmax(1) == labels).float().mean()  # the task's loss works this out too
            cross_entropy(logits, labels).backward()
            optimizer.step()

    def own_epoch() -> None:
        for _ in range(BATCHES):
            trainer.train_step(lambda seconds: seconds)

    with isolated(loop):
        trainer = Trainer(Perceptron, settings, files=LocalFiles(folder), device=device)
        trainer.set_up()
        rounds = [(seconds_for(own_epoch, device), seconds_for(plain_epoch, device)) for _ in range(1 + ROUNDS)]
    own, plain = map(statistics.median, zip(*rounds[1:], strict=True))  # the first round warms up
    finding = f"an update took {own / BATCHES * 1e3:.2f} ms, {own / plain:.3f} times a plain loop's"
    return expect(own / plain <= 1 + MAX_OVERHEAD or not is_cuda, finding)


def main() -> int:
    parts = {part.__name__: part for part in (marked_tests, real_search, shared_card, update_overhead)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=list(parts), help="run this part alone")
    parser.add_argument(
        "--cpu", action="store_true", help="try the script itself without a GPU, with no limit on speed"
    )
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    try:
        device = choose_device(has_gpu=not options.cpu)
    except DeviceError as error:
        sys.exit(f"This check needs a GPU: {error.__cause__}")

    lines = [f"torch {torch.__version__} on {describe(device)}"]
    has_failed = False
    for name in options.only or parts:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = f"passed: {parts[name](device, Path(folder))}"
            except Exception as error:
                traceback.print_exc()
                result = f"FAILED: {error}"
                has_failed = True
        lines.append(f"{name} ({time.monotonic() - began:.0f} s) {result}")
    print("\n".join(lines))
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
