"""python -m scripts.engine_benchmark [--against COMMIT] [cold] [busy] [driver] [decisions] [commands] [scripts] [scale]

With no part named, it runs all but `scale`. With `--against`, each part runs on that commit's code and then on this.
"""

from __future__ import annotations

import argparse
import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

import tuner

from .command_overhead import scripts

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(sys.executable).parent
COLD_TRIALS = 16
COLD_EPOCHS = 10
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


def median_seconds_of(*arguments: str) -> float:
    """Times a `tuner` command, which is too short for one measurement to mean much."""
    return statistics.median(seconds_of(PROGRAMS / "tuner", *arguments) for _ in range(9))


def cold() -> None:
    """Times a whole search against a Tune script. Both train every trial for all of its epochs."""
    search = {"trials": COLD_TRIALS, "halving": False}
    tune_times = []
    our_times = []
    for _ in range(3):
        tune_times.append(seconds_of(sys.executable, "plain_tune.py", str(COLD_TRIALS), str(COLD_EPOCHS)))
        command = write("Tiny", search=search, loop={"length": f"{COLD_EPOCHS} epochs"}, plateau=False)
        our_times.append(seconds_of(*command))
        status = json.loads(subprocess.check_output([PROGRAMS / "tuner", "status", "runs/bench", "--json"]))
        assert [len(trial["scores"]) for trial in status["trials"]] == [COLD_EPOCHS] * COLD_TRIALS
    tune = statistics.median(tune_times)
    ours = statistics.median(our_times)
    print(
        f"{COLD_TRIALS} trials of {COLD_EPOCHS} epochs from cold, median of 3: "
        f"Tune {tune:.1f} s, tuner {ours:.1f} s, {tune / ours:.2f} times as fast"
    )


def busy() -> None:
    """From when the last worker began until the first ran out of trials."""
    for method, seconds, trials in (("random", 0.3, 100), ("auto", 0.3, 100), ("gp", 0.3, 100), ("random", 10, 8)):
        blocks = {"loop": {"length": "10 steps", "evaluate_every": "1 step"}, "plateau": False}
        search = {"method": method, "trials": trials, "halving": False}
        seconds_of(*write("Timed", base={"lr": 0, "step_seconds": seconds / 10}, search=search, **blocks))
        workers = []
        for file in Path().glob("busy-*.txt"):
            workers.append([tuple(map(float, line.split())) for line in file.read_text().splitlines()])
            file.unlink()
        start, end = max(steps[0][0] for steps in workers), min(steps[-1][1] for steps in workers)
        shares = [sum(max(0, min(b, end) - max(a, start)) for a, b in steps) / (end - start) for steps in workers]
        print(f"trials of {seconds} s, {method}: slots busy", *(f"{share:.1%}" for share in shares))


def driver(searches: tuple[tuple[str, int], ...] = (("random", 1000), ("auto", 1000))) -> None:
    for method, trials in searches:
        command = write("Timed", search={"method": method, "trials": trials}, loop={"length": "1 step"})
        cpu, memory = 0.0, 0
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as running:
            process = psutil.Process(running.pid)
            while running.poll() is None:
                with suppress(psutil.Error):
                    cpu, memory = sum(process.cpu_times()[:2]), max(memory, process.memory_info().rss)
                time.sleep(0.05)
        assert running.returncode == 0
        status = median_seconds_of("status", "runs/bench")
        as_json = median_seconds_of("status", "runs/bench", "--json")
        print(
            f"{trials:,} empty trials, {method}: {1000 * cpu / trials:.1f} ms of driver CPU each, "
            f"{memory / 1e6:.0f} MB; status {status:.2f} s, as JSON {as_json:.2f} s"
        )


def scale() -> None:
    driver((("random", 10_000),))


def decisions() -> None:
    """A decision is the answer to one evaluation, with the proposals and promotions that it leads to."""
    space = {f"allocate|x{index}": {"uniform": [0, 1]} for index in range(7)}
    for method in ("random", "auto"):
        search = {"method": method, "trials": 2000}
        write("Timed", base={key[9:]: 0 for key in space}, space=space, search=search, loop={"length": "27 epochs"})
        began = time.process_time()
        result = tuner.simulate(
            "bench.json", lambda _, x, epoch: sum((v - 0.3) ** 2 for v in x.values()) + 1 / epoch, 256
        )
        rate = sum(len(trial["scores"]) for trial in result["trials"]) / (time.process_time() - began)
        print(f"256 simulated workers, {method}: {rate:,.0f} decisions a second")


def commands() -> None:
    seconds_of(*write("Tiny", search={"trials": 16}, loop={"length": "10 epochs"}))
    for arguments in (["--help"], ["check", "bench.json"], ["status", "runs/bench"]):
        print(f"tuner {arguments[0]}: {median_seconds_of(*arguments):.2f} s")


def compare(commit: str, names: list[str], folder: Path) -> None:
    """Runs this benchmark's parts on the commit's package and on this one in turn, so that both meet one machine."""
    archive = subprocess.check_output(["git", "archive", commit, "tuner"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    shutil.copytree(ROOT / "scripts", folder / "scripts")
    compileall.compile_dir(folder / "tuner", quiet=1)
    for name in names:
        for label, root in ((commit, folder), ("now", ROOT)):
            print(f"--- {name}: {label}", flush=True)
            environment = os.environ | {"PYTHONPATH": str(root)}
            subprocess.run([sys.executable, "-m", __package__, name], cwd=root, env=environment, check=True)


def main() -> None:
    usual = (cold, busy, driver, decisions, commands, scripts)
    parts: dict[str, Callable[[], None]] = {part.__name__: part for part in (*usual, scale)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--against")
    parser.add_argument("names", nargs="*", default=[part.__name__ for part in usual])
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    compileall.compile_dir(ROOT / "tuner", quiet=1)  # as pip has done for Ray, and does for an installed tuner
    with tempfile.TemporaryDirectory() as folder:
        if arguments.against:
            compare(arguments.against, arguments.names, Path(folder))
            return
        for name in ("tasks.py", "plain_tune.py"):
            shutil.copy(Path(__file__).with_name(name), folder)
        os.chdir(folder)
        for name in arguments.names:
            parts[name]()


if __name__ == "__main__":
    main()
