"""The suites, each split into tasks for developing `auto` and tasks for reporting on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from .problem import Problem

T = TypeVar("T")
SUITES = ("gpt", "taskset", "arlbench", "seconds", "lcbench", "trained", "schedules")
FIRST_REPORTING_SEED = 50
TRAINED_CURVES = Path.home() / ".cache" / "tuner-benchmark"


@dataclass(frozen=True)
class Suite:
    name: str
    problems: list[Problem]
    is_reporting: bool

    def searches(self, seeds: int) -> list[tuple[Problem, int]]:
        """Returns each problem with each seed. Development and reporting share no seed."""
        first = 1000 * FIRST_REPORTING_SEED * self.is_reporting
        return [
            (problem, first + 20 * seed + position)
            for seed in range(seeds)
            for position, problem in enumerate(self.problems)
        ]


def _share(tasks: Sequence[T], is_reporting: bool) -> Sequence[T]:
    """Tasks go to development and to reporting in turn. A suite of one task differs only in its seeds."""
    if len(tasks) == 1:
        return tasks
    return tasks[int(is_reporting) :: 2]


def _files(folder: Path, extension: str) -> list[Path]:
    files = sorted([*folder.glob(f"*.{extension}"), *folder.glob(f"*.{extension}.gz")])
    if not files:
        raise SystemExit(f"{folder} holds no .{extension} file. docs/speed.md says where to get them.")
    return files


def load_suite(name: str, curves: Path, lcbench: Path, *, is_reporting: bool) -> Suite:
    """Reads a suite from the folder of recorded `curves`, or from that of the `lcbench` surrogate."""
    if name == "trained":
        from . import trained

        return Suite(name, trained.REPORTING if is_reporting else trained.DEVELOPMENT, is_reporting)
    if name == "schedules":
        from . import schedules

        recipes = schedules.REPORTING if is_reporting else schedules.DEVELOPMENT
        return Suite(name, [schedules.TrainedTask(recipe, TRAINED_CURVES).problem for recipe in recipes], is_reporting)
    if name in ("lcbench", "seconds"):
        from .lcbench import LCBench

        bench = LCBench(lcbench)
        make = bench.in_seconds if name == "seconds" else bench.in_epochs
        return Suite(name, [make(task) for task in _share(list(bench.tasks), is_reporting)], is_reporting)
    from .recorded import ArlBench, GptPretraining, TaskSet

    readers: dict[str, tuple[type[TaskSet | ArlBench | GptPretraining], str]] = {
        "taskset": (TaskSet, "json"),
        "arlbench": (ArlBench, "csv"),
        "gpt": (GptPretraining, "jsonl"),
    }
    reader, extension = readers[name]
    files = _share(_files(curves / name, extension), is_reporting)
    return Suite(name, [reader(file).problem for file in files], is_reporting)
