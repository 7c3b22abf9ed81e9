"""Trials an hour on one GPU, for tuner and for Ray Tune, and the time of an update: `python -m scripts.gpu_benchmark`.

Both sides run the same random search, with no halving and no plateau rule, at the same precision. tuner also saves
each trial's best weights, and Ray Tune saves nothing. A side is `tuner`, `graph` (tuner with `loop.graph`), `alone`
(tuner with `gpu: 1`), `updates`, or the number of Ray Tune's trials on the card.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path

import torch

from scripts.gpu_benchmark.throughput import of_ray_tune, of_tuner
from scripts.gpu_benchmark.updates import update_milliseconds
from scripts.gpu_benchmark.workloads import WORKLOADS

SIDES = ["1", "2", "4", "8", "16", "tuner", "graph", "updates"]  # the last leaves this process on the card
SIDES_OF_GPT2 = ["1", "tuner", "updates"]


def measure(name: str, side: str, folder: Path, options: argparse.Namespace) -> str:
    if side == "updates":
        times = update_milliseconds(name, torch.device("cpu" if options.cpu else "cuda"))
        return ", ".join(f"{loop} {taken:.3f} ms ({times['plain'] / taken:.2f}x)" for loop, taken in times.items())
    if side.isdigit():
        found = of_ray_tune(name, 0 if options.cpu else 1 / int(side), folder, window=options.window)
    else:
        blocks = {
            "loop": {"precision": WORKLOADS[name].precision, "graph": side == "graph"},
            "resources": {"gpu": 1 if side == "alone" else "auto"},
        }
        found = of_tuner(name, blocks, folder, ramp=0 if side == "alone" else options.ramp, window=options.window)
    return (
        f"{found.trials_an_hour:.0f} trials an hour, {found.at_once:.1f} at once; first score after "
        f"{found.first_score_seconds:.0f} s, measured from {found.window_start_seconds:.0f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--sides", nargs="+", choices=[*SIDES, "alone"])
    parser.add_argument("--ramp", type=float, default=40, help="the seconds that tuner gets to find its packing")
    parser.add_argument("--window", type=float, default=20, help="the seconds that are measured, at least")
    parser.add_argument("--keep", type=Path, help="a folder in which the searches are kept")
    parser.add_argument("--cpu", action="store_true", help="try the script itself without a GPU")
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))

    for side in options.sides or SIDES:
        for name in options.workloads:
            if name == "gpt2" and not options.sides and side not in SIDES_OF_GPT2:
                continue
            with tempfile.TemporaryDirectory() as temporary:
                folder = (options.keep or Path(temporary)).resolve() / f"{name}-{side}"
                folder.mkdir(parents=True)
                label = f"Ray Tune with 1/{side}" if side.isdigit() else side
                print(f"{name}, {label}: {measure(name, side, folder, options)}", flush=True)


if __name__ == "__main__":
    main()
