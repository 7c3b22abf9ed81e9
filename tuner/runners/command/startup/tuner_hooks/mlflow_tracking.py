"""Hears the metrics that a script logs to MLflow, and keeps its store in the trial's folder, whichever server it names.

Every way to log a metric ends in `MlflowClient`.
"""

from __future__ import annotations

import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from tuner_connection import MLFLOW, MLFLOW_STORE_VARIABLE, send

from .cells import as_number, numbers_in
from .wrapping import by_name, call_after, wrap

_has_step = ContextVar("has_step", default=True)
_is_nested: dict[str, bool] = {}  # by run id
_latest_times: dict[tuple[str, str], int] = {}  # by run id and metric
STORE = os.environ.get(MLFLOW_STORE_VARIABLE)  # None if the user has chosen a store


def _send(client: Any, run_id: str, values: dict[str, Any], step: Any) -> None:
    if run_id not in _is_nested:
        _is_nested[run_id] = "mlflow.parentRunId" in client.get_run(run_id).data.tags
    kind = "nested run" if _is_nested[run_id] else "run"
    step = as_number(step) if _has_step.get() else None
    send(MLFLOW, numbers_in(values), step, is_part=_is_nested[run_id], run=(kind, run_id))


def _hear_metric(
    client: Any, run_id: str, key: str, value: Any, timestamp: Any = None, step: Any = None, *_: Any, **__: Any
) -> None:
    _latest_times[run_id, key] = timestamp or int(time.time() * 1000)
    _send(client, run_id, {key: value}, step)


def _hear_batch(client: Any, run_id: str, metrics: Sequence[Any] = (), *_: Any, **__: Any) -> None:
    """Sends a message for each step of a batch, and another wherever a metric comes again at one step."""
    rows: dict[tuple[int, int], dict[str, Any]] = defaultdict(dict)
    counts: Counter[tuple[int, str]] = Counter()
    for metric in metrics:
        latest = _latest_times.get((run_id, metric.key), -1)
        if getattr(metric, "model_id", None) and metric.timestamp <= latest:
            continue  # `log_model` logs earlier metrics again, to link them to the model
        _latest_times[run_id, metric.key] = max(latest, metric.timestamp)
        counts[metric.step, metric.key] += 1
        rows[metric.step, counts[metric.step, metric.key]][metric.key] = metric.value
    for (step, _count), values in rows.items():
        _send(client, run_id, values, step)


def _note_step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Notes whether the script gave a step, which MLflow turns into 0 before its client sees it."""
    token = _has_step.set(by_name(original, args, kwargs).get("step") is not None)
    try:
        return original(*args, **kwargs)
    finally:
        _has_step.reset(token)


def hook_client(module: Any) -> None:
    """Listens to `MlflowClient`."""
    call_after(module.MlflowClient, "create_run", lambda *_, **__: send(MLFLOW))
    call_after(module.MlflowClient, "log_metric", _hear_metric)
    call_after(module.MlflowClient, "log_batch", _hear_batch)
    expect_any_experiment(module.MlflowClient)


def hook_fluent(module: Any) -> None:
    """Watches the steps of `mlflow.log_metric` and `mlflow.log_metrics`."""
    wrap(module, "log_metric", _note_step)
    wrap(module, "log_metrics", _note_step)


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
