"""Measures `search.confirm`, `search.learn_from` and `objective.also`.

python -m scripts.search_benchmark.next_steps confirm --curves FOLDER
python -m scripts.search_benchmark.next_steps transfer --lcbench FOLDER
python -m scripts.search_benchmark.next_steps front --lcbench FOLDER
"""

from __future__ import annotations

import argparse
import csv
import json
import math
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import tuner

from .ours import entries
from .problem import WORKERS, Config, Meter, Problem, Range
from .suites import load_suite

UNRELATED_RESULTS = 50
EARLIER_SEED = 999
MAX_LOG_SIZE = math.log(4 * 1024**2)  # LCBench's largest network, and its smallest
MIN_LOG_SIZE = math.log(64**2)

Results = list[tuple[Config, float]]
_searched: dict[str, Results] = {}  # by the problem's name


def mean_and_error(values: Sequence[float] | np.ndarray) -> str:
    """Returns the mean with its standard error over the searches."""
    return f"{np.mean(values):.3f} ± {np.std(values, ddof=1) / math.sqrt(len(values)):.3f}"


def simulate(meter: Meter, seed: int, score: Callable[..., Any], objective: Config, search: Config) -> dict[str, Any]:
    """Runs `auto` on the meter's problem, with these additions to the search file."""
    problem = meter.problem
    written = {
        "task": "unused.py:Unused",
        "base": meter.base,
        "space": entries(problem.space),
        "objective": {"metric": "score", "mode": problem.mode, "use": problem.use, **objective},
        "loop": {"length": f"{problem.epochs} epochs"},
        "search": {"budget": f"{problem.budget} epochs", "seed": seed, **search},
    }
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "benchmark.json")
        file.write_text(json.dumps(written))
        result = tuner.simulate(file, score, WORKERS)
    assert meter.spent <= 1.03 * problem.budget, f"spent {meter.spent} of {problem.budget}"
    return result


def regret(problem: Problem, seed: int, **search: Any) -> float:
    meter = Meter(problem, seed)
    best = simulate(meter, seed, meter.train_epoch, {}, search)["best"]
    return problem.loss(best["config"], best["score"])


def show(results: list[dict[str, float]]) -> None:
    """Prints a table that compares each method with the first, search by search."""
    reference = next(iter(results[0]))
    print(f"| {len(results)} searches each | Mean | Difference from {reference} |\n|---|---|---|")
    for name in results[0]:
        differences = [result[name] - result[reference] for result in results]
        difference = "" if name == reference else mean_and_error(differences)
        print(f"| {name} | {mean_and_error([result[name] for result in results])} | {difference} |")


def confirm(problem: Problem, seed: int, others: list[Problem]) -> dict[str, float]:
    """Returns the winner's true regret with and without confirmation, which the same budget has to pay for."""
    return {"plain": regret(problem, seed), "confirm": regret(problem, seed, confirm=True)}


def searched_results(problem: Problem) -> Results:
    """Returns the trials of a whole search under `auto`, pruned ones included."""
    if problem.name not in _searched:
        meter = Meter(problem, EARLIER_SEED)
        trials = simulate(meter, EARLIER_SEED, meter.train_epoch, {}, {})["trials"]
        _searched[problem.name] = [(trial["config"], trial["score"]) for trial in trials if trial["score"] is not None]
    return _searched[problem.name]


def unrelated_results(problem: Problem, rng: np.random.Generator) -> Results:
    """Returns random configs with each other's scores, which makes them unrelated to every task."""
    space = problem.space.items()
    configs = [{key: distribution.draw(rng) for key, distribution in space} for _ in range(UNRELATED_RESULTS)]
    scores = rng.permutation([max(problem.curve(config, 0)) for config in configs])
    return list(zip(configs, scores, strict=True))


def write_results(file: Path, results: Results) -> str:
    """Writes results as a CSV file, with the scores on another scale."""
    with file.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, [*results[0][0], "score"])
        writer.writeheader()
        writer.writerows({**config, "score": 100 * score} for config, score in results)
    return str(file)


def regret_with(sources: list[Results], problem: Problem, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        files = [write_results(Path(folder, f"{index}.csv"), results) for index, results in enumerate(sources)]
        return regret(problem, seed, learn_from=files)


def transfer(problem: Problem, seed: int, others: list[Problem]) -> dict[str, float]:
    """Returns the regret at half the budget with two other tasks' searches, and at the whole with unrelated results."""
    rng = np.random.default_rng(seed)
    chosen = [others[index] for index in rng.permutation(len(others))[:2]]
    half = replace(problem, trainings=problem.trainings // 2)
    return {
        "none": regret(problem, seed),
        "none, half": regret(half, seed),
        "two searches, half": regret_with([searched_results(other) for other in chosen], half, seed),
        "unrelated": regret_with([unrelated_results(other, rng) for other in chosen], problem, seed),
    }


def size_of(config: Config) -> float:
    return float(config["num_layers"] * config["max_units"] ** 2)


def hypervolume(problem: Problem, results: Results) -> float:
    """Returns the share that the results dominate, of the square of regret and log size. Each runs from 0 to 1."""
    points = []
    for config, score in results:
        size = (math.log(size_of(config)) - MIN_LOG_SIZE) / (MAX_LOG_SIZE - MIN_LOG_SIZE)
        points.append((min(size, 1), problem.loss(config, score)))
    volume = 0.0
    lowest = 1.0
    for size, loss in sorted(points):
        volume += (1 - size) * max(0, lowest - loss)
        lowest = min(lowest, loss)
    return volume


def our_front(problem: Problem, seed: int) -> float:
    meter = Meter(problem, seed)

    def score(number: int, config: Config, epoch: int) -> dict[str, float]:
        return {"score": meter.train_epoch(number, config, epoch), "size": size_of(config)}

    trials = simulate(meter, seed, score, {"also": [{"metric": "size", "mode": "min"}]}, {})["trials"]
    return hypervolume(problem, [(trial["config"], trial["score"]) for trial in trials if trial["score"] is not None])


def optuna_front(problem: Problem, seed: int, sampler: str) -> float:
    """Optuna prunes nothing under several objectives, so the budget buys whole trainings. It starts from the base."""
    import optuna

    def objectives(trial: optuna.Trial) -> tuple[float, float]:
        config = {}
        for key, distribution in problem.space.items():
            assert isinstance(distribution, Range)
            suggest: Any = trial.suggest_int if distribution.is_integer else trial.suggest_float
            config[key] = suggest(key, distribution.low, distribution.high, log=distribution.is_log)
        return max(problem.curve(config, seed)), math.log(size_of(config))

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    samplers = {
        "tpe": optuna.samplers.TPESampler(seed=seed),
        # Its default population of 50 would never reach a second generation.
        "nsga": optuna.samplers.NSGAIISampler(seed=seed, population_size=8),
    }
    study = optuna.create_study(directions=["maximize", "minimize"], sampler=samplers[sampler])
    study.enqueue_trial(Meter(problem, seed).base)
    study.optimize(objectives, n_trials=problem.trainings)
    return hypervolume(problem, [(trial.params, trial.values[0]) for trial in study.trials])


def front(problem: Problem, seed: int, others: list[Problem]) -> dict[str, float]:
    """Returns the hypervolume of accuracy against size, at the same number of epochs."""
    return {
        "auto": our_front(problem, seed),
        "Optuna's TPE": optuna_front(problem, seed, "tpe"),
        "Optuna's NSGA-II": optuna_front(problem, seed, "nsga"),
    }


def main() -> None:
    benchmarks = {"confirm": confirm, "transfer": transfer, "front": front}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--curves", type=Path, default=Path("curves"), help="the folder of recorded curves")
    parser.add_argument("--lcbench", type=Path, default=Path("lcbench"), help="the folder of the LCBench surrogate")
    parser.add_argument("--seeds", type=int, default=2, help="for each task")
    parser.add_argument("--development", action="store_true", help="use the tasks and seeds that are not reported on")
    options = parser.parse_args()
    name = "arlbench" if options.benchmark == "confirm" else "lcbench"
    suite = load_suite(name, options.curves, options.lcbench, is_reporting=not options.development)
    results = []
    for problem, seed in suite.searches(options.seeds):
        others = [other for other in suite.problems if other is not problem]
        results.append(benchmarks[options.benchmark](problem, seed, others))
        print(problem.name, seed, results[-1], file=sys.stderr, flush=True)
    show(results)


if __name__ == "__main__":
    main()
