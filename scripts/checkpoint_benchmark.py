"""How large checkpoints are, and how long each keeps training waiting.

    python scripts/checkpoint_benchmark.py [--folder FOLDER]

Each task is saved by the loop that searches use: once as a search does it, and once whole and in the foreground.
"""

from __future__ import annotations

import argparse
import math
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import tuner
from tuner.core.decisions import Decision
from tuner.core.progress import Progress
from tuner.planning.attempts import Attempt
from tuner.planning.messages import Answer, Message, Question
from tuner.record.events import CheckpointSaved
from tuner.runners.code.task_code import TaskCode
from tuner.runners.reporter import Reporter
from tuner.runners.task.attempt import TaskAttempt
from tuner.runners.task.context import TaskContext
from tuner.spec.search_file import load_search
from tuner.spec.settings.blocks import Loop, Settings
from tuner.storage.store import LocalStore
from tuner.training.checkpoint import staging

EXAMPLE = Path(__file__).parents[1] / "search_spaces" / "lora"


class Dense(tuner.Task):
    """25 million weights that all train, which with Adam's moments make a checkpoint of 300 MB."""

    def setup(self, config: dict[str, Any], trial: tuner.Trial) -> None:
        self.model = trial.prepare(torch.nn.Sequential(*(torch.nn.Linear(1000, 1000) for _ in range(25))))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.train_data = trial.loader(torch.randn(8, 1000), batch_size=2)

    def loss(self, batch: torch.Tensor) -> torch.Tensor:
        return self.model(batch).square().mean()


@dataclass
class Measurements:
    """The link of the attempt, which notes the size of each checkpoint."""

    sizes: list[int] = field(default_factory=list)
    stalls: list[float] = field(default_factory=list)
    cpu_stalls: list[float] = field(default_factory=list)
    decision: Decision | None = None
    at: Progress | None = None

    def send(self, message: Message) -> None:
        if isinstance(message, CheckpointSaved):
            self.sizes.append(message.file.size)

    def ask(self) -> None:
        pass

    def query(self, question: Question) -> Answer:
        return Answer()


def timed(task_class: Any, measurements: Measurements, pause: float) -> type[tuner.Task]:
    """Returns the task with a clock between its steps, each of which is made to last a little longer."""
    ended: list[float] = []

    class Timed(task_class):
        def train_step(self, trial: tuner.Trial) -> None:
            if ended:
                measurements.stalls.append(time.perf_counter() - ended[0])
                measurements.cpu_stalls.append(time.thread_time() - ended[1])
            super().train_step(trial)
            time.sleep(pause)
            ended[:] = time.perf_counter(), time.thread_time()

        def evaluate(self, trial: tuner.Trial) -> dict[str, Any]:
            return {"loss": 0.0}

    return Timed


def measure(task_class: Any, config: dict[str, Any], options: argparse.Namespace, *, is_plain: bool) -> str:
    """Trains with a checkpoint after each step, and returns the figures as a row of a table."""
    length = f"{options.saves + 1} steps"
    loop = Loop.model_validate(
        {"length": length, "evaluate_every": length, "checkpoint_every": "1 steps", "final": "none"}
    )
    settings = Settings.model_validate({"objective": {"metric": "loss", "mode": "min"}})
    smallest_staged = math.inf if is_plain else staging.MIN_STAGED_BYTES
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as folder,
        mock.patch.object(staging, "MIN_STAGED_BYTES", smallest_staged),
    ):
        store = LocalStore(folder)
        found = Measurements()
        task = timed(task_class, found, options.pause)
        context = TaskContext(task, settings, store, torch.device("cpu"), shares_frozen_tensors=not is_plain)
        attempt = Attempt(0, config, loop, seed=0)
        TaskAttempt(context, attempt, Reporter(attempt, settings, found)).run()
        shared = sum(store.sizes("shared").values())
    cells = [
        f"{(found.sizes[0] + shared) / 1e6:.1f} MB",
        f"{max(found.sizes[1:]) / 1e6:.1f} MB",
        f"{found.stalls[0]:.2f} s",
        f"{statistics.median(found.stalls[1:]):.2f} s",
        f"{statistics.median(found.cpu_stalls[1:]):.2f} s",
    ]
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    parser.add_argument("--saves", type=int, default=6, help="checkpoints for each row")
    parser.add_argument("--pause", type=float, default=2, help="seconds by which each step is made longer")
    options = parser.parse_args()
    torch.set_num_threads(1)
    lora = TaskCode("task.py:Lora", EXAMPLE, EXAMPLE, ()).load()
    tasks = {
        "300 MB, all trained": (Dense, {}),
        "LoRA on distilgpt2": (lora, load_search(EXAMPLE / "search.yaml").configs.base),
    }
    print("| Task | Saved | First save | Later saves | First stall | Later stalls | Their CPU time |")
    print("|---|---|---|---|---|---|---|")
    for name, (task_class, config) in tasks.items():
        for way, is_plain in (("whole, in the foreground", True), ("as in a search", False)):
            print(f"| {name} | {way} | {measure(task_class, config, options, is_plain=is_plain)} |", flush=True)


if __name__ == "__main__":
    main()
