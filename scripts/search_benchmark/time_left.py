"""How far the estimate of the time left is from the truth, from a quarter of a simulated search on.

python -m scripts.search_benchmark.time_left --curves FOLDER --lcbench FOLDER
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.setdefault("OMP_NUM_THREADS", "1")  # NumPy reads this on import; the matrices are too small for threads

import numpy as np

from tuner.record.events import Event
from tuner.record.state import RunState
from tuner.views.model.time_left import forecast

from .ours import budget_of, simulate
from .problem import Meter, Problem
from .suites import SUITES, load_suite

MOMENTS = np.linspace(0.25, 0.95, 15)  # as shares of the time that the search turned out to take
SEARCHES: dict[str, Callable[[Problem], dict[str, Any]]] = {
    "budget": lambda problem: {"budget": budget_of(problem)},
    "budget, confirm": lambda problem: {"budget": budget_of(problem), "confirm": True},
    "40 trials": lambda problem: {"trials": 40},
    "40 trials, confirm": lambda problem: {"trials": 40, "confirm": True},
    "20 random trials": lambda problem: {"trials": 20, "method": "random"},
}


def events_of(problem: Problem, seed: int, search: dict[str, Any]) -> list[Event]:
    """Plays a search, and returns what its ledger would hold."""
    with mock.patch.object(RunState, "apply", autospec=True, side_effect=RunState.apply) as apply:
        simulate(Meter(problem, seed), {"search": {**search, "seed": seed}})
    return [call.args[1] for call in apply.call_args_list]


def errors_of(events: list[Event]) -> list[float]:
    """Returns the estimate's error at each moment, as a share of the true time left. No estimate is all wrong."""
    state = RunState()
    coming = events[::-1]
    end = events[-1].time
    errors = []
    for now in MOMENTS * end:
        while coming[-1].time <= now:
            state.apply(coming.pop())
        estimate = forecast(state, state.seconds_at(now)).seconds_left
        errors.append(1.0 if estimate is None else abs(estimate / (end - now) - 1))
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--curves", type=Path, required=True, help="as for the search benchmark")
    parser.add_argument("--lcbench", type=Path, required=True, help="as for the search benchmark")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--development", action="store_true", help="use the development tasks, not the reporting ones")
    parser.add_argument("--searches", type=int, default=6, help="for each suite and kind of search")
    options = parser.parse_args()
    print("The median error, and its 90th percentile:\n")
    print(f"| Suite | {' | '.join(SEARCHES)} |\n|{'---|' * (1 + len(SEARCHES))}")
    for name in options.suites:
        suite = load_suite(name, options.curves, options.lcbench, is_reporting=not options.development)
        searches = suite.searches(options.searches)[: options.searches]
        cells = []
        for settings in SEARCHES.values():
            errors = [errors_of(events_of(problem, seed, settings(problem))) for problem, seed in searches]
            cells.append(f"{np.median(errors):.0%} ({np.quantile(errors, 0.9):.0%})")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
