"""Hears what a Lightning module logs, through a callback that a trainer has only while it runs."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Callable
from importlib import import_module
from typing import Any

from tuner_connection import LIGHTNING, send

from .cells import numbers_in
from .wrapping import wrap


class _Listener:
    """Sends the metrics that are new after each validation and each epoch.

    Args:
        package: The name under which the script imported Lightning.
        stage: The trainer's method that is running.
        fit: The id of the training that the metrics belong to, if there has been one.
    """

    def __init__(self, package: str, stage: str, fit: str | None) -> None:
        self._package = package
        self._stage = stage
        self._fit = fit
        self._due_epoch: int | None = None
        self._sent: dict[str, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:  # `ddp_spawn` pickles the trainer
        return _callback, (self._package, self._stage, self._fit)

    def on_validation_end(self, trainer: Any, *_: Any) -> None:
        if self._stage != "fit":
            self._send_new(trainer, trainer.current_epoch)
        elif not trainer.sanity_checking:
            self._due_epoch = trainer.current_epoch

    def on_test_end(self, trainer: Any, *_: Any) -> None:
        self._send_new(trainer, trainer.current_epoch)

    def on_train_epoch_end(self, trainer: Any, *_: Any) -> None:
        self._due_epoch = trainer.current_epoch

    # Metrics are sent as training goes on. By then the module's own hooks have logged, and the checkpoint is saved.
    def _send_if_due(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._due_epoch is not None:
            self._send_new(trainer, self._due_epoch)
            self._due_epoch = None

    on_train_batch_start = on_train_epoch_start = on_train_end = _send_if_due

    def _send_new(self, trainer: Any, epoch: int) -> None:
        # Lightning keeps a metric's tensor until it is logged again, so even an equal value is a new object.
        current = dict(trainer.callback_metrics)
        metrics = numbers_in({name: value for name, value in current.items() if value is not self._sent.get(name)})
        self._sent = current
        if not metrics:
            return
        metrics.setdefault("epoch", epoch)
        context = "" if self._stage == "fit" else self._stage
        send(LIGHTNING, metrics, context=context, run=("fit", self._fit) if self._fit else None)


@functools.lru_cache(maxsize=None)  # noqa: UP033  (`cache` needs Python 3.9)
def _callback_class(package: str) -> type:
    """Lightning is published under two names, and a trainer refuses the other's callbacks."""
    return type("TunerListener", (_Listener, import_module(package).Callback), {})


def _callback(package: str, stage: str, fit: str | None) -> Any:
    return _callback_class(package)(package, stage, fit)


def hook_trainer(module: Any) -> None:
    """Makes `fit`, `validate` and `test` run with the callback."""
    package = module.__name__.rsplit(".", 2)[0]
    latest_fit = None

    def run_stage(stage: str, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal latest_fit
        # A trainer that is given more epochs goes on with its curve.
        if stage == "fit" and not (latest_fit and trainer.global_step):
            latest_fit = uuid.uuid4().hex
        send(LIGHTNING)
        trainer.callbacks.append(_callback(package, stage, latest_fit))
        try:
            return original(trainer, *args, **kwargs)
        finally:
            trainer.callbacks[:] = [callback for callback in trainer.callbacks if not isinstance(callback, _Listener)]

    for stage in ("fit", "validate", "test"):
        wrap(module.Trainer, stage, functools.partial(run_stage, stage))
