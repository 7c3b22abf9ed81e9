"""Reports from a Hugging Face `Trainer`, and resumes it."""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
import weakref
from typing import Any

from accelerate.utils import broadcast_object_list, wait_for_everyone
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from tuner.runners.calls import get_checkpoint, is_in_trial, is_score, report
from tuner.runners.metrics import numbers_among


def _resume_on_train(trainer: Trainer) -> None:
    """Makes `trainer.train` resume a paused trial. It loads its checkpoint before it calls any callback."""
    train = trainer.train

    @functools.wraps(train)
    def resuming_train(resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        if folder := get_checkpoint():
            resume_from_checkpoint = str(folder)
        return train(resume_from_checkpoint, *arguments, **options)

    vars(trainer)["train"] = resuming_train


class TunerCallback(TrainerCallback):
    """Reports each evaluation during training, with a checkpoint. Outside a search, it does nothing.

    An evaluation without the objective is not reported. If training never gives the objective, the first `evaluate`
    or `predict` afterwards that does gives the score.

    While a trial trains, its `output_dir` is a temporary folder, so that trials do not overwrite each other.

    Args:
        trainer: The trainer to resume after a pause. Without it, trials are pruned and never paused.
        checkpoints: Whether each report has a checkpoint. Without them, too, trials are never paused.

    Example:
        >>> trainer.add_callback(TunerCallback(trainer))
        >>> trainer.train()
    """

    def __init__(self, trainer: Trainer | None = None, *, checkpoints: bool = True) -> None:
        self._saves = checkpoints
        self._is_training = False
        self._awaits_a_score = False  # training has started, and has not given the objective yet
        self._first_step = 0
        self._output_dir: str | None = None  # the user's own
        self._pending: dict[str, float] = {}  # metrics that wait for their checkpoint
        if trainer and checkpoints and not trainer.args.save_only_model:
            _resume_on_train(trainer)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._is_training = is_in_trial()
        if not self._is_training:
            return
        self._first_step = state.global_step
        self._awaits_a_score = args.eval_strategy == "no" or state.global_step == 0
        self._output_dir = args.output_dir
        scratch = tempfile.mkdtemp(prefix="tuner-transformers-")
        self._remove_scratch = weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        args.output_dir = broadcast_object_list([scratch])[0]  # all ranks save into the first one's
        if state.best_model_checkpoint and not os.path.isdir(state.best_model_checkpoint):
            state.best_model_checkpoint = None  # it was in the folder of an earlier attempt

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        metrics = {"global_step": state.global_step} | numbers_among({"epoch": state.epoch} | given["metrics"])
        if self._is_training and state.global_step > self._first_step:
            self._pending |= metrics  # each of several evaluation sets has a call of its own
            control.should_save |= self._saves and is_score(metrics)
        elif not self._is_training and self._awaits_a_score:
            self._pending |= metrics
            if is_score(metrics):
                self._report(state)

    def on_predict(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: Any, **_: Any
    ) -> None:
        if not self._is_training:
            self.on_evaluate(args, state, control, metrics=metrics)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if not self._is_training:
            return
        folder = os.path.join(str(args.output_dir), f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        wait_for_everyone()
        self._report(state, folder if self._saves else None)
        if state.is_world_process_zero:
            for entry in os.scandir(args.output_dir):
                if entry.name.startswith(PREFIX_CHECKPOINT_DIR) and entry.path != state.best_model_checkpoint:
                    shutil.rmtree(entry, ignore_errors=True)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._report(state)  # an evaluation that no save has followed

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if not self._is_training:
            return
        self._is_training = False
        args.output_dir = self._output_dir
        self._remove_scratch()
        self._report(state)

    def _report(self, state: TrainerState, checkpoint: str | None = None) -> None:
        metrics = self._pending
        self._pending = {}
        if not metrics or not is_score(metrics):
            return
        self._awaits_a_score = False
        if state.is_world_process_zero:
            report(metrics, checkpoint)
