"""One trial outside a search, which someone else's scheduler drives one evaluation at a time."""

from __future__ import annotations

import contextlib
import math
import shutil
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from tuner.core.progress import Progress
from tuner.core.seeds import derived_seed
from tuner.runners.processes.state import free_memory
from tuner.runners.task.artifacts import read_winner
from tuner.runners.task.isolation import torch_settings_for
from tuner.runners.task.portable import PortableTask
from tuner.spec.space.tune_config import inject_sampled
from tuner.training.checkpoint.tensor_files import load_state, save_state
from tuner.training.evaluation.media import as_number, save_media
from tuner.training.interfaces import LogEntry, TrainerCallback, TrainerConfig
from tuner.training.randomness import RandomStream
from tuner.training.trainer import Trainer

SNAPSHOTS = "snapshots"


class LocalFiles:
    """A trial's files in a local folder."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.snapshots = root / SNAPSHOTS

    @property
    def folder(self) -> Path:
        folder = self._root / "files"
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def read_snapshots(self) -> Iterator[dict[str, Any]]:
        for file in sorted(self.snapshots.glob("*.pt")):
            yield load_state(file)

    def read_winner(self, location: str) -> dict[str, Any]:
        return read_winner(location)


class StandaloneTrial(TrainerCallback):
    """A trainer with its own working directory, random numbers and files.

    The task is set up at the first step or load, since only then is it known whether a warm start is needed.

    Args:
        task: The task and its settings.
        sampled: The `allocate|` and `nested|` entries to inject.
        folder: Where the trial's own files go.
        device: Where to train.
        cache: The values of `trial.cached`.
    """

    def __init__(
        self,
        task: PortableTask,
        sampled: Mapping[str, Any],
        *,
        folder: Path,
        device: torch.device,
        cache: dict[Hashable, Any],
    ) -> None:
        config, loop = inject_sampled(task.base, task.loop, sampled)
        seed = loop.seed
        if seed is None:
            seed = derived_seed(task.seed, 0)  # that of a search's first trial
        self._working_folder = task.working_folder
        self._files = LocalFiles(folder)
        self._random = RandomStream(seed)
        self._is_set_up = False
        self._logged: dict[str, float] = {}
        task_class = task.task_class
        self._settings = contextlib.ExitStack()
        self._settings.enter_context(torch_settings_for(loop))
        with self._surroundings():
            self.trainer = Trainer(
                task_class,
                TrainerConfig(config, loop, task.objective, seed),
                files=self._files,
                device=device,
                cache=cache,
                callback=self,
            )

    def step(self) -> dict[str, Any]:
        """Trains to the next evaluation, and returns its numbers with the counters and the training metrics.

        The objective is always among them. It is NaN if the updates have diverged.
        """
        trainer = self.trainer
        with self._surroundings():
            self._set_up(will_load=False)
            if trainer.is_finished:  # it was restored from its last checkpoint
                results = trainer.evaluate()
                trainer.components.evaluator.score_of(results)  # which refuses results without the objective
            else:
                results = trainer.train_until_evaluation()
            at = trainer.progress
            numbers = self._save_media(results, at)
        numbers.setdefault(trainer.config.objective.metric, math.nan)
        counters = {"steps": at.steps, "examples": at.examples, "epochs": at.epochs, "progress": at.fraction}
        return counters | self._logged | numbers

    def save(self, folder: Path) -> None:
        """Writes a checkpoint, with any snapshots, into a folder."""
        with self._surroundings():
            self._set_up(will_load=False)
            self.trainer.save(folder)
        if self._files.snapshots.exists():
            shutil.copytree(self._files.snapshots, folder / SNAPSHOTS, dirs_exist_ok=True)

    def load(self, folder: Path) -> None:
        """Resumes from what `save` wrote, perhaps in a trial with another config."""
        shutil.rmtree(self._files.snapshots, ignore_errors=True)
        if (folder / SNAPSHOTS).exists():
            shutil.copytree(folder / SNAPSHOTS, self._files.snapshots)
        with self._surroundings():
            self._set_up(will_load=True)
            self.trainer.load(folder)

    def close(self) -> None:
        """Puts back what the trial has changed in torch, and releases its memory."""
        self.trainer.close()
        del self.trainer
        self._settings.close()
        free_memory()

    def on_log(self, entry: LogEntry) -> None:
        self._save_media(entry.media, entry.at)
        self._logged = {f"train/{name}": value for name, value in entry.numbers.items() if value is not None}

    def on_snapshot(self, number: int) -> None:
        self._files.snapshots.mkdir(parents=True, exist_ok=True)
        save_state(self.trainer.weights(), self._files.snapshots / f"{number:04d}.pt")

    @contextlib.contextmanager
    def _surroundings(self) -> Iterator[None]:
        """Whatever runs between two steps may draw random numbers, and has a working directory of its own."""
        with contextlib.chdir(self._working_folder), self._random.active():
            yield

    def _set_up(self, *, will_load: bool) -> None:
        if not self._is_set_up:
            self.trainer.set_up(will_load=will_load)
            self._is_set_up = True

    def _save_media(self, results: Mapping[str, Any], at: Progress) -> dict[str, float]:
        """Saves the figures and other media among the results, and returns the numbers."""
        numbers = {}
        for name, value in results.items():
            if (number := as_number(value)) is not None:
                numbers[name] = number
            else:
                save_media(name, value, self._files.folder, f"step{at.steps}")
        return numbers
