"""`tuner.report` and `tuner.get_checkpoint`, which a function or a script calls. They need neither torch nor Ray."""

from __future__ import annotations

import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

from tuner.errors import ReportError
from tuner.runners.command.startup.tuner_connection import METRIC_VARIABLE, connection, is_first_rank, send
from tuner.runners.reports.metrics import as_metrics
from tuner.runners.resume.resuming import Resumer, Training
from tuner.runners.resume.state import NOT_EXACT, ResumeState, read_resume_state
from tuner.runners.resume.training_loop import TrainingLoop, has_other_ranks

UNSCORED = "tuner.unscored"  # the source of a callback's evaluations that lack the objective
SEVERAL_MODELS = "TunerCallback was given several separate models, such as folds, so the luckiest would count."


class TrialStopped(SystemExit):
    """Ends a trial from inside `report`. It passes through `except Exception`, and a script exits on it quietly."""


class Listener(Protocol):
    """Answers the two calls for a trial that runs in this process."""

    def is_score(self, metrics: Mapping[str, float]) -> bool:
        """Returns whether an evaluation has the objective, and notes its names."""

    def on_report(self, metrics: Any, checkpoint: str | None, resume_state: ResumeState | None) -> None:
        """Takes a report, and raises TrialStopped if the trial is to end."""

    def on_next_pass(self, resume_state: ResumeState) -> None:
        """Takes what a resume from the latest report needs, and raises TrialStopped if the trial is to end."""

    def get_checkpoint(self) -> Path | None:
        """Returns the folder with the checkpoint to resume from."""


_listeners: dict[int, Listener] = {}  # by process id, so that a forked child does not speak for its parent's trial
_resumers: dict[int, Resumer] = defaultdict(Resumer)  # likewise


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Sends the calls of every thread of this process to the listener."""
    _listeners[os.getpid()] = listener
    _resumers[os.getpid()] = Resumer()
    try:
        yield
    finally:
        del _listeners[os.getpid()]
        if loop := _resumers.pop(os.getpid()).loop:
            loop.close()


def is_in_trial() -> bool:
    """Returns whether a search hears this process's reports."""
    return os.getpid() in _listeners or connection() is not None


def is_score(metrics: dict[str, float]) -> bool:
    """Returns whether an evaluation has the objective. A callback reports only those that do.

    The search hears the names of the others, to list them if the objective never comes.
    """
    if listener := _listeners.get(os.getpid()):
        return listener.is_score(metrics)
    metric = os.environ.get(METRIC_VARIABLE)
    if metric is None or metric in metrics:
        return True
    send(UNSCORED, metrics)
    return False


def report(metrics: Mapping[str, Any], checkpoint: str | os.PathLike[str] | None = None) -> None:
    """Reports an evaluation, which counts as one epoch. Outside a search, this does nothing.

    It does not return if the trial is to stop or pause, though a loop that resumes from checkpoints first finishes
    its pass. `finally` blocks still run.

    Args:
        metrics: Numbers by name, with the objective among them. NumPy's scalars and one-element tensors will do.
        checkpoint: A file or a folder that holds the state which gave these numbers. It is copied into the run
            before the call returns. A trial can pause only at a report that has one.

    Example:
        >>> for epoch in range(20):
        ...     train_one_epoch(model)
        ...     tuner.report({"accuracy": evaluate(model)})
    """
    if not is_in_trial():
        return
    loop = resumer().loop
    state = loop.on_report(sys._getframe(1), has_checkpoint=checkpoint is not None) if loop else {}
    if state is None:
        return
    if checkpoint is not None:
        _send_report(metrics, checkpoint, state)
        return
    with unscored_model(resumer()) as folder:
        _send_report(metrics, folder, state | NOT_EXACT)


@contextmanager
def unscored_model(trial: Resumer) -> Iterator[Path | None]:
    """Yields a folder with the model that a callback has trained and the code scores by itself, if there is one."""
    save = trial.save_unscored_model
    trial.save_unscored_model = None
    if save is None or trial.lineage.has_trained_several:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="tuner-model-") as folder:
        save(Path(folder))
        yield Path(folder)


def _send_report(
    metrics: Mapping[str, Any], checkpoint: str | os.PathLike[str] | None, resume_state: ResumeState | None
) -> None:
    if resumer().is_catching_up:
        return
    path = None
    if checkpoint is not None:
        path = os.path.abspath(checkpoint)
    if listener := _listeners.get(os.getpid()):
        listener.on_report(metrics, path, resume_state)
    elif (worker := connection()) and not worker.report(as_metrics(metrics), path, resume_state):
        raise TrialStopped


def _send_next_pass(resume_state: ResumeState) -> None:
    if listener := _listeners.get(os.getpid()):
        listener.on_next_pass(resume_state)
    elif (worker := connection()) and not worker.next_pass(resume_state):
        raise TrialStopped


def get_checkpoint() -> Path | None:
    """Returns the folder to resume from, or None on a fresh start and outside a search.

    The folder holds what was last given to `report`: a folder's contents, or a file under its own name. Random
    generators and plain values go on from that report, once the code enters the loop that made it.

    Example:
        >>> if folder := tuner.get_checkpoint():
        ...     state = torch.load(folder / "state.pt")
    """
    if not is_in_trial():
        return None
    folder = _checkpoint_folder()
    if resumer().loop is None and (is_first_rank() or not has_other_ranks()):
        saved = read_resume_state(folder) if folder else {}
        resumer().loop = TrainingLoop(saved, sys._getframe(1), _send_next_pass, resumer().takeover)
    return folder


def start_training(*, resumes: bool) -> Training:
    """Counts a callback's `fit` or `train`, and returns it with its checkpoint, if it `resumes` and has one."""
    return resumer().start_training(_checkpoint_folder() if resumes else None)


def report_from_callback(
    metrics: Mapping[str, Any], checkpoint: str | os.PathLike[str] | None, resume_state: ResumeState | None
) -> None:
    """Reports a callback's evaluation, with what it knows that a resume needs.

    Raises:
        ReportError: If a command has gone on to another model. A function may yet return a score for them all.
    """
    lineage = resumer().lineage
    lineage.on_score()
    resumer().save_unscored_model = None
    if lineage.has_several_models and os.getpid() not in _listeners:
        raise ReportError(
            f"{SEVERAL_MODELS} Remove the callback, and call tuner.report once with the mean of their scores."
        )
    _send_report(metrics, checkpoint, resume_state and resume_state | {"lineage": asdict(lineage)})


def resumer() -> Resumer:
    """Returns what this process knows of its trial's resume."""
    return _resumers[os.getpid()]


def _checkpoint_folder() -> Path | None:
    if listener := _listeners.get(os.getpid()):
        return listener.get_checkpoint()
    if (worker := connection()) and (folder := worker.get_checkpoint()):
        return Path(folder)
    return None
