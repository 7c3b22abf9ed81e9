"""Reports from a Lightning `Trainer`, and resumes it."""

from __future__ import annotations

import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed

from tuner.runners.calls import is_in_trial, is_score, report_from_callback, resumer, start_training
from tuner.runners.integrations.lightning_best import CHECKPOINT, best_models, restore_best_models, save_best_models
from tuner.runners.integrations.lightning_position import FitPosition
from tuner.runners.reports.metrics import numbers_among
from tuner.runners.resume.marks import dividing_time
from tuner.runners.resume.resuming import Training
from tuner.runners.resume.state import NOT_EXACT
from tuner.secrets.placeholders import active, map_texts


def _uses_older_name() -> bool:
    """Lightning is published under two names, and a trainer refuses the other's callbacks."""
    if "lightning" in sys.modules:
        return False
    return "pytorch_lightning" in sys.modules or find_spec("lightning") is None


if TYPE_CHECKING or not _uses_older_name():
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    from pytorch_lightning import Callback, LightningModule, Trainer

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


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


def _from_all_ranks(trainer: Trainer, value: Any) -> list[Any]:
    values = [value] * trainer.world_size
    if trainer.world_size > 1:
        torch.distributed.all_gather_object(values, value)
    return values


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
        self._training = Training(0, None, {})
        self._position: FitPosition | None = None  # during a `fit` that reports
        self._is_due = False
        self._validated_at: float | None = None  # the epoch of a validation within an epoch, until it is looked at
        self._awaits_restore = False
        self._awaits_a_score = False  # `fit` has started, and has not given the objective yet
        self._is_saving = False
        self._batches_in_epoch = 0
        self._seen: dict[str, Any] = {}  # what the module had logged at the latest evaluation
        self._best_before_batch: list[tuple[str, Any]] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.teardown(trainer, pl_module, stage)
        if stage != "fit" or not trainer.strategy.broadcast(trainer.is_global_zero and is_in_trial()):
            return
        training = start_training(resumes=self._saves) if trainer.is_global_zero else self._training
        self._training, is_catching_up = trainer.strategy.broadcast((training, resumer().is_catching_up))
        folder = self._training.checkpoint
        self._awaits_a_score = not is_catching_up and not folder
        self._awaits_restore = folder is not None
        if folder:
            _resume_from(trainer, folder / CHECKPOINT)
        positions = self._training.state.get("positions")
        saved = positions[trainer.global_rank % len(positions)] if positions else None
        on_rest = partial(self._report_if_due, trainer, is_catching_up)
        self._position = FitPosition(trainer, saved, on_rest, is_saved=self._saves)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._position:
            self._position.close()
        self._position = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        for key in checkpoint.keys() & _HYPERPARAMETERS if self._is_saving else ():
            checkpoint[key] = map_texts(checkpoint[key], active().hide)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._awaits_restore and (folder := self._training.checkpoint):
            if trainer.is_global_zero:
                restore_best_models(trainer, checkpoint, self._training.state.get("best_models", {}), folder)
            checkpoint["callbacks"] = trainer.strategy.broadcast(checkpoint.get("callbacks", {}))
        self._awaits_restore = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._awaits_restore:
            raise RuntimeError("This version of Lightning did not resume. Use TunerCallback(checkpoints=False).")
        if self._position and not self._training.checkpoint:
            resumer().lineage.on_start(pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._position:
            resumer().lineage.on_weights(pl_module)
            if self._saves and self._awaits_a_score and trainer.world_size == 1:
                resumer().save_unscored_model = partial(self._save_model, trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._position:
            self._position.on_batch_fetched()
            self._batches_in_epoch = batch_idx + 1
            self._best_before_batch = best_models(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._position:
            self._report_if_first(trainer)
        elif not trainer.sanity_checking:
            self._is_due = True
            if not trainer.is_last_batch:
                self._validated_at = trainer.current_epoch + self._batches_in_epoch / trainer.num_training_batches

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report_if_first(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_due |= self._position is not None and not trainer.enable_validation

    def _report_if_due(self, trainer: Trainer, is_catching_up: bool, in_epoch: bool) -> None:
        """Reports just before training goes on.

        Only then have the module's hooks, early stopping, Lightning's own checkpoints and the schedulers that watch a
        metric all had their turn, so that the checkpoint holds what they did.
        """
        epoch = self._validated_at
        self._validated_at = None
        if not self._is_due or (in_epoch and epoch is None):
            return
        resumer().lineage.on_weights(trainer.lightning_module)
        has_reported = is_catching_up or self._report(trainer, epoch or trainer.current_epoch, in_epoch=in_epoch)
        self._is_due = in_epoch and not has_reported  # the objective may yet come at the epoch's end

    def _report_if_first(self, trainer: Trainer) -> None:
        if self._awaits_a_score:
            self._report(trainer, trainer.current_epoch, in_epoch=False)

    def _newly_logged(self, trainer: Trainer) -> dict[str, float]:
        # Lightning keeps a metric's latest tensor until the module logs it again, which makes a new one.
        logged = dict(trainer.callback_metrics)
        seen = self._seen or (self._position.restored_metrics if self._position else {})
        self._seen = logged
        return numbers_among({name: value for name, value in logged.items() if value is not seen.get(name)})

    def _report(self, trainer: Trainer, epoch: float, *, in_epoch: bool) -> bool:
        """Reports what has been logged since the latest evaluation, and returns whether that had the objective."""
        metrics = {"epoch": epoch, "global_step": trainer.global_step} | self._newly_logged(trainer)
        if not trainer.strategy.broadcast(trainer.is_global_zero and is_score(metrics)):
            return False
        self._awaits_a_score = False
        with tempfile.TemporaryDirectory(prefix="tuner-lightning-") as folder:
            checkpoint = None
            state = None
            if self._saves:
                checkpoint, state = self._save(trainer, Path(folder), in_epoch=in_epoch)
            if trainer.is_global_zero:
                report_from_callback(metrics, checkpoint, state)
        return True

    def _save_model(self, trainer: Trainer, folder: Path) -> None:
        self._is_saving = True
        trainer.save_checkpoint(folder / CHECKPOINT, weights_only=False)
        self._is_saving = False

    def _save(self, trainer: Trainer, folder: Path, *, in_epoch: bool) -> tuple[Path, dict[str, Any]]:
        """Writes a checkpoint, and returns it with what a resume needs besides. Every rank takes part."""
        self._save_model(trainer, folder)
        position = self._position
        if not position or not all(_from_all_ranks(trainer, position.is_exact(in_epoch=in_epoch))):
            return folder / CHECKPOINT, NOT_EXACT
        state = {
            "training": self._training.number,
            "time": dividing_time(),
            "is_last": position.has_ended,
            "positions": _from_all_ranks(trainer, position.state_dict(in_epoch=in_epoch)),
            "best_models": save_best_models(trainer, self._best_before_batch, folder) if trainer.is_global_zero else {},
        }
        has_other_files = len(list(folder.iterdir())) > 1
        return folder if has_other_files else folder / CHECKPOINT, state
