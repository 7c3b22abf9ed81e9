"""The endless stream of training batches, the position in it, and how many steps of it a training takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch.utils.data import DataLoader

from tuner.core.usage import Activity, UsageMeter
from tuner.errors import TaskError
from tuner.spec.settings.amounts import ROUNDING
from tuner.spec.settings.blocks import Loop
from tuner.training.counters import Counters
from tuner.training.data.batches import Batches, Drawn
from tuner.training.data.loader import Loader
from tuner.training.ranks import Ranks


class EpochStarter(Protocol):
    """Does whatever has to happen before an epoch's iterator is made."""

    def start(self) -> None:
        """Prepares a new epoch."""

    def replay(self, state: dict[str, Any]) -> None:
        """Prepares a saved epoch again."""

    def rewind(self, state: dict[str, Any]) -> None:
        """Gives generators and data sets the state that they had when the saved epoch's iterator was made."""

    def state_dict(self) -> dict[str, Any]:
        """Returns what those two need."""


class BatchStream:
    """Draws the batches of one update after another, across epochs, and can resume in mid-epoch.

    Args:
        train_data: Returns the task's `train_data`, which the task may replace at any time.
        size_of: Returns the number of examples in a batch.
        starter: Prepares each epoch.
        counters: The trial's counters, whose examples and epochs this stream advances.
        ranks: The trial's ranks.
        accumulate: The number of batches in one update.
        usage: Times the wait for data.
    """

    def __init__(
        self,
        *,
        train_data: Callable[[], Any],
        size_of: Callable[[Drawn], int],
        starter: EpochStarter,
        counters: Counters,
        ranks: Ranks,
        accumulate: int,
        usage: UsageMeter,
    ) -> None:
        self.repeats_first_batch = False  # for `tuner train --overfit`
        self.repeated_batches: Batches | None = None
        self._train_data = train_data
        self._size_of = size_of
        self._starter = starter
        self._counters = counters
        self._ranks = ranks
        self._accumulate = accumulate
        self._usage = usage
        self._epoch: Iterator[Drawn] | None = None

    @property
    def has_data(self) -> bool:
        """Whether the task has set `train_data`. A custom step may need none."""
        return self._train_data() is not None

    @property
    def is_between_epochs(self) -> bool:
        """Whether the next draw starts an epoch, and so runs the task's `start_epoch`."""
        return self._epoch is None

    @property
    def loader(self) -> Loader:
        """The task's `train_data`. It is an error if that is not a loader from `trial.loader`."""
        data = self._train_data()
        if isinstance(data, Loader):
            return data
        if data is None:
            raise TaskError("The task has no training data yet. In setup, set `self.train_data = trial.loader(...)`.")
        kind = "bare DataLoader" if isinstance(data, DataLoader) else type(data).__name__
        raise TaskError(
            f"self.train_data is a {kind}, which cannot be seeded, split over ranks or resumed. "
            "Write `self.train_data = trial.loader(...)` around it."
        )

    def ensure_epoch(self) -> None:
        """Starts the next epoch, unless one is under way."""
        if self._epoch is None:
            with self._usage.during(Activity.DATA):
                self._starter.start()
                self._open(skip=0)

    def next_batches(self) -> Batches:
        """Returns one update's batches. They end early at the end of an epoch."""
        self.ensure_epoch()
        batches = Batches((), [], 0)
        while self._epoch is not None and len(batches) < self._accumulate:
            with self._usage.during(Activity.DATA):
                drawn = self._draw(self._epoch)
            batches.append(drawn.batch)
            batches.sizes.append(self._size_of(drawn))
            if self._accumulate > 1 or self._ranks.size > 1:  # a lone batch that is all masked is simply skipped
                batches.look_at_labels(drawn)
            self._advance(ends_epoch=drawn.is_last)
        batches.total = self._ranks.total(sum(batches.sizes))
        if self.repeats_first_batch:
            self.repeated_batches = self.repeated_batches or batches
            batches = self.repeated_batches
        self._counters.examples += batches.total
        return batches

    def close(self) -> None:
        self._epoch = None

    def state_dict(self) -> dict[str, Any]:
        is_open = self._epoch is not None
        earlier_passes = 0
        if isinstance(self._train_data(), Loader):
            earlier_passes = self.loader.epochs_begun - is_open
        return {
            "epochs": self._counters.epochs,
            "examples": self._counters.examples,
            "drawn": self._counters.batches_drawn,
            "is_open": is_open,
            "earlier_passes": earlier_passes,
            **self._starter.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch = None
        self._counters.examples = state["examples"]
        self._counters.batches_drawn = state["drawn"]
        self._starter.replay(state)
        self._counters.epochs = state["epochs"]
        if isinstance(self._train_data(), Loader):
            self.loader.catch_up(state["epochs"], state["earlier_passes"])
        if state["is_open"]:
            self._starter.rewind(state)
            self._open(skip=state["drawn"])

    def _open(self, skip: int) -> None:
        if self.has_data:
            self._epoch = self.loader.epoch(self._counters.epochs, skip)
            self._counters.batches_per_epoch = self.loader.known_length
        else:
            self._epoch = iter(())

    def _draw(self, epoch: Iterator[Drawn]) -> Drawn:
        batch = next(epoch, None)
        if batch is None:
            raise TaskError(
                f"self.train_data ({type(self.loader.dataset).__name__}) gave no batch in epoch "
                f"{self._counters.epochs + 1}. Check that it has examples each time it is read, and that drop_last "
                "leaves a whole batch."
            )
        return batch

    def _advance(self, *, ends_epoch: bool) -> None:
        self._counters.batches_drawn += 1
        if ends_epoch:
            self._counters.epochs += 1
            self._counters.batches_drawn = 0
            self._epoch = None


def total_steps(loop: Loop, stream: BatchStream, *, has_custom_count: bool) -> int:
    """Returns the number of steps in `loop.length`, if each step draws one update's batches.

    Raises:
        TaskError: If the number cannot be known in advance.
    """
    length = loop.length
    if length.unit == "steps":
        return int(length.value)
    if length.unit == "seconds":
        raise TaskError(
            "trial.total_steps is unknown for a timed length. Use trial.progress, or give loop.length in steps."
        )
    if not stream.has_data:
        raise TaskError("trial.total_steps depends on the data. Set self.train_data before asking for it.")

    loader = stream.loader
    batches_per_epoch = loader.known_length
    batch_size = loader.batch_size
    if length.unit == "examples" and (not batch_size or has_custom_count):
        raise TaskError("trial.total_steps is unknown where batches vary in size. Give loop.length in steps or epochs.")
    if not batches_per_epoch:
        if length.unit == "examples":
            return math.ceil(length.value / (batch_size * loop.accumulate))
        raise TaskError("trial.total_steps is unknown for data without a length. Give loop.length in steps.")

    if length.unit == "epochs":
        epochs = int(length.value)
        more_batches = length.value % 1 * batches_per_epoch
    else:
        sized = loader.sampler if hasattr(loader.sampler, "__len__") else loader.dataset
        examples_per_epoch = min(len(sized), batches_per_epoch * batch_size)
        epochs, more_examples = divmod(int(length.value), examples_per_epoch)
        more_batches = more_examples / batch_size
    steps_per_epoch = math.ceil(batches_per_epoch / loop.accumulate)
    return epochs * steps_per_epoch + math.ceil(more_batches / loop.accumulate - ROUNDING)
