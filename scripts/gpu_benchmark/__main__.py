"""Trials an hour on one GPU, for tuner and for Ray Tune, and the time of an update: `python -m scripts.gpu_benchmark`.

Both sides run the same random search, with no halving and no plateau rule, at the same precision. tuner also saves
each trial's best weights, and Ray Tune saves nothing. A side is `tuner`, `graph` (tuner with `loop.graph`), `alone`
(tuner with `gpu: 1`), `updates`, or the number of Ray Tune's trials on the card.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import traceback
from pathlib import Path

import torch

from scripts.gpu_benchmark.card import use_one_card
from scripts.gpu_benchmark.throughput import of_ray_tune, of_tuner
from scripts.gpu_benchmark.updates import update_milliseconds
from scripts.gpu_benchmark.workloads import FULL_SIZE, TINY, WORKLOADS

SIDES = ["1", "2", "4", "8", "16", "tuner", "graph", "updates"]  # the last leaves this process on the card
SIDES_OF_GPT2 = ["1", "tuner", "updates"]
SIDES_ON_CPU = ["1", "tuner", "updates"]  # there the others differ in nothing from one of these


def measure(name: str, side: str, folder: Path, options: argparse.Namespace) -> str:
    if side == "updates":
        times = update_milliseconds(name, torch.device("cpu" if options.cpu else "cuda"))
        return ", ".join(f"{loop} {taken:.3f} ms ({times['plain'] / taken:.2f}x)" for loop, taken in times.items())
    if side.isdigit():
        found = of_ray_tune(name, 0 if options.cpu else 1 / int(side), folder, window=options.window)
    else:
        blocks = {
            "loop": {"precision": WORKLOADS[name].precision, "graph": side == "graph"},
            "resources": {"gpu": 1 if side == "alone" and not options.cpu else "auto"},
        }
        found = of_tuner(name, blocks, folder, ramp=0 if side == "alone" else options.ramp, window=options.window)
    return (
        f"{found.trials_an_hour:.0f} trials an hour, {found.at_once:.1f} at once; first score after "
        f"{found.first_score_seconds:.0f} s, measured from {found.window_start_seconds:.0f} s"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=FULL_SIZE, default=FULL_SIZE)
    parser.add_argument("--sides", nargs="+", choices=[*SIDES, "alone"])
    parser.add_argument("--ramp", type=float, help="the seconds that tuner gets to find its packing (default: 40)")
    parser.add_argument("--window", type=float, help="the seconds that are measured, at least (default: 20)")
    parser.add_argument("--keep", type=Path, help="a folder in which the searches are kept")
    parser.add_argument("--cpu", action="store_true", help="rehearse without a GPU, at a tiny size")
    options = parser.parse_args()
    if options.ramp is None:
        options.ramp = 0 if options.cpu else 40
    if options.window is None:
        options.window = 2 if options.cpu else 20
    print(f"torch {torch.__version__} on {use_one_card(is_rehearsal=options.cpu)}", flush=True)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))

    has_failed = False
    for side in options.sides or (SIDES_ON_CPU if options.cpu else SIDES):
        for name in options.workloads:
            if name == "gpt2" and not options.sides and side not in SIDES_OF_GPT2:
                continue
            workload = name + TINY if options.cpu else name
            with tempfile.TemporaryDirectory() as temporary:
                folder = (options.keep or Path(temporary)).resolve() / f"{workload}-{side}"
                folder.mkdir(parents=True)
                try:
                    result = measure(workload, side, folder, options)
                except Exception:  # a small share of the card may not hold a model, and the other sides still count
                    result = f"FAILED\n{traceback.format_exc()}"
                    has_failed = True
            label = f"Ray Tune with 1/{side}" if side.isdigit() else side
            print(f"{workload}, {label}: {result}", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
