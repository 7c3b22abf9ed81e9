"""The training loop of one task."""

from __future__ import annotations

import inspect
import math
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from tuner.core.progress import Progress
from tuner.core.seeds import derived_seed
from tuner.core.usage import Activity
from tuner.errors import TaskError
from tuner.record.values import copied
from tuner.spec.settings.amounts import Amount
from tuner.training.checkpoint.tensor_files import CHECKPOINT, load_state, save_state
from tuner.training.components import TrainerComponents
from tuner.training.evaluation.metrics import is_torchmetric
from tuner.training.interfaces import Metrics, TrainerCallback, TrainerConfig, TrialFiles
from tuner.training.late_imports import imports_without_draws
from tuner.training.optim.retuning import hyperparameters_of, retuned
from tuner.training.randomness import seed_everything
from tuner.training.ranks import Ranks
from tuner.training.state.modes import wake_pretrained
from tuner.training.task import Task, has_export, overrides

LOG_EVERY = Amount(10, "seconds")  # by default
MAX_IDLE_STEPS = 10_000
# A scheduler that the task's own code is to step must have moved after this many epochs and evaluations.
MIN_EPOCHS_TO_STEP = 3
MIN_EVALUATIONS_TO_STEP = 2


class Trainer:
    """Trains, evaluates, saves and restores one task. It knows nothing of searches or clusters.

    Args:
        task_class: The user's task.
        config: What to train, and how.
        files: The files that the task can reach.
        device: Where to train.
        ranks: The processes that train this task together. Each has a trainer, and makes the same calls on it.
        cache: The values of `trial.cached`, which may outlive this trainer.
        callback: Follows the loop, and may interrupt it.

    Example:
        .. code-block:: python

            trainer = Trainer(Classifier, config, files=files, device=torch.device("cpu"))
            trainer.set_up()
            while not trainer.is_finished:
                print(trainer.train_until_evaluation())
                trainer.save(folder)
            trainer.close()
    """

    def __init__(
        self,
        task_class: type[Task],
        config: TrainerConfig,
        *,
        files: TrialFiles,
        device: torch.device,
        ranks: Ranks | None = None,
        cache: dict[Hashable, Any] | None = None,
        callback: TrainerCallback | None = None,
    ) -> None:
        if cache is None:
            cache = {}
        self.config = config
        self.device = device
        self.ranks = ranks or Ranks()
        self.components = TrainerComponents(
            task_class, config, files=files, device=device, ranks=self.ranks, cache=cache
        )
        self.task = self.components.task
        self.divergence: str | None = None  # why the trial has diverged, once it has
        self._callback = callback or TrainerCallback()
        self._after_setup: dict[str, Any] = {}  # what the config has decided, and a checkpoint would overwrite

    @property
    def progress(self) -> Progress:
        """How far training has come."""
        return self.components.counters.progress()

    @property
    def stop_reason(self) -> str | None:
        """What the task has passed to `trial.stop`."""
        return self.components.requests.stop_reason

    @property
    def is_finished(self) -> bool:
        """Whether training has reached its length, has diverged, or was stopped by the task."""
        return bool(self.divergence or self.stop_reason or self.progress.is_complete)

    def set_up(self, *, will_load: bool = False) -> None:
        """Runs the task's `setup`, and notes what it has built.

        Args:
            will_load: Whether saved state is about to be loaded. A warm start is then skipped, as its source may be
                gone.
        """
        components = self.components
        components.warm_starter.is_enabled = not will_load and not self.config.is_loading
        with components.loaders.during("setup"), imports_without_draws(self.config.seed):
            self.task.setup(copied(self.config.config), components.trial)
        components.cache.free_device()
        if self.device.type != "cpu":
            self._move_metrics_to_device()
        components.serializer.mark_setup()
        wake_pretrained(components.registry.submodules, components.registry.optimizers)
        components.modes.keep_frozen_in_eval_mode()
        if self.config.is_loading:
            components.modes.eval()
            return
        if self.ranks.rank:  # the same weights on every rank, but not the same dropout
            seed_everything(derived_seed(self.config.seed, "rank", self.ranks.rank))
        self._find_unscheduled()
        components.optimization.begin_schedules(self.config.loop.accumulate)
        self._after_setup = {
            "hyperparameters": hyperparameters_of(components.registry.optimizers_and_schedulers()),
            "batches_per_epoch": getattr(self.task.train_data, "known_length", None),
        }

    def train_until_evaluation(self) -> Metrics:
        """Trains until an evaluation is due, and evaluates. Call it only while `is_finished` is false.

        Returns:
            The evaluation's results. They are empty if the updates diverged or the callback interrupted first.
        """
        loop = self.config.loop
        tally = self.components.updater.tally
        at = self.progress
        while True:
            before = at
            self.train_step(self._callback.on_step_timed)
            self._check_not_idle()
            at = self.progress
            is_evaluation_due = loop.evaluate_every.is_crossed(before, at) or at.is_complete or bool(self.stop_reason)
            if is_evaluation_due and tally.is_behind:
                at = self._wait_for_updates()
            self._callback.on_step(at)
            self.divergence = tally.divergence(is_over=at.is_complete)
            if self.divergence:
                return {}
            self._log_if_due(before, at, is_evaluation_due)
            self._snapshot_if_due()
            if is_evaluation_due:
                return self._evaluate_and_schedule(at)
            if self._callback.should_interrupt(before, at):
                return {}

    def train_step(self, counted_seconds: Callable[[float], float]) -> None:
        """Runs the task's `train_step` once, and steps the schedulers.

        Args:
            counted_seconds: Takes the time that the step took, and returns how far the trial's clock advances.
        """
        components = self.components
        counters = components.counters
        started = time.perf_counter()
        epochs_before = counters.epochs
        with self.config.usage.during(Activity.UPDATES):
            components.stream.ensure_epoch()
            if components.graph:
                components.graph.run()
            else:
                self.task.train_step(components.trial)
        counters.steps += 1
        counters.seconds += counted_seconds(time.perf_counter() - started)
        components.stepper.step("step")
        for _ in range(counters.epochs - epochs_before):
            components.stepper.step("epoch")

    def evaluate(self, seed: int | None = None) -> Metrics:
        """Evaluates the task without changing its training. A `seed` gives it other random numbers than usual."""
        with self.config.usage.during(Activity.EVALUATION):
            results = self.components.evaluator.run(seed)
        if self.components.graph:
            self.components.graph.review("evaluate")
        return results

    def save(self, folder: Path) -> None:
        """Writes a checkpoint into a folder, which has to exist."""
        state = self.state_dict()
        if self.ranks.rank == 0:
            save_state(state, folder / CHECKPOINT)

    def load(self, folder: Path) -> None:
        """Resumes from the checkpoint in a folder, which may be of another config. Call `set_up` first."""
        self.load_retuned(load_state(folder / CHECKPOINT))

    def load_retuned(self, saved: dict[str, Any]) -> None:
        """Resumes from what `state_dict` gave under another config. The hyperparameters of this one take effect."""
        new = self._after_setup
        old = saved["setup"] or new
        saved["held"] = retuned(saved["held"], old["hyperparameters"], new["hyperparameters"])
        if old["batches_per_epoch"] and new["batches_per_epoch"]:
            for of_rank in saved["ranks"]:
                position = of_rank["feed"]
                position["drawn"] = position["drawn"] * new["batches_per_epoch"] // old["batches_per_epoch"]
        self.load_state_dict(saved)
        self.components.optimization.refresh_schedules()

    def state_dict(self) -> dict[str, Any]:
        """Returns everything that a resume needs. Its tensors are the task's own, and not copies."""
        return {**self.components.training_state.state_dict(), "setup": self._after_setup}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Resumes from what `state_dict` gave."""
        self._drop_graph()
        self.components.training_state.load_state_dict(saved)

    def weights(self) -> dict[str, Any]:
        """Returns the model as an evaluation sees it, without what only training needs."""
        total_steps = None
        with suppress(TaskError):
            total_steps = self.components.total_steps()
        return {**self.components.weights.state_dict(), "total_steps": total_steps, "has_export": has_export(self.task)}

    def load_weights(self, saved: dict[str, Any], at: Progress | None = None) -> None:
        """Makes the task the model that `weights` gave. With `at`, the counters show where it was saved."""
        self._drop_graph()
        self.components.weights.load_state_dict(saved)
        if at:
            self.components.counters.rewind_to(at)

    def close(self) -> None:
        """Stops the loaders' worker processes, and lets go of a captured update."""
        self._drop_graph()
        self.components.stream.close()
        self.components.loaders.close()

    def _drop_graph(self) -> None:
        if self.components.graph:
            self.components.graph.drop()

    def _wait_for_updates(self) -> Progress:
        """Lets the device finish, and counts the time as training. Returns the position afterwards."""
        started = time.perf_counter()
        with self.config.usage.during(Activity.UPDATES):
            self.components.updater.tally.settle()
        self.components.counters.seconds += self._callback.on_step_timed(time.perf_counter() - started)
        return self.progress

    def _move_metrics_to_device(self) -> None:
        """Moves torchmetrics objects, which few people think of as modules that need `trial.prepare`."""
        self.components.registry.discover()
        for module in self.components.registry.submodules:
            if is_torchmetric(module):
                module.to(self.device)

    def _find_unscheduled(self) -> None:
        task_class = type(self.task)
        own_classes = [base for base in task_class.__mro__ if base not in Task.__mro__]
        module = inspect.getmodule(task_class) or task_class
        self.components.stepper.find_unscheduled(self.components.registry, [*own_classes, module])
        if not any(overrides(self.task, method) for method in ("train_step", "start_epoch", "evaluate")):
            self.components.stepper.check_all_stepped()  # the task has no code that could step one later

    def _check_not_idle(self) -> None:
        counters = self.components.counters
        unit = self.config.loop.length.unit
        if counters.examples or unit not in ("epochs", "examples"):
            return
        if not self.components.stream.has_data or counters.steps > MAX_IDLE_STEPS:
            raise TaskError(
                f"loop.length is in {unit}, but train_step draws no batches, so it would never end. "
                "Set self.train_data and call trial.update or trial.next_batches, or give the length in steps."
            )

    def _log_if_due(self, before: Progress, at: Progress, is_evaluation_due: bool) -> None:
        log = self.components.log
        if log_every := self.config.loop.log_every:
            is_due = log_every.is_crossed(before, at)
        else:
            is_due = is_evaluation_due or LOG_EVERY.is_crossed(before, at)
        if is_due or log.has_media:
            # One rank alone may have a figure, and all have to learn of a divergence at the same step.
            if is_due or self.ranks.size == 1:
                self.components.updater.tally.settle()
            self._callback.on_log(log.take_entry(at, self.components.updater.numbers_to_log()))

    def _snapshot_if_due(self) -> None:
        components = self.components
        if components.requests.wants_snapshot:
            components.requests.wants_snapshot = False
            components.counters.snapshots += 1
            self._callback.on_snapshot(components.counters.snapshots)

    def _evaluate_and_schedule(self, at: Progress) -> Metrics:
        components = self.components
        counters = components.counters
        results = self.evaluate()
        score = self._callback.on_evaluation(results, components.evaluator.score_of(results), at)
        counters.evaluations += 1
        if not math.isfinite(score) and self.config.objective.on_nan == "diverge":
            self.divergence = f"{self.config.objective.metric} was {score}"
            return results
        components.stepper.after_evaluation(score, counters.evaluations)
        has_had_time = counters.epochs >= MIN_EPOCHS_TO_STEP and counters.evaluations >= MIN_EVALUATIONS_TO_STEP
        if at.is_complete or has_had_time:
            components.stepper.check_all_stepped(is_over=at.is_complete)
        return results
