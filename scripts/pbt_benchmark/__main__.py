"""Compares `method: pbt` with Ray Tune's PopulationBasedTraining and with `auto`, at equal amounts of training.

Each search is added to the results file as it ends, and one that is there already is skipped. So the benchmark can run
in slices. Each search has two workers, and its time includes starting and stopping a Ray, in the same way for all.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import tempfile
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

TASKS = ("digits", "pendulum")
METHODS = ("pbt", "ray", "auto")


def _mean(values: list[float], digits: int) -> str:
    """Returns the mean with its standard error."""
    error = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else float("nan")
    return f"{statistics.fmean(values):.{digits}f} ± {error:.{digits}f}"


def table(rows: list[dict[str, Any]]) -> str:
    """Returns the results as Markdown. Each method is set against `pbt` on the seeds that both have."""
    lines = [
        "| Task | Method | Seeds | Validation | Test | Test less pbt's | Reports | Seconds | pbt's share of that |"
    ]
    lines.append("|---" * 9 + "|")
    for task, method in product(TASKS, METHODS):
        own = [row for row in rows if (row["task"], row["method"]) == (task, method)]
        if not own:
            continue
        ours = {row["seed"]: row for row in rows if (row["task"], row["method"]) == (task, "pbt")}
        pairs = [(row, ours[row["seed"]]) for row in own if row["seed"] in ours and method != "pbt"]
        digits = 4 if task == "digits" else 1
        cells = [task, method, str(len(own))]
        cells += [_mean([row[key] for row in own], digits) for key in ("validation", "test")]
        cells.append(_mean([row["test"] - pbt["test"] for row, pbt in pairs], digits) if pairs else "")
        cells += [_mean([row[key] for row in own], 1) for key in ("reports", "seconds")]
        cells.append(_mean([pbt["seconds"] / row["seconds"] for row, pbt in pairs], 2) if pairs else "")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="A JSON Lines file, which is added to")
    parser.add_argument("--first-seed", type=int, default=100, help="Those below 100 chose the method's constants")
    parser.add_argument("--seeds", type=int, default=10, help="How many; 0 only prints the table")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--inline", action="store_true", help="Run tuner's methods without Ray, for their scores alone")
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # before NumPy is imported
    from scripts.pbt_benchmark import searches
    from tuner.cluster.runtime.connection import import_ray

    rows = list(map(json.loads, options.results.read_text().splitlines())) if options.results.exists() else []
    done = {(row["seed"], row["task"], row["method"]) for row in rows}
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    wanted = [search for search in product(seeds, options.tasks, options.methods) if search not in done]
    if wanted:
        import_ray(None)  # so that the first search does not pay for it
        if any(method == "ray" for _, _, method in wanted):
            searches.import_tunes_trackers()
    for seed, task, method in wanted:
        with tempfile.TemporaryDirectory(prefix="pbt-benchmark-") as folder:
            if method == "ray":
                result = searches.with_ray(task, seed, Path(folder))
            else:
                result = searches.with_tuner(task, method, seed, Path(folder), "inline" if options.inline else None)
        rows.append({"task": task, "method": method, "seed": seed, **asdict(result)})
        print(rows[-1], flush=True)
        with options.results.open("a") as file:
            print(json.dumps(rows[-1]), file=file)
    print(table(rows))


if __name__ == "__main__":
    main()
