"""Makes a trial's loaders, each with a seed of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import DataLoader

from tuner.errors import TaskError
from tuner.training.counters import Counters
from tuner.training.data.loader import Loader
from tuner.training.data.resident import ResidentTensors
from tuner.training.ranks import Ranks


class LoaderFactory:
    """Makes loaders and tells them apart, so that two over data of one length shuffle differently.

    A loader's key is the phase in which it was made and its turn there, which are the same after a resume.

    Args:
        seed: The trial's seed.
        ranks: The ranks over which each batch is split.
        device: Where batches go.
        resident: The worker's copies of small data sets there.
        counters: The trial's counters.
        is_training: Returns whether the task is training, and not being evaluated.
        made: Gains each new loader.
    """

    def __init__(
        self,
        *,
        seed: int,
        ranks: Ranks,
        device: torch.device,
        resident: ResidentTensors,
        counters: Counters,
        is_training: Callable[[], bool],
        made: WeakSet[Loader],
    ) -> None:
        self._seed = seed
        self._ranks = ranks
        self._device = device
        self._resident = resident
        self._counters = counters
        self._is_training = is_training
        self._made = made
        self._phase: tuple[Any, ...] | None = None
        self._turns: Counter[int | None] = Counter()  # by the length of the data
        self._counted_step = 0

    def make(self, data: Any, *arguments: Any, **options: Any) -> Loader:
        """Returns a loader for a DataLoader, or for a DataLoader's arguments."""
        if isinstance(data, Loader | DataLoader) and (arguments or options):
            raise TaskError("trial.loader takes a DataLoader or its arguments, not both. Pass the data set instead.")
        if isinstance(data, Loader):
            return data
        template = data
        if not isinstance(template, DataLoader):
            template = DataLoader(data, *arguments, **options)
            template.pin_memory = options.get("pin_memory", True)  # which only counts on a GPU
        key = self._key_for(template.dataset)
        loader = Loader(template, self._seed, self._ranks, self._device, self._resident, self._is_training, key)
        self._made.add(loader)
        return loader

    @contextmanager
    def during(self, *phase: Any) -> Iterator[None]:
        """Counts the loaders that the block makes under this phase, such as `"epoch", 3`."""
        outer_phase = self._phase
        outer_turns = self._turns
        self._phase = phase
        self._turns = Counter()
        try:
            yield
        finally:
            self._phase = outer_phase
            self._turns = outer_turns

    def close(self) -> None:
        """Stops the loaders' workers. Left to the garbage collector, each would take five seconds to stop."""
        for loader in list(self._made):
            loader.close()

    def _key_for(self, dataset: Any) -> tuple[Any, ...]:
        steps = self._counters.steps
        if self._phase is None and self._counted_step != steps:
            self._counted_step = steps
            self._turns.clear()
        # Counting by length keeps a validation loader's key when setup skips the training data in `load_best`.
        length = None
        with suppress(TypeError, NotImplementedError):
            length = len(dataset)
        turn = self._turns[length]
        self._turns[length] += 1
        if self._phase == ("setup",) and not turn:
            return ()
        phase = self._phase or ("step", steps)
        return (*phase, turn)
