"""Hears the metrics that a script logs to MLflow.

Every way to log a metric ends in `MlflowClient`.
"""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from tuner_connection import MLFLOW, send

from .cells import as_number, numbers_in
from .mlflow_store import hook_module
from .wrapping import by_name, call_after, wrap

_has_step = ContextVar("has_step", default=True)
_is_nested: dict[str, bool] = {}  # by run id
_latest_times: dict[tuple[str, str], int] = {}  # by run id and metric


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
    hook_module(module)


def hook_fluent(module: Any) -> None:
    """Watches the steps of `mlflow.log_metric` and `mlflow.log_metrics`."""
    wrap(module, "log_metric", _note_step)
    wrap(module, "log_metrics", _note_step)
