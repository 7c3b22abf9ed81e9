"""python -m scripts.engine_benchmark [--against COMMIT] [cold] [busy] [driver] [decisions] [commands] [scripts] [scale]

With no part named, it runs all but `scale`. With `--against`, that commit's code and this take turns.
Each figure is the median of several rounds, with their range.
"""

from __future__ import annotations

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from .command_overhead import overhead
from .sides import ROOT, Figures, Side, extract, in_turns, print_row

PROGRAMS = Path(sys.executable).parent
COLD_TRIALS = 16
COLD_EPOCHS = 10
COMMAND_ROUNDS = 25  # a command is too short for a few measurements to mean much
SEARCH = {
    "base": {"lr": 0.01, "step_seconds": 0},
    "space": {"allocate|lr": {"loguniform": [1e-4, 0.1]}},
    "objective": {"metric": "loss", "mode": "min"},
}


def write(task: str, **blocks: Any) -> list[str]:
    shutil.rmtree("runs", ignore_errors=True)
    Path("bench.json").write_text(json.dumps({**SEARCH, "task": f"tasks.py:{task}", **blocks}))
    return [str(PROGRAMS / "tune-run"), "bench.json"]


def seconds_of(*command: str | Path) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began


def _cold() -> Figures:
    tune = seconds_of(sys.executable, "plain_tune.py", str(COLD_TRIALS), str(COLD_EPOCHS))
    search = {"trials": COLD_TRIALS, "halving": False}
    ours = seconds_of(*write("Tiny", search=search, loop={"length": f"{COLD_EPOCHS} epochs"}, plateau=False))
    status = json.loads(subprocess.check_output([PROGRAMS / "tuner", "status", "runs/bench", "--json"]))
    assert [len(trial["scores"]) for trial in status["trials"]] == [COLD_EPOCHS] * COLD_TRIALS
    return {"Tune, s": tune, "tuner, s": ours, "times as fast": tune / ours}


def cold(sides: list[Side]) -> None:
    """Times a whole search against a Tune script. Both train every trial for all of its epochs."""
    in_turns(sides, f"{COLD_TRIALS} trials of {COLD_EPOCHS} epochs from cold", _cold)


def _busy(method: str, seconds: float, trials: int) -> Figures:
    blocks = {"loop": {"length": "10 steps", "evaluate_every": "1 step"}, "plateau": False}
    search = {"method": method, "trials": trials, "halving": False}
    seconds_of(*write("Timed", base={"lr": 0, "step_seconds": seconds / 10}, search=search, **blocks))
    workers = []
    for file in Path().glob("busy-*.txt"):
        workers.append([tuple(map(float, line.split())) for line in file.read_text().splitlines()])
        file.unlink()
    start, end = max(steps[0][0] for steps in workers), min(steps[-1][1] for steps in workers)
    shares = [sum(max(0, min(b, end) - max(a, start)) for a, b in steps) / (end - start) for steps in workers]
    return {"slots busy, %": 100 * statistics.fmean(shares)}


def busy(sides: list[Side]) -> None:
    """From when the last worker began until the first ran out of trials."""
    for method, seconds, trials in (("random", 0.3, 100), ("auto", 0.3, 100), ("gp", 0.3, 100), ("random", 10, 8)):
        in_turns(sides, f"Trials of {seconds} s, {method}", partial(_busy, method, seconds, trials))


def _command(*arguments: str) -> Figures:
    return {f"tuner {' '.join(arguments)}, s": seconds_of(PROGRAMS / "tuner", *arguments)}


def _status() -> Figures:
    return _command("status", "runs/bench") | _command("status", "runs/bench", "--json")


def _driver(method: str, trials: int) -> Figures:
    command = write("Timed", search={"method": method, "trials": trials}, loop={"length": "1 step"})
    cpu, memory = 0.0, 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as running:
        process = psutil.Process(running.pid)
        while running.poll() is None:
            with suppress(psutil.Error):
                cpu, memory = sum(process.cpu_times()[:2]), max(memory, process.memory_info().rss)
            time.sleep(0.05)
    assert running.returncode == 0
    return {"driver's CPU for each, ms": 1000 * cpu / trials, "driver's memory, MB": memory / 1e6}


def driver(sides: list[Side], methods: tuple[str, ...] = ("random", "auto"), trials: int = 1000) -> None:
    """Measures the driver over a search of empty trials, and then `tuner status` of it."""
    for method in methods:
        title = f"{trials:,} trials, {method}"
        in_turns(sides, title, partial(_driver, method, trials))
        in_turns(sides, title, _status, COMMAND_ROUNDS)


def scale(sides: list[Side]) -> None:
    driver(sides, ("random",), 10_000)


def _decisions(method: str) -> Figures:
    space = {f"allocate|x{index}": {"uniform": [0, 1]} for index in range(7)}
    search = {"method": method, "trials": 2000}
    write("Timed", base={key[9:]: 0 for key in space}, space=space, search=search, loop={"length": "27 epochs"})
    return {"decisions a second": float(subprocess.check_output([sys.executable, "decisions.py", "bench.json"]))}


def decisions(sides: list[Side]) -> None:
    """A decision is the answer to one evaluation, with the proposals and promotions that it leads to."""
    for method in ("random", "auto"):
        in_turns(sides, f"256 simulated workers, {method}", partial(_decisions, method))


def commands(sides: list[Side]) -> None:
    for side in sides:
        with side.entered():
            seconds_of(*write("Tiny", search={"trials": 16}, loop={"length": "10 epochs"}))
    for arguments in (["--help"], ["check", "bench.json"], ["status", "runs/bench"]):
        in_turns(sides, "16 trials", partial(_command, *arguments), COMMAND_ROUNDS)


def scripts(sides: list[Side]) -> None:
    in_turns(sides, "Added to a run of an empty script", overhead)


def main() -> None:
    usual = (cold, busy, driver, decisions, commands, scripts)
    parts: dict[str, Callable[[list[Side]], None]] = {part.__name__: part for part in (*usual, scale)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--against")
    parser.add_argument("names", nargs="*", default=[part.__name__ for part in usual])
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    with ExitStack() as stack:

        def new_folder() -> Path:
            return Path(stack.enter_context(tempfile.TemporaryDirectory()))

        sides = [Side("now", ROOT, new_folder())]
        if arguments.against:
            sides.insert(0, Side(arguments.against, extract(arguments.against, new_folder()), new_folder()))
        print_row("", [side.label for side in sides])
        for name in arguments.names:
            parts[name](sides)


if __name__ == "__main__":
    main()
