"""What a search adds to each run of a script, against a plain loop that runs the same script."""

from __future__ import annotations

import json
import resource
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil

from .sides import Figures

RUNS = 200
WARM_UP_RUNS = 10
STAMPS = Path("stamps.txt")
SCRIPT = """
import time
print("loss=1")
with open({stamps!r}, "a") as file:
    print(time.time(), file=file)
"""


def _stamps() -> list[float]:
    if not STAMPS.exists():
        return []
    return [float(line) for line in STAMPS.read_text().split()]


def _seconds_per_run() -> float:
    """Returns the mean time from one run of the script to the next, and forgets those runs."""
    stamps = _stamps()[WARM_UP_RUNS:]
    STAMPS.unlink()
    return statistics.fmean(later - earlier for earlier, later in pairwise(stamps))


def _cpu_of_family(root: psutil.Process) -> float:
    """Returns the CPU seconds of a process and its descendants, including those that have ended."""
    total = 0.0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def _plain_loop() -> tuple[float, float]:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    for _ in range(RUNS):
        subprocess.run([sys.executable, "script.py"], check=True, capture_output=True)
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return _seconds_per_run(), cpu / RUNS


def _search() -> tuple[float, float]:
    search = {
        "command": "${interpreter} script.py ${args}",
        "objective": {"metric": "loss", "mode": "min"},
        "space": {"allocate|x": {"uniform": [0, 1]}},
        "search": {"trials": RUNS, "concurrency": 1},
    }
    Path("script.json").write_text(json.dumps(search))
    readings = []
    with subprocess.Popen(
        [Path(sys.executable).with_name("tune-run"), "script.json"], stdout=subprocess.DEVNULL
    ) as run:
        for count in (WARM_UP_RUNS, RUNS - WARM_UP_RUNS):
            while len(_stamps()) < count:
                assert run.poll() is None
                time.sleep(0.05)
            readings.append((len(_stamps()), _cpu_of_family(psutil.Process(run.pid))))
    assert run.returncode == 0
    (first_count, first_cpu), (last_count, last_cpu) = readings
    return _seconds_per_run(), (last_cpu - first_cpu) / (last_count - first_count)


def overhead() -> Figures:
    """Runs one script at a time under the default method. The CPU time is that of the driver and all of Ray."""
    shutil.rmtree("runs", ignore_errors=True)
    Path("script.py").write_text(SCRIPT.format(stamps=str(STAMPS.absolute())))
    plain_seconds, plain_cpu = _plain_loop()
    our_seconds, our_cpu = _search()
    return {"by the clock, s": our_seconds - plain_seconds, "CPU, s": our_cpu - plain_cpu}
