"""Regret against compute for `auto` and its peers. docs/speed.md describes the suites and their files.

python -m scripts.search_benchmark --curves FOLDER --lcbench FOLDER --triple --ablate --plot regret.png
"""

from __future__ import annotations

import argparse
import hashlib
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

os.environ.setdefault("OMP_NUM_THREADS", "1")  # NumPy reads this on import; the matrices are too small for threads

import numpy as np

import tuner

from .ours import run_auto, run_without_early_stopping
from .peers import PEERS, run_peer
from .problem import Problem, Trace
from .results import Regrets, as_regrets, losses_of, plot, saving, scaled_regrets, table
from .suites import SUITES, Suite, load_suite

# Seeds for each problem, in the order of SUITES. The slower a method, the fewer it gets, and 0 leaves it out.
SEEDS = {
    "random": (10, 20, 15, 2, 2, 8, 12),
    "ray_random_asha": (10, 30, 25, 4, 4, 8, 12),
    "ray_optuna_asha": (10, 8, 6, 2, 2, 4, 0),
    "optuna_hyperband": (10, 8, 6, 2, 2, 4, 0),
    "ray_gp_asha": (6, 3, 2, 1, 1, 1, 0),
    "syne_tune_asha_cqr": (6, 2, 2, 1, 1, 1, 0),
    "auto": (60, 30, 25, 4, 4, 8, 12),
}
RIVAL = "ray_random_asha"
TRIPLE_SEEDS = (10, 10, 8, 2, 2, 2, 12)
# Each ablation replaces a name under tuner.methods, and runs on the suites where it should matter most.
ABLATIONS: dict[str, tuple[str, object, tuple[str, ...]]] = {
    "without screened draws": ("samplers.auto.SCREENING_FADES", (-2, -1), ("taskset", "arlbench", "lcbench")),
    "without staying near the base": ("samplers.auto.breadth", lambda trials: 1.0, ("gpt",)),
    "with near-copies": ("surrogate.model.NEAR_COPY_SHARE", 1e-9, ("gpt", "taskset", "arlbench", "lcbench")),
}


def search_code_digest() -> str:
    """`auto`'s results are cached under this, so that a change to its code is never hidden."""
    root = Path(tuner.__file__).parent
    files = sorted([*root.glob("methods/**/*.py"), *root.glob("planning/**/*.py"), root / "runners/reporter.py"])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def run_method(run: Callable[[Problem, int], Trace], suite: Suite, seeds: int, cache: Path) -> np.ndarray:
    losses = [losses_of(run, problem, seed, cache) for problem, seed in suite.searches(seeds)]
    return np.reshape(losses, (seeds, len(suite.problems), -1))


def run_suite(suite: Suite, options: argparse.Namespace) -> dict[str, Regrets]:
    cache = options.cache / suite.name
    column = SUITES.index(suite.name)
    losses = {}
    for peer in dict.fromkeys(["random", *options.peers]):  # random search sets the scale of `trained`
        if seeds := options.seeds or SEEDS[peer][column]:
            losses[peer] = run_method(partial(run_peer, peer), suite, seeds, cache / peer)
    digest = search_code_digest()
    seeds = options.seeds or SEEDS["auto"][column]
    losses["auto"] = run_method(run_auto, suite, seeds, cache / f"auto {digest}")
    if options.ablate and suite.name == "schedules":
        unstopped = run_method(run_without_early_stopping, suite, seeds, cache / f"unstopped {digest}")
        losses["auto without early stopping, at twice the budget"] = unstopped
    for name, (target, value, suites) in ABLATIONS.items():
        if options.ablate and suite.name in suites:
            with mock.patch(f"tuner.methods.{target}", value):
                losses[f"auto {name}"] = run_method(run_auto, suite, seeds, cache / f"{name} {digest}")
    if options.triple:
        seeds = options.seeds or TRIPLE_SEEDS[column]
        problems = [replace(problem, trainings=3 * problem.trainings) for problem in suite.problems]
        tripled = replace(suite, problems=problems)
        losses[f"{RIVAL} at 3×"] = run_method(partial(run_peer, RIVAL), tripled, seeds, cache / f"tripled {RIVAL}")
        losses["auto at 3×"] = run_method(run_auto, tripled, seeds, cache / f"tripled auto {digest}")
    return scaled_regrets(losses) if suite.name == "trained" else as_regrets(losses)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--curves", type=Path, help="the folder that holds gpt/, taskset/ and arlbench/")
    parser.add_argument("--lcbench", type=Path, help="the folder with model.onnx, encoding.json and reference.json")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--development", action="store_true", help="use the development tasks, not the reporting ones")
    parser.add_argument("--seeds", type=int, help="for each problem and method")
    parser.add_argument("--triple", action="store_true", help="also run auto and its rival at 3 times the budget")
    parser.add_argument("--ablate", action="store_true", help="also run auto without each of its parts")
    parser.add_argument("--cache", type=Path, default=Path(".benchmarks"))
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    for flag, suites in {"curves": {"gpt", "taskset", "arlbench"}, "lcbench": {"lcbench", "seconds"}}.items():
        if getattr(options, flag) is None and suites.intersection(options.suites):
            parser.error(f"give --{flag} FOLDER, or leave {', '.join(sorted(suites))} out of --suites")
    return options


def main() -> None:
    options = parse_options()
    warnings.simplefilter("ignore")  # the peers warn of their experimental features
    suites = {}
    for name in options.suites:
        suite = load_suite(name, options.curves, options.lcbench, is_reporting=not options.development)
        suites[name] = run_suite(suite, options)
    print("Mean final regret, with the number of searches:\n")
    print(table(suites, lambda results, method: str(results[method])))
    print("\nIts 95th percentile:\n")
    print(table(suites, lambda results, method: f"{results[method].tail:.3f}"))
    print("\nauto reaches it with this much less compute:\n")
    peers = {
        name: {peer: results[peer] for peer in ("auto", *PEERS) if peer in results} for name, results in suites.items()
    }
    print(table(peers, lambda results, method: saving(results["auto"], results[method].curve[-1])))
    if options.plot:
        plot(suites, options.plot)


if __name__ == "__main__":
    main()
