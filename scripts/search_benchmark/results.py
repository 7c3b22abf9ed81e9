"""Runs searches through a cache, and turns their traces into regret curves, tables and a plot."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .problem import Problem, Trace

SHARES = np.linspace(0, 1, 201)[1:]  # of the budget
MAX_SCALED_REGRET = 5
COLOURS = {
    "random": "#8b949e",
    "ray_random_asha": "#e69f00",
    "ray_optuna_asha": "#cc79a7",
    "optuna_hyperband": "#009e73",
    "ray_gp_asha": "#d55e00",
    "syne_tune_asha_cqr": "#000000",
    "auto": "#0072b2",
}


def losses_of(run: Callable[[Problem, int], Trace], problem: Problem, seed: int, cache: Path) -> np.ndarray:
    """Returns the winner's loss at each of SHARES, or NaN while there is no winner."""
    file = cache / f"{problem.name}-{seed}.json"
    if not file.exists():
        trace = run(problem, seed)
        cache.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(trace))
    shares, losses = np.array([(0, math.nan), *json.loads(file.read_text())]).T
    return np.asarray(losses[shares.searchsorted(SHARES, "right") - 1])


@dataclass(frozen=True)
class Regrets:
    """One method's regrets on one suite."""

    values: np.ndarray  # by seed, problem and share of the budget

    @property
    def curve(self) -> np.ndarray:
        return np.asarray(self.values.mean(axis=(0, 1)))

    @property
    def tail(self) -> float:
        """The 95th percentile of the final regret."""
        return float(np.quantile(self.values[:, :, -1], 0.95))

    def __str__(self) -> str:
        """The mean final regret, its standard error with the problems held fixed, and the number of searches."""
        finals = self.values[:, :, -1]
        if len(finals) == 1:
            return f"{finals.mean():.3f} ({finals.size})"
        error = math.sqrt(finals.var(axis=0, ddof=1).mean() / finals.size)
        return f"{finals.mean():.3f} ± {error:.3f} ({finals.size})"


def as_regrets(losses: dict[str, np.ndarray]) -> dict[str, Regrets]:
    """For a suite whose losses are regrets already. A search with no winner yet has regret 1."""
    return {method: Regrets(np.nan_to_num(values, nan=1)) for method, values in losses.items()}


def scaled_regrets(losses: dict[str, np.ndarray]) -> dict[str, Regrets]:
    """Makes regret 0 at the best loss that any search found, and 1 where random search ends on average."""
    finals = np.vstack([values[:, :, -1] for values in losses.values()])
    best = finals.min(axis=0)[:, None]
    usual = losses["random"][:, :, -1].mean(axis=0)[:, None]
    return {
        method: Regrets(np.fmin((values - best) / (usual - best), MAX_SCALED_REGRET))
        for method, values in losses.items()
    }


def saving(auto: Regrets, final_regret: float) -> str:
    """Says with how much less compute `auto` reaches a final regret for good."""
    if auto.curve[-1] > final_regret:
        return "behind"
    worst_from_here = np.maximum.accumulate(auto.curve[::-1])[::-1]
    return f"{1 / SHARES[np.argmax(worst_from_here <= final_regret)]:.1f}×"


def table(suites: dict[str, dict[str, Regrets]], cell: Callable[[dict[str, Regrets], str], str]) -> str:
    """Returns a Markdown table with a row for each method and a column for each suite."""
    found = dict.fromkeys(method for results in suites.values() for method in results)
    methods = [method for method in COLOURS | found if method in found]
    rows = [["", *suites], ["---"] * (len(suites) + 1)]
    for method in methods:
        cells = [cell(results, method) if method in results else "" for results in suites.values()]
        rows.append([method, *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(suites: dict[str, dict[str, Regrets]], file: Path) -> None:
    from matplotlib.figure import Figure

    rows = math.ceil(len(suites) / 3)
    figure = Figure(figsize=(12, 3.4 * rows + 0.5), layout="constrained")
    lines = {}
    for index, (name, results) in enumerate(suites.items(), 1):
        axes = figure.add_subplot(rows, 3, index)
        for method in filter(results.__contains__, COLOURS):
            width = 2.8 if method == "auto" else 1.2
            lines[method] = axes.plot(SHARES, results[method].curve, color=COLOURS[method], linewidth=width)[0]
        top = 2 * max(regrets.curve[-1] for regrets in results.values())
        axes.set(title=name, xlabel="share of the budget", ylabel="mean regret", xlim=(0, 1), ylim=(0, top))
    figure.legend(list(lines.values()), list(lines), loc="outside lower center", ncols=len(lines), frameon=False)
    figure.savefig(file, dpi=100)
