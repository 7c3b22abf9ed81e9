"""Measures this code and another commit's in turns, since a machine's speed drifts by more than they differ."""

from __future__ import annotations

import compileall
import shutil
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tuner.cluster.runtime.environment import changed_environment

ROOT = Path(__file__).parents[2]
PROJECT_FILES = ("tasks.py", "plain_tune.py", "decisions.py")

Figures = dict[str, float]  # by what each one measures


@dataclass(frozen=True)
class Side:
    """One version of tuner.

    Attributes:
        label: The heading of its column.
        root: The folder that holds its package.
        project: The folder in which its searches run.
    """

    label: str
    root: Path
    project: Path

    def __post_init__(self) -> None:
        compileall.compile_dir(self.root / "tuner", quiet=1)  # as pip has done for Ray, and does for an installed tuner
        for name in PROJECT_FILES:
            shutil.copy(Path(__file__).with_name(name), self.project)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Has the processes that the block starts run this version, in its project."""
        with chdir(self.project), changed_environment({"PYTHONPATH": str(self.root)}):
            yield


def extract(commit: str, folder: Path) -> Path:
    """Writes a commit's package into the folder, and returns that."""
    archive = subprocess.check_output(["git", "archive", commit, "tuner"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


def print_row(name: str, cells: list[str]) -> None:
    """Prints one line of the table."""
    print(f"{name:<62}", *(f"{cell:<26}" for cell in cells), flush=True)


def _summary(values: list[float]) -> str:
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


def in_turns(sides: list[Side], title: str, measure: Callable[[], Figures], rounds: int = 3) -> None:
    """Takes the figures on each side in each round, and prints their medians and ranges."""
    values: dict[str, dict[Side, list[float]]] = defaultdict(lambda: defaultdict(list))
    for index in range(rounds):
        for side in reversed(sides) if index % 2 else sides:
            with side.entered():
                for name, value in measure().items():
                    values[name][side].append(value)
    for name, by_side in values.items():
        print_row(f"{title}: {name}", [_summary(by_side[side]) for side in sides])
