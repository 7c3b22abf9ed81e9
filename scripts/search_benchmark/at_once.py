"""What running more trials at once costs `auto`, beside the rule by which cards are packed.

python -m scripts.search_benchmark.at_once --curves FOLDER --lcbench FOLDER
"""

from __future__ import annotations

import argparse
import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

os.environ.setdefault("OMP_NUM_THREADS", "1")  # NumPy reads this on import; the matrices are too small for threads

import numpy as np

from tuner.cluster.packing.rules import usefulness

from . import ours
from .problem import Meter, Problem
from .results import SHARES
from .suites import load_suite

TRAININGS = 32
AT_ONCE = (1, 4, 8, 16, 32)
PROBLEMS = {"lcbench": 6, "taskset": 2, "arlbench": 2}  # the first of each suite


def losses(problem: Problem, seed: int, workers: int) -> np.ndarray:
    """Returns the winner's loss at each of SHARES of the budget, in a search that trains every trial to its end."""
    meter = Meter(replace(problem, trainings=TRAININGS), seed)
    search = {"budget": ours.budget_of(meter.problem), "seed": seed, "halving": False}
    with mock.patch.object(ours, "WORKERS", workers):
        ours.simulate(meter, {"search": search, "plateau": False})
    shares, values = np.array([(0, np.inf), *meter.trace]).T
    return np.asarray(values[shares.searchsorted(SHARES, "right") - 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--curves", type=Path, required=True)
    parser.add_argument("--lcbench", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--development", action="store_true")
    options = parser.parse_args()

    ranks: list[np.ndarray] = []  # of each loss among all of its problem's, so that problems can be averaged
    for name, count in PROBLEMS.items():
        suite = load_suite(name, options.curves, options.lcbench, is_reporting=not options.development)
        for problem in suite.problems[:count]:
            seeds = [seed for searched, seed in suite.searches(options.seeds) if searched is problem]
            found = np.array([[losses(problem, seed, workers) for workers in AT_ONCE] for seed in seeds])
            ranks.extend(np.sort(found, axis=None).searchsorted(found) / found.size)
    curves = np.mean(ranks, axis=0)

    print(f"{len(ranks)} searches of {TRAININGS} trainings. The share of them that one at a time needs for that score:")
    for workers, curve in zip(AT_ONCE, curves, strict=True):
        needed = min(SHARES[curves[0] <= curve[-1]], default=1.0)
        print(f"{workers:3} at once: {needed:.2f} measured, {usefulness(workers, TRAININGS):.2f} by the rule")


if __name__ == "__main__":
    main()
