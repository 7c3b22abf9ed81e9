"""`tuner stop` and `tuner add`: checks a request, leaves it for the driver, and waits for the answer."""

from __future__ import annotations

import time
from typing import Any

from tuner.errors import InputError
from tuner.record.events import RequestAnswered
from tuner.record.requests import ADD, STOP, Request, submit, withdraw
from tuner.record.run import Run
from tuner.record.text import one_line, params_text
from tuner.secrets.placeholders import Secrets, names_in
from tuner.secrets.redaction import know_environment
from tuner.spec.command_line.assignments import parse_added, parse_values

PATIENCE_SECONDS = 15
POLL_SECONDS = 0.25


def _submit(run: Run, request: Request) -> str:
    try:
        return submit(run.store, request)
    except OSError as error:
        raise InputError(f"{run.store}: cannot write here: {error.strerror}. Steering needs write access.") from None


def _await_answer(run: Run, name: str) -> RequestAnswered | None:
    """Returns None if no driver is running, or if it is slow to answer. Raises InputError if it refuses."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while name not in run.state.answers and run.is_live and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        run.refresh()
    answer = run.state.answers.get(name)
    if answer and answer.error:
        raise InputError(answer.error)
    return answer


def _unanswered(run: Run) -> str:
    if run.is_live:
        return "The search has not answered yet. The request is saved, and it will act on it."
    return "The search is not running. The request is saved, and takes effect when tune-run resumes it."


def stop(run: Run, number: int | None) -> str:
    """Stops a trial or, without a number, the whole search. Returns what to tell the user."""
    if number is None:
        return _stop_search(run)
    trial = run.trial(number)
    if trial.is_retraining:
        raise InputError(f"{trial.label} is part of the confirmation. Leave the number out to stop the whole search.")
    if trial.state.is_finished:
        raise InputError(f"{trial.label} is already {trial.state}. `tuner status` shows which trials are running.")
    if _await_answer(run, _submit(run, Request(STOP, number))):
        return f"Stopped {one_line(trial.label)}."
    return _unanswered(run)


def _stop_search(run: Run) -> str:
    if not run.is_live:
        raise InputError(f"{run.store}: this search is not running, so there is nothing to stop.")
    name = _submit(run, Request(STOP))
    if _await_answer(run, name):
        return "The search is stopping, and its running trials are saving. The same tune-run command resumes it."
    if run.state.ending and not run.is_live:
        withdraw(run.store, name)  # or it would stop the next tune-run
        return "The search has just ended by itself."
    return _unanswered(run)


def add(run: Run, values: list[str]) -> str:
    """Adds a trial with these values, each as KEY=VALUE. Returns what to tell the user."""
    if not run.state.drivers:
        raise InputError(f"{run.store}: the search has not recorded its settings yet. Try again in a moment.")
    parse_added(values, run.state)
    know_environment()
    for key, value in parse_values(values).items():
        if names_in(Secrets().override(key, value)):
            problem = "this is a secret, and a request is stored in the run's folder."
            raise InputError(f"{key}: {problem} Add the trial to `runs`, and run the search again.")
    answer = _await_answer(run, _submit(run, Request(ADD, values=values)))
    if answer is None or answer.trial is None:
        return _unanswered(run)
    trial = run.trial(answer.trial)
    added = f"Added {one_line(trial.label)}: {params_text(trial.params)}"
    if outside := _outside_the_space(run.state.space, trial.params):
        added += f"\nThe space does not have {params_text(outside)}. If that is a slip, stop the trial."
    return added


def _outside_the_space(space: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    """Returns the values that no dimension of their key could have given."""

    def has(dimension: dict[str, Any], value: Any) -> bool:
        if "low" not in dimension:
            return value in dimension.get("options", [value])
        is_number = isinstance(value, int) or (isinstance(value, float) and not isinstance(dimension.get("step"), int))
        return is_number and bool(dimension["low"] <= value <= dimension["high"])

    outside = {}
    for key, value in params.items():
        dimensions = [dimension for dimension in space.values() if dimension["label"] == key]
        if dimensions and not any(has(dimension, value) for dimension in dimensions):
            outside[key] = value
    return outside
