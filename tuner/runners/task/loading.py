"""Getting a trained task back out of a run. None of this needs Ray."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tuner.core.files import SavedFile
from tuner.errors import SearchFailed
from tuner.planning.attempts import Attempt
from tuner.record.run import Run
from tuner.record.trials import KeptFile, TrialRecord
from tuner.runners.code.recorded import recorded_attempt
from tuner.runners.code.task_code import code_of_run
from tuner.runners.task.artifacts import TrialArtifacts
from tuner.runners.task.context import TaskContext
from tuner.runners.working_folder.folder import folder_for_loading
from tuner.secrets.placeholders import active_kept
from tuner.secrets.redaction import redacted_streams
from tuner.spec.settings.blocks import Settings
from tuner.storage.store import Store
from tuner.training.devices import choose_device
from tuner.training.randomness import seeded
from tuner.training.task import Task
from tuner.training.trainer import Trainer

Location = str | os.PathLike[str]


def _open(location: Location) -> Run:
    run = Run(location)
    for warning in [*run.damage, *run.warnings]:
        warnings.warn(warning, stacklevel=3)
    return run


@active_kept()
@redacted_streams()
def load_task(run: Run, trial: TrialRecord, repeat: int, file: KeptFile, device: Any) -> Task:
    """Returns a trial's task, set up with the run's copy of the code, with the weights in one of its files."""
    scored = trial.repeats[repeat].scored
    attempt = replace(
        recorded_attempt(run, trial, repeat),
        driver=run.state.drivers[file.driver],
        scored_at=scored.at if scored else None,
    )
    trainer, _, folder = load_trainer(run.store, attempt, file.saved, device)
    _evaluate_as_scored(trainer, folder)
    return trainer.task


def load_trainer(
    store: Store, attempt: Attempt, file: SavedFile, device: Any, *, is_read_only: bool = False
) -> tuple[Trainer, dict[str, Any], Path]:
    """Sets a task up with the code of `attempt.driver`, and loads weights into it.

    Returns:
        The trainer, the file's contents, and the working folder in which the task was set up.
    """
    assert attempt.driver
    code = code_of_run(store, attempt.driver)
    settings = Settings.model_validate(attempt.driver.settings)
    artifacts = TrialArtifacts(store, attempt)
    artifacts.is_read_only = is_read_only
    saved = artifacts.read_weights(file)
    if device is None:
        device = choose_device()
    folder = folder_for_loading(code, store, attempt)
    with contextlib.chdir(folder), seeded(0):  # the caller's generators stay as they are
        context = TaskContext(code.load(), settings, store, torch.device(device))
        trainer = context.trainer_for(attempt, artifacts, is_loading=True, total_steps=saved["total_steps"])
        trainer.set_up()
    trainer.load_weights(saved, attempt.scored_at)
    return trainer, saved, folder


def _evaluate_as_scored(trainer: Trainer, folder: Path) -> None:
    """Makes the loaded task's `evaluate` find the files and draw the random numbers that it did for its score."""
    evaluate = trainer.task.evaluate

    @functools.wraps(evaluate)
    def evaluate_as_scored(*arguments: Any, **options: Any) -> dict[str, Any]:
        with contextlib.chdir(folder), trainer.components.evaluator.randomness(), torch.no_grad():
            return evaluate(*arguments, **options)

    vars(trainer.task)["evaluate"] = evaluate_as_scored


def load_best(run: Location, *, trial: int | None = None, repeat: int | None = None, device: Any = None) -> Any:
    """The winner's task, set up and in eval mode, with the weights that gave its score.

    With `repeats`, those are its best repeat's, unless `repeat` names another. This runs the run's copy of the code.
    `trial` names another trial whose weights are kept, such as one on the Pareto front.
    """
    opened = _open(run)
    winner = opened.model(trial)
    index = opened.state.best_repeat(winner) if repeat is None else repeat
    return load_task(opened, winner, index, opened.weights(winner, index), device)


def load_ensemble(run: Location, *, device: Any = None) -> list[Any]:
    """A task for each of the winner's snapshots or, if it has none, for each of its repeats."""
    opened = _open(run)
    winner = opened.model()
    members = [(index, file) for index, repeat in enumerate(winner.repeats) for file in repeat.snapshots]
    members = members or [(index, repeat.weights) for index, repeat in enumerate(winner.repeats) if repeat.weights]
    if not members:
        raise SearchFailed(f"{opened.store}: the winner's weights are missing. Restore them from a backup.")
    return [load_task(opened, winner, index, file, device) for index, file in members]
