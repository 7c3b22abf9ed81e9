"""Runs the dispatcher under `tune.Tuner`, through Tune's searcher, scheduler, callback and stopper."""

from __future__ import annotations

import logging
import math
import os
import pickle
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from ray import cloudpickle, tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from tuner.cluster.pool.dispatcher import OVERTIME_SECONDS, Dispatcher
from tuner.cluster.pool.slot_trainable import TrialTrainable, placement_of
from tuner.cluster.runtime import compat
from tuner.cluster.runtime.environment import SCRATCH, changed_environment
from tuner.core.states import SearchState
from tuner.engine.worker_config import WorkerConfig
from tuner.errors import StorageError
from tuner.storage.store import is_disk_full

logger = logging.getLogger(__name__)

T = TypeVar("T")
TUNE_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the newer output prints a banner at any verbosity
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # the ledger is the record
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_MAX_PENDING_TRIALS_PG": "100000",  # so that actors start side by side; the dispatcher sets their number
    "TUNE_RESULT_BUFFER_LENGTH": "1",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1000000000",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S_AUTOSCALER": "1000000000",
}


class _Bridge:
    """Calls the dispatcher for Tune, and keeps its errors away from Tune.

    After an error, running trials get time to save and Tune stops in good order. The error is then raised unchanged.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self.error: Exception | None = None
        self._deadline = math.inf  # for saving, after an error

    def guarded(self, action: Callable[[Dispatcher], T]) -> T | None:
        """Returns the action's result, or None if it fails or the time for saving is over."""
        try:
            if time.monotonic() < self._deadline:
                return action(self.dispatcher)
        except Exception as error:
            self._note(error)
        return None

    def _note(self, error: Exception) -> None:
        logger.debug("The dispatcher failed", exc_info=error)
        if self.error is None:
            self.error = error
            self._deadline = time.monotonic() + OVERTIME_SECONDS
            self.dispatcher.planner.halt(SearchState.FAILED, "the search stopped after an error")
        if isinstance(error, StorageError) or is_disk_full(error):  # no checkpoint could go on record
            self._deadline = 0

    def has_attempt(self, key: str) -> bool:
        slot = self.dispatcher.pool.slots.get(key)
        return slot is not None and slot.attempt is not None

    def is_over(self) -> bool:
        if self.guarded(lambda dispatcher: dispatcher.planner.has_work()) is False:
            return True
        if self.error is None:
            return False
        return time.monotonic() >= self._deadline or not any(map(self.has_attempt, self.dispatcher.pool.slots))


_bridges: dict[int, _Bridge] = {}


class _Part:
    """The base of what is plugged into Tune. Tune pickles and copies these, so they hold only a key to the bridge."""

    def __init__(self, key: int) -> None:
        super().__init__()
        self.key = key

    @property
    def bridge(self) -> _Bridge:
        return _bridges[self.key]


class SlotSearcher(_Part, Searcher):
    """Suggests a Tune trial whenever the dispatcher wants another slot."""

    def suggest(self, trial_id: str) -> Any:
        if self.bridge.is_over():
            return Searcher.FINISHED
        slot = self.bridge.guarded(lambda dispatcher: dispatcher.open_slot(trial_id))
        if slot is None:
            return None
        excluded_nodes = ",".join(sorted(self.bridge.dispatcher.pool.excluded_nodes))
        return {"share": asdict(slot.share), "excluded_nodes": excluded_nodes}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        """There is nothing to save: a search resumes from its ledger."""


class SlotScheduler(_Part, FIFOScheduler):
    """Hands each result to the dispatcher, and stops the Tune trials of slots that it closes."""

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        def deliver(dispatcher: Dispatcher) -> bool:
            report = pickle.loads(result["report"])
            if "handle" in result:
                return dispatcher.on_start(trial.trial_id, cloudpickle.loads(result["handle"]), report)
            return dispatcher.on_report(trial.trial_id, report)

        stays = self.bridge.guarded(deliver)
        if stays or self.bridge.has_attempt(trial.trial_id):  # after an error, its trial has yet to save
            return self.CONTINUE
        return self.STOP


class SlotCallback(_Part, tune.Callback):
    """Gives the dispatcher its regular turn, and tells it of dead actors."""

    def on_experiment_end(self, trials: list[Any], **info: Any) -> None:
        """Leaves each slot an empty log of results. Tune's loggers are off, and it warns of a trial without one."""
        for trial in trials:
            with suppress(OSError):
                os.makedirs(trial.path, exist_ok=True)
                Path(trial.path, "result.json").touch()

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self.bridge.guarded(Dispatcher.tick)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        error = ""
        with suppress(OSError, TypeError):  # `get_error` would look in storage, where the file has not yet arrived
            error = Path(trial.error_file).read_text(errors="replace")
        self.bridge.guarded(lambda dispatcher: dispatcher.on_error(trial.trial_id, error))


class SearchStopper(_Part, tune.Stopper):
    """Ends the experiment once the planner has no more work."""

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.bridge.is_over()


def run_under_tune(dispatcher: Dispatcher, config: WorkerConfig) -> None:
    """Runs a `tune.Tuner` whose trials are the dispatcher's slots, until the search has no more work.

    Args:
        dispatcher: Decides how many slots there are, and what each one runs.
        config: What each worker is told.
    """
    key = id(dispatcher)
    bridge = _Bridge(dispatcher)
    _bridges[key] = bridge
    # The config may hold secrets, so it travels through the object store and not in the configs that Tune saves.
    trainable = tune.with_resources(tune.with_parameters(TrialTrainable, worker_config=config), placement_of)
    trainable.__name__ = TrialTrainable.__name__  # which the dashboard shows
    try:
        with (
            tempfile.TemporaryDirectory(
                prefix="tuner-tune-", dir=config.variables.get(SCRATCH), ignore_cleanup_errors=True
            ) as scratch,
            changed_environment(TUNE_SETTINGS),
            warnings.catch_warnings(),
            compat.tune_outliving_any_death(),
            compat.tune_not_counting_callbacks(),
            compat.tune_saving_only_at_the_end(),
            compat.tune_starting_actors_with(config.startup_variables),
        ):
            warnings.simplefilter("ignore")
            tune.Tuner(
                trainable,
                tune_config=tune.TuneConfig(search_alg=SlotSearcher(key), scheduler=SlotScheduler(key), num_samples=-1),
                run_config=tune.RunConfig(
                    name="slots",
                    storage_path=scratch,
                    verbose=0,
                    stop=SearchStopper(key),
                    callbacks=[SlotCallback(key)],
                    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                ),
            ).fit()
    finally:
        del _bridges[key]
    if bridge.error:
        raise bridge.error
