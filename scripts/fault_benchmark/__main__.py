"""Disturbs searches of every kind of code, and checks that each exported model scores what the run says.

It needs Linux and a C compiler.
"""

from __future__ import annotations

import argparse
import os
import random
import re
import shutil
import signal
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path

import psutil

from scripts.fault_benchmark.disturber import Disturber, Stuck
from scripts.fault_benchmark.object_store import ObjectStore
from scripts.fault_benchmark.searches import SEARCHES, Search
from scripts.fault_benchmark.verdict import Verdict, judge

QUIET_AND_OFFLINE = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def run_search(search: Search, top: Path, faults: int | None, seed: int) -> tuple[Counter[str], Verdict]:
    """Returns the faults that have landed, and what came of them."""
    folder = top / search.name
    folder.mkdir(parents=True)
    store = ObjectStore() if search.storage == "s3" else None
    disturber = Disturber(search, folder, store, random.Random(f"{seed} {search.name}"))
    shutil.copytree(Path(__file__).with_name("project"), disturber.project)
    try:
        disturber.disturb(faults or search.faults)
        return disturber.landed, judge(search, disturber.run, disturber.project, folder / "exports")
    except (Stuck, ValueError) as error:
        return disturber.landed, Verdict(problems=[f"{error}\n{disturber.log.read_text(errors='replace')[-1000:]}"])
    finally:
        if store:
            store.copy_to(folder / "s3", search.name)


def _end_everything(number: int, _: object) -> None:
    for process in psutil.Process().children():
        with suppress(psutil.Error):
            process.kill()
    os._exit(128 + number)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, help="For each search, in the place of its own number")
    parser.add_argument("--only", default="", help="A regular expression for the searches' names")
    parser.add_argument("--jobs", type=int, default=1, help="Searches at once")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="Work in this new folder, and keep it")
    options = parser.parse_args()
    for number in (signal.SIGHUP, signal.SIGINT):
        # The searches are in sessions of their own, and would not hear it. This also ends `nohup`'s ignoring of it.
        signal.signal(number, _end_everything)
    os.environ.update(QUIET_AND_OFFLINE)

    landed: Counter[str] = Counter()
    verdicts = []
    searches = [search for search in SEARCHES if re.search(options.only, search.name)]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        top = Path(options.keep or scratch).resolve()
        jobs = {pool.submit(run_search, search, top, options.faults, options.seed): search for search in searches}
        for job in as_completed(jobs):
            search = jobs[job]
            faults, verdict = job.result()
            landed += faults
            verdicts.append(verdict)
            print(f"{search.name}: {faults.total()} faults, {verdict.trials} trials, {verdict.models} models")
            for failure in verdict.failures:
                print(f"    a trial failed: {failure}")
            for problem in verdict.problems:
                print(f"    WRONG: {problem}")
            sys.stdout.flush()
    totals = {
        "faults in all": landed.total(),
        "trials": sum(verdict.trials for verdict in verdicts),
        "trials that failed": sum(len(verdict.failures) for verdict in verdicts),
        "models that were scored": sum(verdict.models for verdict in verdicts),
        "searches": len(verdicts),
        "searches that went wrong": sum(bool(verdict.problems) for verdict in verdicts),
    }
    for name, count in [*landed.most_common(), *totals.items()]:
        print(f"{count:5}  {name}")
    sys.exit(any(verdict.problems for verdict in verdicts))


if __name__ == "__main__":
    main()
