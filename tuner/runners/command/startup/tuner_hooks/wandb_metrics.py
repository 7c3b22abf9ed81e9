"""Hears what a script logs to W&B.

Offline, W&B offers no public way to hear a metric as it is logged, so private methods of its `Run` are wrapped.
"""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tuner_connection import METRIC_VARIABLE, WANDB_DIR_VARIABLE, WANDB_LOG, WANDB_RUN_VARIABLE, WANDB_SUMMARY, send

from .cells import as_number, numbers_in, phase_words
from .wrapping import call_after, wrap


class _History:
    """Sends the rows of one W&B run, each with its step."""

    def __init__(self, run: Any) -> None:
        self._is_part = WANDB_RUN_VARIABLE in os.environ and not run.sweep_id
        kind = f"{run.job_type or 'separate'} run" if self._is_part else "run"
        # All runs of a trial have one id. Their starts tell them apart, and stay the same in a process that attaches.
        self._run = (kind, f"{run.id} {getattr(run.settings, 'x_start_time', id(run))}")
        self._row: dict[str, float] = {}
        self._phases: dict[str, str] = {}  # what the open row's cells say of its phase
        self._latest: dict[str, float] = {}
        self.step_metrics: dict[str, str] = {}  # by the name or the glob of `define_metric`
        atexit.register(self.commit)

    def log(self, data: Any, step: Any = None, commit: bool | None = None) -> None:
        """Takes a call of `wandb.log`. One that leaves its row open waits for the rest, which may hold its step."""
        metrics = numbers_in(data)
        labels = {key: phase_words(str(key), value) for key, value in data.items()}
        phases = {key: words for key, words in labels.items() if words}
        if metrics.keys() & self._row.keys() or phases.keys() & self._phases.keys():
            self.commit()
        self._phases.update(phases)
        self._row.update(metrics)
        if commit is not False or step is not None:
            self.commit(as_number(step))

    def commit(self, step: float | None = None) -> None:
        """Sends the open row."""
        row, self._row = self._row, {}
        phases, self._phases = self._phases, {}
        self._latest.update(row)
        objective = os.environ.get(METRIC_VARIABLE, "")
        names = [objective] if objective in row else row
        step_metric = next(filter(None, map(self._step_metric, names)), "")
        self.send(WANDB_LOG, row, self._latest.get(step_metric, step), " ".join(phases.values()))

    def send(self, source: str, metrics: dict[str, float], step: float | None = None, context: str = "") -> None:
        """Sends metrics as this run's."""
        send(source, metrics, step, context, self._is_part, self._run)

    def _step_metric(self, name: str) -> str | None:
        if name in self.step_metrics:
            return self.step_metrics[name]
        globs = [glob for glob in self.step_metrics if fnmatchcase(name, glob)]
        return self.step_metrics[max(globs, key=len)] if globs else None


_histories: dict[object, _History] = {}


def history_of(run: Any) -> _History:
    """Returns the history of a run."""
    if run not in _histories:
        _histories[run] = _History(run)
    return _histories[run]


def _hear_log(run: Any, data: Any, step: Any = None, commit: bool | None = None) -> None:
    history_of(run).log(data, step, commit)


def _hear_summary(run: Any, record: Any) -> None:
    history_of(run).send(WANDB_SUMMARY, numbers_in({".".join(item.key): item.value for item in record.update}))


def _define_metric(original: Callable[..., Any], run: Any, *args: Any, **kwargs: Any) -> Any:
    metric = original(run, *args, **kwargs)
    if metric.step_metric:
        history_of(run).step_metrics[metric.name] = metric.step_metric
    return metric


def _finish(original: Callable[..., Any], run: Any, *args: Any, **kwargs: Any) -> Any:
    history_of(run).commit()
    return original(run, *args, **kwargs)


def listen_to(run_class: type) -> None:
    """Listens to W&B's `Run`."""
    call_after(run_class, "_log", _hear_log)
    call_after(run_class, "_summary_update_callback", _hear_summary)
    wrap(run_class, "define_metric", _define_metric)
    wrap(run_class, "_finish", _finish)


def _is_read_by_worker(folder: Path) -> bool:
    own_folders = [Path(os.environ[name]).resolve() for name in (WANDB_DIR_VARIABLE, "PWD") if name in os.environ]
    return any(own in (folder, *folder.parents) for own in own_folders)


def _hear_event(writer: Any, event: Any) -> None:
    wandb: Any = sys.modules.get("wandb")
    if not getattr(wandb, "run", None) or not wandb.patched["tensorboard"]:
        return
    folder = Path(writer.get_logdir()).resolve()
    if _is_read_by_worker(folder):
        return
    metrics = {}
    for value in event.summary.value:
        if value.HasField("simple_value"):
            metrics[value.tag] = value.simple_value
        elif value.metadata.plugin_data.plugin_name == "scalars":
            for number in (*value.tensor.float_val, *value.tensor.double_val):
                metrics[value.tag] = number
    history_of(wandb.run).send(WANDB_LOG, metrics, event.step, context=folder.name)


def hook_writer(module: Any) -> None:
    """Listens to the `EventFileWriter` of TensorBoard or tensorboardX."""
    call_after(module.EventFileWriter, "add_event", _hear_event)
