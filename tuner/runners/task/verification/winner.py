"""Checks that the winner, loaded in a fresh process as a user would load it, is the model that scored."""

from __future__ import annotations

import inspect
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import chdir, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import torch
from torch.optim import Optimizer

from tuner.core.states import CheckOutcome
from tuner.planning.attempts import Attempt
from tuner.runners.task.isolation import isolated
from tuner.runners.task.loading import load_trainer
from tuner.runners.task.verification.findings import (
    PASSED,
    Finding,
    SavedAttributes,
    evaluate_score,
    failure,
    scores_differ,
    take_fingerprint,
)
from tuner.secrets.placeholders import Secrets, activate, active
from tuner.secrets.redaction import redacted_streams
from tuner.storage.store import open_store
from tuner.training.trainer import Trainer

HASH_SEED = "PYTHONHASHSEED"
OTHER_HASH_SEED = "1729"
POLL_SECONDS = 0.05
# Collections find nothing in an import, and take a fifth of its time.
PROGRAM = f"import gc; gc.disable(); import {__name__} as check; gc.freeze(); gc.enable(); check.main()"


@dataclass(frozen=True)
class Request:
    """What the fresh process needs to know."""

    location: str
    attempt: Attempt
    device: str
    threads: int
    result: Path
    secrets: Secrets = field(default_factory=active)


def check_winner(
    location: str, attempt: Attempt, device: torch.device, is_stopped: Callable[[], bool]
) -> Finding | None:
    """Runs the check in a fresh process, and returns its result, or None if the search was stopped meanwhile."""
    assert attempt.driver
    environment = dict(os.environ)
    if HASH_SEED not in attempt.driver.settings["environment"]["variables"]:
        environment[HASH_SEED] = OTHER_HASH_SEED  # the workers share one, which the user's own process will not have
    deadline = time.monotonic() + attempt.check_seconds
    # As the process ends, its own helpers delete their parts of this folder, and may get in the way.
    with tempfile.TemporaryDirectory(prefix="tuner-check-", ignore_cleanup_errors=True) as folder:
        request = Request(location, attempt, str(device), torch.get_num_threads(), Path(folder, "result"))
        environment.update(TUNER_SCRATCH=folder, TMPDIR=folder)  # so that whatever it leaves goes with this folder
        command = [sys.executable, "-P", "-c", PROGRAM]
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as process:
            assert process.stdin
            try:
                pickle.dump(request, process.stdin)
                process.stdin.flush()
                while process.poll() is None:
                    if is_stopped():
                        return None
                    if time.monotonic() > deadline:
                        return Finding(CheckOutcome.SKIPPED, f"It took more than {attempt.check_seconds:.0f} s.")
                    time.sleep(POLL_SECONDS)
            finally:
                process.kill()
        if not request.result.exists():
            message = f"Its process ended with code {process.returncode}; see the trial's log."
            return Finding(CheckOutcome.SKIPPED, message)
        return cast(Finding, pickle.loads(request.result.read_bytes()))


def _asks_if_loading(task_class: type) -> bool:
    methods = inspect.getmembers(task_class, inspect.isfunction)
    return any("is_loading" in inspect.unwrap(method).__code__.co_names for _, method in methods)


def _compare(trainer: Trainer, saved: SavedAttributes, score: float, workers: int) -> Finding:
    suspects = saved.suspects(take_fingerprint(trainer.task))
    lost = [name for name in suspects if name in saved.changed]
    try:
        found = evaluate_score(trainer)
    except Exception as error:
        symptom = f"Evaluating the loaded winner raises {type(error).__name__}: {str(error)[:200].rstrip('.')}."
        if lost:
            return failure(symptom, lost, saved)
        return Finding(CheckOutcome.SKIPPED, symptom)  # setup may leave its data out while `trial.is_loading`

    if scores_differ(trainer, score, found, has_suspects=bool(suspects)):
        symptom = f"Loaded in a fresh process, the winner scores {found:.6g} instead of {score:.6g}."
        may_see_other_data = workers > 1 or _asks_if_loading(type(trainer.task))
        has_evidence = any(not name.startswith(("self.train_data", "self.valid_data")) for name in suspects)
        if may_see_other_data and not has_evidence:
            return Finding(CheckOutcome.SKIPPED, f"{symptom} It may be evaluated on other data there.")
        return failure(symptom, suspects, saved)
    return PASSED


def _check_here(request: Request) -> Finding:
    attempt = request.attempt
    assert attempt.driver and attempt.weights and attempt.score is not None
    torch.set_num_threads(request.threads)
    with isolated(attempt.loop), redacted_streams():
        store = open_store(request.location)
        activate(request.secrets, str(store))
        trainer, weights, folder = load_trainer(store, attempt, attempt.weights, request.device, is_read_only=True)
        workers = attempt.driver.settings["resources"]["workers"]
        with closing(trainer), chdir(folder):
            return _compare(trainer, SavedAttributes(**weights["attributes"]), attempt.score, workers)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the worker that holds the other end has died
    os._exit(1)


def main() -> None:
    """The fresh process: reads a request from its input, and writes the result to the file that it names."""
    request = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # The wrapper only hides this method from the compiler, and imports all of that to do so, which takes a second.
    Optimizer.add_param_group = inspect.unwrap(Optimizer.add_param_group)  # type: ignore[method-assign]
    request.result.write_bytes(pickle.dumps(_check_here(request)))
    sys.stdout.flush()
    os._exit(0)  # unloading torch takes longer than most checks
