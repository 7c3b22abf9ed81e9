"""Measures the trials an hour of a running search, by the same rule for tuner and for Ray Tune.

A trial's marks are the times of its start and of its evaluations. Each epoch is spread evenly over the time between
its two marks, and those within a window are added up. So all that happens between trials counts as lost time.
"""

from __future__ import annotations

import itertools
import json
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from tuner.record.events import AttemptStarted, Evaluated
from tuner.record.ledger.segments import LedgerReader
from tuner.storage.store import LocalStore

HERE = Path(__file__).parent
TUNE_RUN = [sys.executable, "-m", "tuner.cli.run"]  # since `tune-run` need not be on PATH
EPOCHS = 9
START_SECONDS = 600  # for the first scores, since many workers that import torch from a cold disk take minutes
PATIENCE_SECONDS = 180  # beyond the window, for a search that has stalled
Marks = dict[Any, list[float]]  # by trial


@dataclass(frozen=True)
class Throughput:
    trials_an_hour: float
    at_once: float  # the mean number of running trials
    first_score_seconds: float  # since the launch
    window_start_seconds: float  # likewise


def epochs_within(marks: Marks, start: float, end: float) -> float:
    """Returns how many epochs were trained between two times."""
    epochs = 0.0
    for times in marks.values():
        for began, ended in itertools.pairwise(times):
            if ended > began:
                epochs += max(0, min(ended, end) - max(began, start)) / (ended - began)
            else:  # evaluations that reach the driver in one report have one time
                epochs += start < ended <= end
    return epochs


def of_tuner(workload: str, blocks: dict[str, Any], folder: Path, *, ramp: float, window: float) -> Throughput:
    """Runs tuner, and begins to measure `ramp` seconds after its first score."""
    search = {
        "task": f"{HERE / 'task.py'}:Benchmarked",
        "base": {"workload": workload, "lr": 3e-4, "dropout": 0.1},
        "objective": {"metric": "loss", "mode": "min"},
        "space": {"allocate|lr": {"loguniform": [1e-4, 3e-3]}, "allocate|dropout": {"uniform": [0.01, 0.3]}},
        "search": {"method": "random", "trials": 5000, "halving": False},
        "plateau": False,
        **blocks,
        "loop": {"length": f"{EPOCHS} epochs", **blocks["loop"]},
    }
    (folder / "search").mkdir()
    file = folder / "search/search.json"
    file.write_text(json.dumps(search))
    reader = LedgerReader(LocalStore(str(folder / "run")))
    marks: Marks = defaultdict(list)

    def read_marks() -> Marks:
        for event in reader.read():
            if isinstance(event, Evaluated) or (isinstance(event, AttemptStarted) and event.trial not in marks):
                marks[event.trial].append(event.time)
        return marks

    command = [*TUNE_RUN, str(file), "--address", "local", "--storage", str(folder), "--name", "run"]
    return _measure(command, folder, read_marks, workers=1, ramp=ramp, window=window)


def of_ray_tune(workload: str, share: float, folder: Path, *, window: float) -> Throughput:
    """Runs Ray Tune with a share of the card for each trial, and begins to measure when each worker has a score."""
    file = folder / "marks"
    file.touch()

    def read_marks() -> Marks:
        marks: Marks = defaultdict(list)
        for trial, when in map(str.split, file.read_text().splitlines()):
            marks[trial].append(float(when))
        return marks

    command = [sys.executable, "-m", "scripts.gpu_benchmark.plain_tune", workload, str(EPOCHS), str(share), str(folder)]
    return _measure(command, folder, read_marks, workers=round(1 / share) if share else 1, ramp=0, window=window)


def _measure(
    command: list[str], folder: Path, read_marks: Callable[[], Marks], *, workers: int, ramp: float, window: float
) -> Throughput:
    launched = time.time()
    with (folder / "output").open("w") as output:
        process = psutil.Popen(command, cwd=HERE.parents[1], stdout=output, stderr=subprocess.STDOUT)
    deadline = launched + START_SECONDS
    try:
        while process.poll() is None and time.time() < deadline:
            time.sleep(0.5)
            marks = read_marks()
            first_scores = sorted(times[1] for times in marks.values() if len(times) > 1)
            if len(first_scores) < workers:
                continue
            start = first_scores[workers - 1] + ramp
            deadline = start + window + PATIENCE_SECONDS
            # An epoch that is still running has no mark yet, so the window ends where the oldest of those began.
            running = [times[-1] for times in marks.values() if len(times) <= EPOCHS]
            end = min(running, default=max(times[-1] for times in marks.values()))
            if end >= start + window:
                busy = sum(max(0, min(times[-1], end) - max(times[0], start)) for times in marks.values())
                rate = 3600 * epochs_within(marks, start, end) / EPOCHS / (end - start)
                return Throughput(rate, busy / (end - start), first_scores[0] - launched, start - launched)
    finally:
        _end(process)
    raise RuntimeError(f"The search ended or stalled. It printed:\n{(folder / 'output').read_text()[-2000:]}")


def _end(process: psutil.Popen) -> None:
    """Kills the search with all of its processes, so that the next one has the card to itself."""
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        psutil.wait_procs(family, timeout=5)
