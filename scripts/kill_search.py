"""Kills the driver or a worker at random moments of one search, and compares the result with an undisturbed one."""

from __future__ import annotations

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tuner.record.run import Run

COMMAND = [str(Path(sys.executable).with_name("tune-run")), "search.json", "--no-dashboard"]
STEPS = Path(".steps")  # where the task notes each step, with its process


def steps_noted() -> int:
    return STEPS.stat().st_size if STEPS.exists() else 0


def disturb(kills: int, rng: random.Random) -> Counter[str]:
    done: Counter[str] = Counter()
    driver = subprocess.Popen(COMMAND, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while done.total() < kills:
        noted, victim = steps_noted(), rng.choice(["driver", "worker"])
        if victim == "driver" and rng.random() < 0.2:
            time.sleep(rng.uniform(0, 8))  # also while it starts, and while it reads the ledger
        else:
            while steps_noted() == noted and driver.poll() is None:
                time.sleep(0.02)
            time.sleep(rng.uniform(0, 1.5))
        if driver.poll() is not None:
            sys.exit(
                f"The search ended after {done.total()} kills, with code {driver.returncode}. Give it more --trials."
            )
        if victim == "driver":
            driver.kill()
            driver.wait()
            time.sleep(1)
            driver = subprocess.Popen(COMMAND, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            done[victim] += 1
            continue
        worker = json.loads(STEPS.read_text().splitlines()[-2])["pid"]
        with suppress(psutil.Error):
            for process in psutil.Process(driver.pid).children(recursive=True):
                if process.pid == worker:
                    process.kill()
                    done[victim] += 1
    if driver.wait():
        sys.exit(f"The disturbed search ended with code {driver.returncode}.")
    return done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    search = {
        "task": "noisy.py:Noisy",
        "base": {"lr": 0.01, "sleep": 0.04, "loader_workers": 0, "dropout": 0.2, "die_at": None, "raise_at": None},
        "space": {"allocate|lr": {"loguniform": [1e-3, 0.1]}},
        "objective": {"metric": "loss", "mode": "min"},
        "search": {"method": "random", "trials": options.trials, "halving": False},
        "loop": {"length": "4 epochs", "checkpoint_every": "4 steps"},
    }
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(shutil.copytree(Path(__file__).parents[1] / "tests" / "tasks", Path(folder, "project")))
        Path("search.json").write_text(json.dumps({**search, "name": "disturbed"}))
        subprocess.run([*COMMAND, "base.sleep=0", "--name", "alone"], check=True, stdout=subprocess.DEVNULL)
        done = disturb(options.kills, random.Random(options.seed))
        alone, disturbed = (Run(f"runs/{name}").status() for name in ("alone", "disturbed"))
    expected = {trial["params"]["lr"]: (trial["number"], trial["state"], trial["scores"]) for trial in alone["trials"]}
    found = {trial["params"]["lr"]: (trial["number"], trial["state"], trial["scores"]) for trial in disturbed["trials"]}
    lost, repeated = len(expected.keys() - found.keys()), len(disturbed["trials"]) - len(found)
    changed = sum(found[lr] != expected.get(lr) for lr in found)
    print(f"{done['driver']} kills of the driver and {done['worker']} of a worker, in {len(expected)} trials:")
    print(f"{lost} lost, {repeated} repeated, {changed} with changed scores, {len(disturbed['damage'])} damaged")
    sys.exit(bool(lost or repeated or changed or disturbed["damage"]))


if __name__ == "__main__":
    main()
