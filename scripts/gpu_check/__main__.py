"""Runs everything that needs a GPU, and exits with 1 if any part fails: `python -m scripts.gpu_check`.

It shows the trials one card, so that sharing it is not left to chance.
"""

from __future__ import annotations

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

import torch

import tuner
from scripts.gpu_benchmark.card import use_one_card
from scripts.gpu_benchmark.updates import update_milliseconds
from tuner.training.devices import choose_device, describe

HERE = Path(__file__).parent
SMALL = {"lr": 0.003, "width": 64, "depth": 1, "batch_size": 64}
PACKED_TRIALS = 40
ALONE_TRIALS = 8
REHEARSED_TRIALS = 3  # in the place of either, on a CPU
MIN_GAIN_OF_GRAPH = 3


class CheckFailed(Exception):
    """A part of the check did not give what it should."""


def expect(condition: bool, finding: str) -> str:
    if not condition:
        raise CheckFailed(finding)
    return finding


def marked_tests(device: torch.device, folder: Path) -> str:
    """Runs the tests marked `gpu`."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/training", "tests/engine/cards"]
    done = subprocess.run(command, cwd=HERE.parents[1], check=False)
    return expect(done.returncode == 0, f"pytest exited with {done.returncode}")


def run_search(task: str, folder: Path, **blocks: Any) -> Any:
    search = {
        "task": f"task.py:{task}",
        "base": SMALL,
        "objective": {"metric": "accuracy", "mode": "max"},
        "space": {"allocate|lr": {"loguniform": [1e-4, 0.03]}},
        "loop": {"length": "9 epochs"},
        "tracking": {"dashboard": False},
    }
    with contextlib.chdir(HERE):  # or the run would keep a copy of the whole repository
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


def packed_card(device: torch.device, folder: Path) -> str:
    """Lets a card fill itself, with some trials that suddenly take most of its memory, and compares the scores."""
    search = {"method": "random", "halving": False}
    blocks = {
        "objective": {"metric": "loss", "mode": "min"},
        "loop": {"length": "12 epochs", "kernels": "deterministic"},
        "plateau": False,
    }
    many, few = (PACKED_TRIALS, ALONE_TRIALS) if device.type == "cuda" else (REHEARSED_TRIALS, REHEARSED_TRIALS)
    packed = run_search("Greedy", folder / "packed", search=search | {"trials": many}, **blocks).status()
    states = Counter(trial["state"] for trial in packed["trials"])
    expect(states == {"completed": many}, f"the trials ended as {dict(states)}")
    whole_card = {"gpu": int(device.type == "cuda")}
    alone = run_search(
        "Greedy", folder / "alone", search=search | {"trials": few}, resources=whole_card, **blocks
    ).status()
    scores = {trial["number"]: trial["score"] for trial in packed["trials"]}
    expect(all(scores[trial["number"]] == trial["score"] for trial in alone["trials"]), "sharing has changed a score")
    most = max((card["most_trials"] for card in packed["cards"]), default=0)
    return expect(most > 1 or device.type != "cuda", f"up to {most} trials shared the card, with the same scores")


def update_speed(device: torch.device, folder: Path) -> str:
    """Times the smallest workload's update beside a plain loop's, with a graph and without."""
    times = update_milliseconds("tabular", device)
    eager, graphed = times["plain"] / times["tuner"], times["plain"] / times["graph"]
    finding = f"an update is {eager:.2f} times as fast as a plain loop's, and {graphed:.1f} times with loop.graph"
    return expect((eager >= 1 and graphed >= MIN_GAIN_OF_GRAPH) or device.type != "cuda", finding)


def main() -> int:
    parts = {part.__name__: part for part in (marked_tests, real_search, shared_card, packed_card, update_speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=list(parts), help="run this part alone")
    parser.add_argument("--keep", type=Path, help="a folder in which the searches are kept")
    parser.add_argument("--cpu", action="store_true", help="rehearse without a GPU, with no limit on speed")
    options = parser.parse_args()
    lines = [f"torch {torch.__version__} on {use_one_card(is_rehearsal=options.cpu)}"]
    device = choose_device(has_gpu=not options.cpu)

    has_failed = False
    for name in options.only or parts:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as temporary:
            folder = (options.keep or Path(temporary)).resolve() / name
            try:
                result = f"passed: {parts[name](device, folder)}"
            except Exception as error:
                traceback.print_exc()
                result = f"FAILED: {error}"
                has_failed = True
        lines.append(f"{name} ({time.monotonic() - began:.0f} s) {result}")
        print(lines[-1], flush=True)  # at once too, in case a later part is cut off
    print("\n".join(lines))
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
