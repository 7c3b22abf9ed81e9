"""What a task sees of the loop."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Subset

from tuner.training.cache import TrialCache
from tuner.training.checkpoint.training_state import ModelWeights
from tuner.training.counters import Counters, Requests
from tuner.training.data.batches import Batches, on_device
from tuner.training.data.factory import LoaderFactory
from tuner.training.data.loader import Loader
from tuner.training.data.splitting import split
from tuner.training.interfaces import Metrics, TrainerConfig, TrialFiles
from tuner.training.intervals import IntervalTriggers
from tuner.training.optim.optimization import Optimization
from tuner.training.precision import ModulePreparer
from tuner.training.ranks import Ranks

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)


class Trial:
    """The tools and counters that the loop offers a task. The loop makes it, and its counters move with training.

    Attributes:
        number: The trial's number in the search.
        seed: The seed of the trial's random generators.
        device: Where the trial trains.
        rank: Which of the trial's processes this is.
        world_size: How many processes the trial has.
        fold: The current fold, under `repeats: {folds: K}`.
        folds: The number of folds, or 1.
        is_final: Whether this is the final evaluation, of the best weights.
        is_loading: Whether `load_best` is calling, so that `setup` may skip its data.
    """

    def __init__(
        self,
        config: TrainerConfig,
        *,
        device: torch.device,
        ranks: Ranks,
        files: TrialFiles,
        counters: Counters,
        requests: Requests,
        triggers: IntervalTriggers,
        cache: TrialCache,
        modules: ModulePreparer,
        loaders: LoaderFactory,
        optimization: Optimization,
        weights: ModelWeights,
        total_steps: Callable[[], int],
        log: Callable[[str, Any], None],
        evaluate_loss: Callable[[Callable[[Any], Any], Any], Metrics],
    ) -> None:
        self.number: int = config.number
        self.seed: int = config.seed
        self.device: torch.device = device
        self.rank: int = ranks.rank
        self.world_size: int = ranks.size
        self.folds: int = config.folds
        self.fold: int = config.fold
        self.is_final = False
        self.is_loading = config.is_loading
        self._ranks = ranks
        self._files = files
        self._counters = counters
        self._requests = requests
        self._triggers = triggers
        self._cache = cache
        self._modules = modules
        self._loaders = loaders
        self._optimization = optimization
        self._weights = weights
        self._total_steps = total_steps
        self._log = log
        self._evaluate_loss = evaluate_loss

    @property
    def folder(self) -> Path:
        """A folder for the task's own files, which are kept with the run."""
        return self._files.folder

    @property
    def steps(self) -> int:
        """The calls of `train_step` so far."""
        return self._counters.steps

    @property
    def examples(self) -> int:
        """The training examples drawn so far, on all ranks."""
        return self._counters.examples

    @property
    def epochs(self) -> int:
        """The whole passes over the training data so far."""
        return self._counters.epochs

    @property
    def progress(self) -> float:
        """The share of `loop.length` that is done, from 0 to 1."""
        return self._counters.progress().fraction

    @property
    def total_steps(self) -> int:
        """The steps in `loop.length`, even if the trial is stopped early. Set `train_data` before reading it."""
        return self._total_steps()

    def prepare(self, module: M, frozen: bool = False) -> M:
        """Moves a module to the device, makes it equal on all ranks, and compiles it if `loop.compile` is set.

        Args:
            module: The module, which keeps its attributes and the names of its parameters.
            frozen: Whether it gets no gradients, and stays in eval mode.

        Example:
            >>> self.model = trial.prepare(nn.Linear(64, 10))
        """
        return self._modules.prepare(module, frozen=frozen)

    def loader(self, data: Any, *arguments: Any, **options: Any) -> Loader:
        """Makes a loader that is seeded, split over the ranks and resumable, and that puts batches on the device.

        Args:
            data: A data set, or a whole `DataLoader`.
            *arguments: As for `DataLoader`.
            **options: As for `DataLoader`. `batch_size` counts the examples of all ranks together.

        Example:
            >>> self.train_data = trial.loader(dataset, batch_size=32, shuffle=True)
        """
        return self._loaders.make(data, *arguments, **options)

    def split(
        self, data: Any, valid: float = 0.1, stratify: Any = None, groups: Any = None
    ) -> tuple[Subset[Any], Subset[Any]]:
        """Splits data into training and validation parts: the current fold, or else one split for all trials.

        Args:
            data: Anything with a length and indices.
            valid: The share to hold out, or a count. With `groups`, it counts groups.
            stratify: A label for each example, whose shares both parts keep.
            groups: A group for each example. No group is in both parts.

        Example:
            >>> train, valid = trial.split(dataset, valid=0.2, stratify=labels)
        """
        return split(data, valid, stratify, groups, self.fold, self.folds)

    def schedule(self, scheduler: T, every: str = "step") -> T:
        """Has the loop step a learning-rate scheduler, and returns the scheduler.

        Args:
            scheduler: Anything with a `step` method. A `ReduceLROnPlateau` gets the objective after each evaluation.
            every: `step`, `epoch` or `evaluation`.

        Example:
            >>> trial.schedule(CosineAnnealingLR(self.optimizer, trial.total_steps))
        """
        self._optimization.add_scheduler(scheduler, every)
        return scheduler

    def optimizers(self, module: nn.Module, block: Mapping[str, Any]) -> list[Optimizer]:
        """Builds optimizers from a block of the config: one for dense parameters, and one for any sparse ones.

        Args:
            module: The module whose parameters are trained.
            block: The optimizer's `name` and options, and optionally `groups`, `freeze`, `sparse`, `schedule` and
                `warm_start`.

        Example:
            >>> self.optimizers = trial.optimizers(self.model, {"name": "AdamW", "lr": 1e-3, "schedule": "cosine"})
        """
        return self._optimization.add_optimizers(module, block)

    def next_batches(self) -> Batches:
        """Draws the `loop.accumulate` batches of one update, for several updates to share.

        Example:
            >>> batches = trial.next_batches()
            >>> trial.update(self.critic_loss, self.critic_optimizer, batches=batches)
        """
        return self._optimization.next_batches()

    def update(
        self,
        loss_fn: Callable[[Any], Any],
        *optimizers: Optimizer | Sequence[Optimizer],
        batches: Sequence[Any] | None = None,
    ) -> dict[str, torch.Tensor]:
        """Makes one whole update, with the accumulation, precision and clipping that `loop` asks for.

        Args:
            loss_fn: Takes a batch, and returns what `Task.loss` does.
            *optimizers: The optimizers to step. By default, all that the task holds.
            batches: The batches to use. By default, the next ones of `train_data`.

        Returns:
            The detached mean of each term that `loss_fn` returned.

        Example:
            >>> terms = trial.update(self.generator_loss, self.generator_optimizer)
        """
        return self._optimization.update(loss_fn, optimizers, batches)

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """Makes a value once on each worker. Later trials get the same object.

        Each trial gets it as it was made. If a trial changes data in it, it is made again for the next.

        Args:
            key: Names the value. Include each setting that it depends on.
            make: Makes the value.

        Example:
            >>> tokens = trial.cached(("tokens", name), lambda: tokenize(corpus, name))
        """
        return self._cache.get(key, make)

    def log(self, name: str, value: Any) -> None:
        """Records a value. In training, numbers are averaged until the log's next entry.

        Args:
            name: The metric's name.
            value: A number, or anything else that `Task.evaluate` may return.

        Example:
            >>> trial.log("temperature", self.temperature)
        """
        self._log(str(name), value)

    def every(self, amount: str) -> bool:
        """Returns whether another such amount has passed since this call was last true.

        It is always true in the final evaluation.

        Args:
            amount: A number of steps, examples, epochs or seconds.

        Example:
            >>> if trial.every("5 epochs"):
            ...     trial.log("samples", tuner.Image(self.sample()))
        """
        return self.is_final or self._triggers.is_due(sys._getframe(1), amount, self._counters.progress())

    def gather(self, value: Any) -> Any:
        """Collects a value from all ranks, each of which has to call this.

        Args:
            value: Tensors are joined along their first dimension, and lists end to end. Anything else gives a list
                with one item for each rank.

        Example:
            >>> predictions = trial.gather(torch.cat(own_predictions))
        """
        parts = [value]
        if self.world_size > 1:
            parts = self._ranks.gather(on_device(value, torch.device("cpu")))
        if isinstance(value, torch.Tensor):
            return torch.cat([torch.atleast_1d(part) for part in parts]).to(value.device)
        if isinstance(value, list):
            return [item for part in parts for item in part]
        return parts

    def stop(self, reason: str) -> None:
        """Ends the trial after this step or evaluation. It counts as completed, and keeps its score.

        Args:
            reason: Why, for the leaderboard.

        Example:
            >>> trial.stop("the discriminator has won")
        """
        self._requests.stop_reason = str(reason) or "the task stopped it"

    def snapshots(self) -> Iterator[int]:
        """Loads each snapshot of a `cosine_restarts` schedule in turn, and at the end what the task held before.

        Yields:
            The index of the snapshot that the task now holds.

        Example:
            >>> ensemble = [self.model(inputs) for _ in trial.snapshots()]
        """
        return self._weights.visit(self._files.read_snapshots())
