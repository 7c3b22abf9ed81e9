"""Keeps what a script gives MLflow in the trial's folder, whichever server it names."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from tuner_connection import MLFLOW_STORE_VARIABLE

from .wrapping import wrap

STORE = os.environ.get(MLFLOW_STORE_VARIABLE)  # None if the user has chosen a store


def _trial_store(*_: Any, **__: Any) -> str | None:
    return STORE


def hook_tracking_uri(module: Any) -> None:
    """Makes every client use the trial's store."""
    if STORE:
        wrap(module, "get_tracking_uri", _trial_store)
        wrap(module, "_resolve_tracking_uri", _trial_store)


def hook_registry_uri(module: Any) -> None:
    """Makes the trial's store the model registry too."""
    if STORE:
        wrap(module, "_resolve_registry_uri", _trial_store)


def hook_file_store(module: Any) -> None:
    """Creates an experiment that the script knows by its id on the server, since the trial's store starts empty."""

    def get_experiment(original: Callable[..., Any], store: Any, experiment_id: Any) -> Any:
        if experiment_id is not None and not store._has_experiment(str(experiment_id)):
            store._create_experiment_with_id(f"experiment {experiment_id}", str(experiment_id), None, None)
        return original(store, experiment_id)

    if STORE:
        wrap(module.FileStore, "get_experiment", get_experiment)


def expect_any_experiment(client_class: type) -> None:
    """Creates an experiment that the script looks up by its name."""

    def get_experiment_by_name(original: Callable[..., Any], client: Any, name: str) -> Any:
        return original(client, name) or client.get_experiment(client.create_experiment(name))

    if STORE:
        wrap(client_class, "get_experiment_by_name", get_experiment_by_name)
