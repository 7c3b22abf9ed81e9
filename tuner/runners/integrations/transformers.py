"""Reports from a Hugging Face `Trainer`, and resumes it."""

from __future__ import annotations

import copy
import functools
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from accelerate.utils import broadcast_object_list, extract_model_from_parallel, wait_for_everyone
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length
from transformers.utils import SAFE_WEIGHTS_NAME

from tuner.runners.calls import is_in_trial, is_score, report_from_callback, resumer, start_training
from tuner.runners.integrations.plain_attributes import PlainAttributes
from tuner.runners.reports.metrics import numbers_among
from tuner.runners.resume.framework import FrameworkTraining
from tuner.runners.resume.generators import find_generators, set_states, states_of
from tuner.runners.resume.marks import dividing_time
from tuner.runners.resume.resuming import Training
from tuner.runners.resume.state import NOT_EXACT, ResumeState

EARLIER_BEST = "earlier-best"  # the folder, in a checkpoint, of the model that the trainer would go back to
_ONLY_FOR_TRAINING = shutil.ignore_patterns("optimizer.*", "scheduler.*", "scaler.*", "rng_state*", EARLIER_BEST)


def _checkpoint_folder(args: TrainingArguments, step: int) -> str:
    return os.path.join(str(args.output_dir), f"{PREFIX_CHECKPOINT_DIR}-{step}")


def _makes_random_batches(args: TrainingArguments, loader: Any) -> bool:
    """Returns whether making a batch draws random numbers, as masking tokens does. It makes one to see."""
    if getattr(args, "train_sampling_strategy", None) == "group_by_length" or getattr(args, "group_by_length", False):
        return True
    dataset = getattr(loader, "dataset", None)
    if isinstance(dataset, IterableDataset) or not dataset or not getattr(loader, "collate_fn", None):
        return False  # reading a stream might use it up
    generators = find_generators({"dataset": dataset, "collator": loader.collate_fn})
    before = states_of(generators)
    examples = [dataset[index] for index in range(min(len(dataset), args.per_device_train_batch_size))]
    loader.collate_fn(examples)
    has_drawn = states_of(generators) != before
    set_states(generators, before)
    return has_drawn


def _save_model(model: Any, processor: Any, folder: str) -> None:
    """Saves a model as its trainer would."""
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    os.makedirs(folder, exist_ok=True)
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(folder)
    else:
        safetensors.torch.save_model(model, os.path.join(folder, SAFE_WEIGHTS_NAME), metadata={"format": "pt"})
    if processor is not None:
        processor.save_pretrained(folder)


def _drop_hub_token(args: TrainingArguments, folder: str) -> None:
    """The trainer pickles its arguments into each checkpoint."""
    file = Path(folder, "training_args.bin")
    if args.hub_token and file.exists():
        public = copy.copy(args)
        public.hub_token = None
        torch.save(public, file)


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
        self._trainer = trainer
        self._training: Training | None = None  # from the call of `train` to its end
        self._is_training = False
        self._awaits_a_score = False  # training has started, and has not given the objective yet
        self._first_step = 0
        self._own_arguments: dict[str, Any] = {}  # the user's values of those that are changed during training
        self._pending: dict[str, float] = {}  # metrics that wait for their checkpoint
        self._saved: tuple[str, ResumeState] | None = None  # a checkpoint to which other callbacks may still add
        self._last_folder: str | None = None  # of the model that training has left
        self._attributes: PlainAttributes | None = None
        self._has_random_batches = False
        if trainer and checkpoints and not trainer.args.save_only_model:
            self._resume_on_train(trainer)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        self._is_training = is_in_trial()
        if not self._is_training:
            return
        if self._training:
            self._has_random_batches = _makes_random_batches(args, given.get("train_dataloader"))
        self._training = self._training or start_training(resumes=False)
        self._attributes = None
        self._last_folder = None
        self._first_step = state.global_step
        self._awaits_a_score = not self._training.checkpoint and not resumer().is_catching_up
        self._own_arguments = {"output_dir": args.output_dir, "eval_on_start": args.eval_on_start}
        scratch = tempfile.mkdtemp(prefix="tuner-transformers-")
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)  # the script may load its best from there
        args.output_dir = broadcast_object_list([scratch])[0]  # all ranks save into the first one's
        if self._training.checkpoint:
            args.eval_on_start = False  # early stopping would count it
            self._restore_best_model(args, state, self._training.checkpoint)
        else:
            resumer().lineage.on_start(given["model"])

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        self._note_attributes(args, state, given)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        metrics = {"global_step": state.global_step} | numbers_among({"epoch": state.epoch} | given["metrics"])
        if self._is_training and state.global_step > self._first_step:
            self._pending |= metrics  # each of several evaluation sets has a call of its own
            control.should_save |= self._saves and is_score(metrics)
        elif not self._is_training and self._awaits_a_score:
            self._pending |= metrics
            if is_score(metrics):
                self._report_with_model(args, state, given)

    def on_predict(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: Any, **given: Any
    ) -> None:
        if not self._is_training:
            self.on_evaluate(args, state, control, metrics=metrics, **given)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        if self._is_training:
            resumer().lineage.on_weights(given["model"])
            self._saved = _checkpoint_folder(args, state.global_step), self._resume_state(args, state, control, given)

    # A checkpoint is reported at the next hook, by when the callbacks after this one have added their files to it.
    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._saved:
            self._report_in_training(args, state)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._report_in_training(args, state)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        if not self._is_training:
            return
        self._note_attributes(args, state, given)  # a resume may have had no epoch left
        self._report_in_training(args, state)
        self._last_folder = _checkpoint_folder(args, state.global_step)
        if args.load_best_model_at_end and state.best_model_checkpoint:
            self._last_folder = state.best_model_checkpoint
        resumer().lineage.on_weights(given["model"])
        self._is_training = False
        self._training = None
        vars(args).update(self._own_arguments)
        if self._saves and self._awaits_a_score and args.world_size == 1:
            resumer().save_unscored_model = lambda folder: self._save_as_it_is(args, state, given, str(folder))

    def _resume_on_train(self, trainer: Trainer) -> None:
        """Makes `trainer.train` resume a paused trial. It loads its checkpoint before it calls any callback."""
        train = trainer.train

        @functools.wraps(train)
        def resuming_train(resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
            if is_in_trial():
                self._training = start_training(resumes=True)
                if self._training.checkpoint:
                    resume_from_checkpoint = str(self._training.checkpoint)
            return train(resume_from_checkpoint, *arguments, **options)

        vars(trainer)["train"] = resuming_train

    def _restore_best_model(self, args: TrainingArguments, state: TrainerState, checkpoint: Path) -> None:
        """Puts the trainer's best model where it looks for it. It was in the folder of an earlier attempt."""
        state.best_model_checkpoint = None
        best = checkpoint if state.best_global_step == state.global_step else checkpoint / EARLIER_BEST
        if state.best_global_step and best.is_dir():
            state.best_model_checkpoint = _checkpoint_folder(args, state.best_global_step)
            if state.is_world_process_zero:
                shutil.copytree(best, state.best_model_checkpoint, ignore=_ONLY_FOR_TRAINING)
            wait_for_everyone()

    def _callbacks(self) -> dict[str, Any]:
        """Returns the callbacks whose attributes steer training: the user's own, and early stopping."""
        callbacks = self._trainer.callback_handler.callbacks if self._trainer else []
        by_name: dict[str, Any] = {}
        for callback in callbacks:
            is_library = type(callback).__module__.partition(".")[0] in ("transformers", "tuner")
            if not is_library or isinstance(callback, ExportableState):
                namesakes = sum(name.split()[0] == type(callback).__name__ for name in by_name)
                by_name[f"{type(callback).__name__} {namesakes}"] = callback
        return by_name

    def _generators(self, given: dict[str, Any]) -> dict[str, Any]:
        roots = {name: given.get(name) for name in ("model", "train_dataloader")}
        return find_generators(roots | self._callbacks())

    def _note_attributes(self, args: TrainingArguments, state: TrainerState, given: dict[str, Any]) -> None:
        """Notes what every callback has set up for training, and on a resume restores what training has changed."""
        if not self._training or self._attributes or not self._saves:
            return
        self._attributes = PlainAttributes(given["model"], self._callbacks())
        saved = self._training.state
        if "attributes" in saved:
            self._attributes.load_state_dict(saved["attributes"])
            if state.is_world_process_zero:
                set_states(self._generators(given), saved["generators"])
        resumer().on_ready(self._as_training(args, state, given))

    def _as_training(self, args: TrainingArguments, state: TrainerState, given: dict[str, Any]) -> FrameworkTraining:
        optimizer = given["optimizer"]
        loader = given["train_dataloader"]
        parts = self._callbacks() | {
            "model": given["model"],
            "optimizer": getattr(optimizer, "optimizer", optimizer),  # without Accelerate's wrapper
            "scheduler": given["lr_scheduler"],
            "dataset": getattr(loader, "dataset", None),
            "collator": getattr(loader, "collate_fn", None),
        }
        batches = len(loader) if has_length(loader) else None
        pace = [batches, args.train_batch_size, args.gradient_accumulation_steps, state.max_steps]
        return FrameworkTraining(self._trainer or self, parts, pace)

    def _resume_state(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, given: dict[str, Any]
    ) -> ResumeState:
        if not self._training or not self._attributes:
            return NOT_EXACT
        in_epoch = not float(state.epoch or 0).is_integer()
        # The trainer would draw the next batches before it restores its generators, and could not restore a worker's.
        has_lasting_workers = args.dataloader_num_workers and args.dataloader_persistent_workers
        loses_batches = self._has_random_batches and (in_epoch or has_lasting_workers)
        # It would also train at least one more step, unless no epoch is left.
        trains_on = control.should_training_stop and (in_epoch or state.global_step < state.max_steps)
        if loses_batches or trains_on or (in_epoch and args.ignore_data_skip):
            return NOT_EXACT
        return {
            "training": self._training.number,
            "time": dividing_time(),
            "is_last": control.should_training_stop,
            "attributes": self._attributes.state_dict(),
            "generators": states_of(self._generators(given)),
        }

    def _report_in_training(self, args: TrainingArguments, state: TrainerState) -> None:
        if not self._saved:
            self._report(state)  # an evaluation that no save has followed
            return
        folder, resume_state = self._saved
        self._saved = None
        wait_for_everyone()
        best = state.best_model_checkpoint
        if state.is_world_process_zero:
            _drop_hub_token(args, folder)
            if self._pending and best and best != folder and os.path.isdir(best):
                shutil.copytree(best, Path(folder, EARLIER_BEST), ignore=_ONLY_FOR_TRAINING, copy_function=os.link)
        self._report(state, folder if self._saves else None, resume_state)
        if state.is_world_process_zero:
            shutil.rmtree(Path(folder, EARLIER_BEST), ignore_errors=True)
            for entry in os.scandir(args.output_dir):
                if entry.name.startswith(PREFIX_CHECKPOINT_DIR) and entry.path not in (best, folder):
                    shutil.rmtree(entry, ignore_errors=True)

    def _report_with_model(self, args: TrainingArguments, state: TrainerState, given: dict[str, Any]) -> None:
        """Reports an evaluation after training, with the model as it is now, among the files of its checkpoint."""
        folder = self._last_folder
        if not self._saves or not folder:
            self._report(state)
            return
        self._save_as_it_is(args, state, given, folder)
        self._report(state, folder, NOT_EXACT)

    def _save_as_it_is(self, args: TrainingArguments, state: TrainerState, given: dict[str, Any], folder: str) -> None:
        if self._trainer:
            self._trainer.save_model(folder, _internal_call=True)  # which does not push it to the Hub
        elif state.is_world_process_zero:
            _save_model(given["model"], given.get("processing_class"), folder)
        if state.is_world_process_zero:
            _drop_hub_token(args, folder)

    def _report(
        self, state: TrainerState, checkpoint: str | None = None, resume_state: ResumeState | None = None
    ) -> None:
        metrics = self._pending
        self._pending = {}
        if not metrics or not is_score(metrics):
            return
        self._awaits_a_score = False
        if state.is_world_process_zero:
            report_from_callback(metrics, checkpoint, resume_state)
