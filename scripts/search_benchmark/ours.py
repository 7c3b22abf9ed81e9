"""`auto`, through `tuner.simulate`."""

from __future__ import annotations

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import tuner

from .problem import WORKERS, Meter, Options, Problem, Space, Trace


def entries(space: Space) -> dict[str, Any]:
    written: dict[str, Any] = {}
    for key, distribution in space.items():
        if isinstance(distribution, Options):
            written[f"allocate|{key}"] = {"choice": distribution.values}
        else:
            written[f"allocate|{key}"] = {distribution.kind: [distribution.low, distribution.high]}
    return written


def run_without_early_stopping(problem: Problem, seed: int) -> Trace:
    """`auto` with neither halving nor the plateau rule, and with twice the budget."""
    return run_auto(replace(problem, trainings=2 * problem.trainings), seed, stops_early=False)


def budget_of(problem: Problem) -> str:
    return f"{problem.budget} {'s' if problem.seconds else 'epochs'}"


def simulate(meter: Meter, settings: dict[str, Any]) -> dict[str, Any]:
    """Plays a search of the meter's problem, with these blocks in its search file."""
    problem = meter.problem
    space = entries(problem.space)
    if problem.branches:
        branches = [{"allocate|branch": name, **entries(keys)} for name, keys in problem.branches.items()]
        space["nested|branch"] = {"choice": branches}
    search: dict[str, Any] = {
        "task": "unused.py:Unused",
        "base": meter.base,
        "space": space,
        "objective": {"metric": "score", "mode": problem.mode, "use": problem.use},
        "loop": {"length": f"{problem.epochs} epochs"},
        **settings,
    }
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "benchmark.json")
        file.write_text(json.dumps(search))
        return tuner.simulate(file, meter.train_epoch, WORKERS, problem.seconds)


def run_auto(problem: Problem, seed: int, *, stops_early: bool = True) -> Trace:
    meter = Meter(problem, seed)
    settings: dict[str, Any] = {"search": {"budget": budget_of(problem), "seed": seed, "halving": stops_early}}
    if not stops_early:
        settings["plateau"] = False
    winner = simulate(meter, settings)["best"]
    assert meter.spent <= 1.03 * problem.budget, f"spent {meter.spent} of {problem.budget}"
    return [*meter.trace, (1.0, problem.loss(winner["config"], winner["score"]))]
