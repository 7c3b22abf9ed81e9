"""python -m scripts.ui_benchmark.slowdown [--trials N] [--repeats N]

Times one search with and without its page open. It is the worst case: the trials only compute, and the server has to
share their one core. The browser has the other cores, as if it were at the far end of a tunnel.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Browser

from tuner.record.run import Run

from .programs import chromium, new_tab, served

FUNCTION = """
import math, time, tuner

def train(config):
    floor = 0.05 * (math.log10(config["lr"]) + 2.5) ** 2 + 4 / config["width"] + 0.2 * config["dropout"]
    for epoch in range(1, 6):
        until = time.thread_time() + 0.02
        while time.thread_time() < until:
            pass
        tuner.report({"loss": floor + 1 / epoch})
"""
SEARCH = """
task: function.py:train
objective: {metric: loss, mode: min}
space:
  allocate|lr: {loguniform: [1e-5, 0.1]}
  allocate|dropout: {uniform: [0, 0.5]}
  allocate|width: {logint: [16, 512]}
search: {method: random, halving: false}
plateau: false
"""
WARM_UP = "warm-up"  # a run whose page the server shows first, so that its imports are not counted
WARM_UP_TRIALS = 20


def _search_seconds(folder: Path, name: str, trials: int) -> float:
    """Runs the search, and returns the time from the start of its first trial to the end of its last."""
    command = [sys.executable, "-m", "tuner.cli.run", "search.yaml", f"search.trials={trials}"]
    subprocess.run([*command, "--name", name, "--address", "inline"], cwd=folder, check=True, capture_output=True)
    return Run(folder / "runs" / name).state.seconds


def _watched_seconds(browser: Browser, folder: Path, name: str, trials: int) -> tuple[float, float]:
    """Returns the time of the search while its page is open, and the server's CPU time."""
    with served(folder / "runs") as (server, address), new_tab(browser) as page:
        page.goto(f"{address}#run={WARM_UP}")
        page.wait_for_selector("#importance .bars")
        page.goto(f"{address}#run={name}")
        before = sum(server.cpu_times()[:2])
        seconds = _search_seconds(folder, name, trials)
        cpu_seconds = sum(server.cpu_times()[:2]) - before
        page.locator("#count").get_by_text(f"{trials:,} trials").wait_for()
    return seconds, cpu_seconds


def _line(label: str, seconds: list[float]) -> str:
    return f"{label:24} median {statistics.median(seconds):.2f} s, from {min(seconds):.2f} to {max(seconds):.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=150)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    shared_core, *other_cores = sorted(os.sched_getaffinity(0))
    if not other_cores:
        parser.error("this needs two cores")
    unwatched, watched, server = [], [], []
    os.sched_setaffinity(0, other_cores)  # which each new process inherits
    with tempfile.TemporaryDirectory() as name, chromium() as browser:
        os.sched_setaffinity(0, [shared_core])
        folder = Path(name)
        (folder / "function.py").write_text(FUNCTION)
        (folder / "search.yaml").write_text(SEARCH)
        _search_seconds(folder, WARM_UP, WARM_UP_TRIALS)
        for repeat in range(arguments.repeats):
            unwatched.append(_search_seconds(folder, f"unwatched-{repeat}", arguments.trials))
            seconds, cpu_seconds = _watched_seconds(browser, folder, f"watched-{repeat}", arguments.trials)
            watched.append(seconds)
            server.append(cpu_seconds)
    print(_line("unwatched", unwatched), _line("watched", watched), _line("the server's CPU time", server), sep="\n")
    print(f"Watched, the search takes {statistics.median(watched) / statistics.median(unwatched):.3f} times as long.")


if __name__ == "__main__":
    main()
