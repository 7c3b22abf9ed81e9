"""tuner's own methods, through `tuner.simulate`."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tuner

from .problem import WORKERS, Meter, Problem, Range


def entries(ranges: Mapping[str, Range]) -> dict[str, Any]:
    return {f"allocate|{key}": {kind: [low, high]} for key, (kind, low, high) in ranges.items()}


def run_ours(method: str, problem: Problem, seed: int) -> list[float]:
    space, base = entries(problem.ranges), dict.fromkeys(problem.all_ranges)
    if problem.branches:
        base["branch"] = None
        branches = [{"allocate|branch": name, **entries(ranges)} for name, ranges in problem.branches.items()]
        space["nested|branch"] = {"choice": branches}
    search = {
        "task": "unused.py:Unused",
        "base": base,
        "space": space,
        "objective": {"metric": "score", "mode": problem.mode},
        "loop": {"length": f"{problem.epochs} epochs"},
        "search": {"method": method, "budget": f"{problem.budget} epochs", "seed": seed},
    }
    meter = Meter(problem, seed)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "benchmark.json")
        file.write_text(json.dumps(search))
        tuner.simulate(file, lambda number, config, _: meter.train_epoch(number, config), WORKERS)
    return meter.scores
