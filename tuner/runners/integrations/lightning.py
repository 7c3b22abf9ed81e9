"""Reports from a Lightning `Trainer`, and resumes it."""

from __future__ import annotations

import copy
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner.runners.calls import get_checkpoint, is_in_trial, is_score, report
from tuner.runners.metrics import numbers_among


def _uses_older_name() -> bool:
    """Lightning is published under two names, and a trainer refuses the other's callbacks."""
    if "lightning" in sys.modules:
        return False
    return "pytorch_lightning" in sys.modules or find_spec("lightning") is None


if TYPE_CHECKING or not _uses_older_name():
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    from pytorch_lightning import Callback, LightningModule, Trainer

CHECKPOINT = "checkpoint.ckpt"


def _resume_from(trainer: Trainer, file: Path) -> None:
    """Makes the `fit` that is starting load this checkpoint.

    Lightning chooses its `ckpt_path` before it calls any callback, so only its private connector can still change it.
    """
    connector: Any = trainer._checkpoint_connector
    resume_start = connector.resume_start

    def resume_once(*_: object, **__: object) -> None:
        del connector.resume_start
        resume_start(file, weights_only=False)  # this search wrote it, and it may hold any hyperparameter

    connector.resume_start = resume_once


class TunerCallback(Callback):
    """Reports what the module logs after each validation, with a checkpoint, and resumes a paused trial.

    Without validation, it reports after each epoch. It reports only when the objective has been logged anew. If `fit`
    never logs it, the first `validate` or `test` afterwards that does gives the score. Outside a search, it does
    nothing.

    Args:
        checkpoints: Whether each report has a checkpoint. Without them, trials are pruned and never paused.

    Example:
        >>> trainer = lightning.Trainer(max_epochs=20, callbacks=[TunerCallback()])
        >>> trainer.fit(module, train_loader, valid_loader)
    """

    def __init__(self, *, checkpoints: bool = True) -> None:
        self._saves = checkpoints
        self._is_active = False
        self._is_due = False
        self._awaits_restore = False
        self._awaits_a_score = False  # `fit` has started, and has not given the objective yet
        self._batches_in_epoch = 0
        self._seen: dict[str, Any] = {}  # what the module had logged at the latest evaluation
        self._epoch_end: dict[str, Any] | None = None  # where the loop stood, until that epoch has been reported

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_active = stage == "fit" and trainer.strategy.broadcast(trainer.is_global_zero and is_in_trial())
        self._awaits_a_score |= self._is_active
        if not self._is_active or not self._saves:
            return
        folder = get_checkpoint() if trainer.is_global_zero else None
        if folder := trainer.strategy.broadcast(folder):
            self._awaits_restore = True
            self._awaits_a_score = False
            _resume_from(trainer, folder / CHECKPOINT)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._awaits_restore = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._awaits_restore:
            raise RuntimeError("This version of Lightning did not resume. Use TunerCallback(checkpoints=False).")

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._batches_in_epoch = batch_idx + 1

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_active:
            self._report_if_first(trainer)
        elif not trainer.sanity_checking:
            self._is_due = True
            if not trainer.is_last_batch:
                epoch = trainer.current_epoch + self._batches_in_epoch / trainer.num_training_batches
                self._is_due = not self._report(trainer, epoch)  # the objective may yet come at the epoch's end

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report_if_first(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_due |= not trainer.enable_validation
        if self._is_due and self._is_active:
            self._epoch_end = {"epoch": trainer.current_epoch, "loop": copy.deepcopy(trainer.fit_loop.state_dict())}

    # An epoch is reported as the next one starts. Only then have the module's hooks, early stopping and the
    # schedulers that watch a metric all had their turn, so that the checkpoint holds what they did.
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report_if_due(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report_if_due(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Lightning would skip an epoch if it resumed from the start of one, so the loop is saved as it ended the last.
        if self._epoch_end and "loops" in checkpoint:
            checkpoint["epoch"] = self._epoch_end["epoch"]
            checkpoint["loops"]["fit_loop"] = self._epoch_end["loop"]

    def _report_if_due(self, trainer: Trainer) -> None:
        is_due = self._is_due and self._is_active
        self._is_due = False
        if is_due:
            self._report(trainer, trainer.current_epoch)

    def _report_if_first(self, trainer: Trainer) -> None:
        if self._awaits_a_score:
            self._report(trainer, trainer.current_epoch)

    def _newly_logged(self, trainer: Trainer) -> dict[str, float]:
        # Lightning keeps a metric's latest tensor until the module logs it again, which makes a new one.
        logged = dict(trainer.callback_metrics)
        new = {name: value for name, value in logged.items() if value is not self._seen.get(name)}
        self._seen = logged
        return numbers_among(new)

    def _report(self, trainer: Trainer, epoch: float) -> bool:
        """Reports what has been logged since the latest evaluation, and returns whether that had the objective."""
        metrics = {"epoch": epoch, "global_step": trainer.global_step} | self._newly_logged(trainer)
        if not trainer.strategy.broadcast(trainer.is_global_zero and is_score(metrics)):
            self._epoch_end = None
            return False
        self._awaits_a_score = False
        with tempfile.TemporaryDirectory(prefix="tuner-lightning-") as folder:
            checkpoint = None
            if self._saves:
                checkpoint = Path(folder, CHECKPOINT)
                trainer.save_checkpoint(checkpoint, weights_only=False)  # every rank takes part
            self._epoch_end = None
            if trainer.is_global_zero:
                report(metrics, checkpoint)
        return True
