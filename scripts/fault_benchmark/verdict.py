"""Exports a finished search's models, and compares what they score in a fresh process with what the run says."""

from __future__ import annotations

import json
import math
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scripts.fault_benchmark.disturber import COMMANDS
from scripts.fault_benchmark.searches import Search

# One process for all the trials, since most of an export's time goes to imports.
EXPORT_EACH = """
import contextlib, sys
from tuner.cli.main import main
run, folder, *numbers = sys.argv[1:]
for number in numbers:
    sys.argv = ["tuner", "best", run, "--trial", number, "--export", f"{folder}/{number}"]
    with contextlib.suppress(SystemExit):
        main()
"""


@dataclass
class Verdict:
    """What a search's faults have done to it."""

    trials: int = 0
    models: int = 0  # that were exported and scored
    failures: list[str] = field(default_factory=list)  # of trials, which some runs of faults are allowed to cause
    problems: list[str] = field(default_factory=list)


def _output(*command: str | Path, folder: Path) -> Any:
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if process.returncode:
        raise ValueError(f"{' '.join(map(str, command[:3]))} exited with {process.returncode}: {process.stderr[-500:]}")
    return json.loads(process.stdout)


def _curves_that_differ(search: Search, trials: list[dict[str, Any]], project: Path) -> list[int]:
    """Trains each config to its end with no pause and no fault. A trial's seed follows from its number."""
    runs = [{"name": f"as-{trial['number']}", "allocate|lr": trial["params"]["lr"]} for trial in trials]
    alone = {"name": "alone", "runs": runs, "search": {"method": "queue", "verify": False}, "plateau": False}
    (project / "alone.json").write_text(json.dumps(search.file | alone))
    subprocess.run([COMMANDS / "tune-run", "alone.json", "--address", "inline"], cwd=project, capture_output=True)
    undisturbed = _output(COMMANDS / "tuner", "status", "runs/alone", "--json", folder=project)["trials"]
    pairs = zip(trials, undisturbed, strict=True)
    return [trial["number"] for trial, whole in pairs if trial["scores"] != whole["scores"][: len(trial["scores"])]]


def judge(search: Search, run: str, project: Path, exports: Path) -> Verdict:
    """Checks the winner, which has to have a model, and every other trial that has one.

    Raises:
        ValueError: If the run cannot be read, or its winner cannot be exported.
    """
    status = _output(COMMANDS / "tuner", "status", run, "--json", folder=project)
    trials = status["trials"]
    verdict = Verdict(len(trials), problems=[*map(str, status["damage"]), *map(str, status["warnings"])])
    verdict.failures = [trial["reason"] for trial in trials if trial["state"] == "failed"]
    stated = {str(trial["number"]): trial["score"] for trial in trials if trial["score"] is not None}
    best = _output(COMMANDS / "tuner", "best", run, "--json", "--export", exports / "winner", folder=project)
    # A trial that was pruned before its only save has no model, and ranks behind those that have one.
    pruned = {str(trial["number"]) for trial in trials if trial["state"] == "pruned"}
    unsaved = pruned if search.code == "script-saves-last" else set()
    top = min(score for number, score in stated.items() if number not in unsaved)
    if best["score"] != top:
        verdict.problems.append(f"the winner has {best['score']}, and the leaderboard starts at {top}")
    others = [number for number in stated if number != str(best["number"])]
    subprocess.run([sys.executable, "-c", EXPORT_EACH, run, exports, *others], cwd=project, capture_output=True)
    stated["winner"] = best["score"]

    measured = _output(sys.executable, "score.py", exports, folder=project)
    if "winner" not in measured:
        verdict.problems.append("the winner's export holds no model")
    for name, score in measured.items():
        verdict.models += 1
        if isinstance(score, str) or not math.isclose(score, stated[name], rel_tol=1e-4):
            verdict.problems.append(f"model {name}: the leaderboard says {stated[name]}, and it gives {score}")
    if search.code == "task":  # the other kinds of code are not repeatable, on purpose
        verdict.problems += [
            f"trial {number}'s curve differs" for number in _curves_that_differ(search, trials, project)
        ]
    return verdict
