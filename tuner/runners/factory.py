"""Chooses the runner for what a search file names. A worker imports only that one, and so starts sooner."""

from __future__ import annotations

from collections.abc import Callable

from tuner.errors import TunerError
from tuner.runners.base import TrialRunner, WorkerContext
from tuner.runners.code.task_code import TaskCode


def _command_runner(context: WorkerContext) -> TrialRunner:
    from tuner.runners.command.runner import CommandRunner

    return CommandRunner(context)


def _function_runner(context: WorkerContext) -> TrialRunner:
    from tuner.runners.function.runner import FunctionRunner

    return FunctionRunner(context)


def _task_runner(context: WorkerContext) -> TrialRunner:
    try:
        from tuner.runners.task.runner import TaskRunner  # which imports torch
    except Exception as error:
        problem = " ".join(f"{type(error).__name__}: {error}".split())[-500:]
        raise TunerError(f"it cannot import what a worker needs ({problem}). Install tuner and torch there.") from error
    return TaskRunner(context)


# Each kind of code, and what runs it. The first that matches is used.
RUNNERS: list[tuple[Callable[[TaskCode], bool], Callable[[WorkerContext], TrialRunner]]] = [
    (lambda code: bool(code.command), _command_runner),
    (lambda code: code.is_function, _function_runner),
    (lambda code: True, _task_runner),
]


def create_runner(context: WorkerContext) -> TrialRunner:
    """Imports the user's code, and returns its runner. The caller has entered the code's working folder."""
    create = next(create for matches, create in RUNNERS if matches(context.code))
    return create(context)
