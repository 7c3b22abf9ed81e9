"""Loads and collates the examples of one batch, in the trial's process or in a loader's worker."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate, get_worker_info

from tuner.core.seeds import derived_seed
from tuner.training.data.batches import Drawn, leading_size, shared_leading_size
from tuner.training.randomness import seed_everything, seed_generator
from tuner.training.ranks import Ranks


class Job(NamedTuple):
    """The order for one rank's share of a batch."""

    indices: Any
    size: int
    is_last: bool  # of its pass
    seed: int


class JobSampler:
    """A sampler whose next pass can be swapped, which persistent workers need."""

    next_pass: Iterator[Job]

    def __iter__(self) -> Iterator[Job]:
        return self.next_pass


class Fetcher(Dataset[Drawn]):
    """A data set that is indexed by jobs, and gives whole batches.

    A `worker_init_fn` expects the user's data set at `get_worker_info().dataset`, so other attributes are passed on.

    Args:
        template: The user's loader, which has the data set and the collate function.
        generators: Those of the data set that a worker seeds for each batch, as it does the global ones. No checkpoint
            can hold the state of a worker's copy.
    """

    _OWN_ATTRIBUTES = ("dataset", "collate", "is_batched", "_generators")

    def __init__(self, template: DataLoader[Any], generators: Sequence[Any] = ()) -> None:
        self._generators = generators
        self.dataset: Any = template.dataset
        self.collate = template.collate_fn
        self.is_batched = template.batch_sampler is not None

    def __getitem__(self, job: Any) -> Drawn:
        if get_worker_info():
            seed_everything(job.seed)  # so that augmentation does not depend on which worker gets the job, or when
            for index, generator in enumerate(self._generators):
                seed_generator(generator, derived_seed(job.seed, "data set", index))
        batch = self._batch(job.indices)
        if self.is_batched or isinstance(job.indices, list):
            return Drawn(batch, job.size, job.is_last)
        return Drawn(batch, shared_leading_size(batch), job.is_last)  # the data set makes its own batches

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._OWN_ATTRIBUTES:
            object.__setattr__(self, name, value)
        else:
            setattr(self.dataset, name, value)

    def _batch(self, indices: Any) -> Any:
        dataset: Any = self.dataset
        if not self.is_batched:
            return self.collate(dataset[indices])
        while type(dataset) is Subset:
            indices = [dataset.indices[index] for index in indices]
            dataset = dataset.dataset
        if type(dataset) is TensorDataset and self.collate is default_collate:
            rows = torch.as_tensor(indices, device="cpu")
            return [tensor[rows] for tensor in dataset.tensors]
        if fetch_many := getattr(dataset, "__getitems__", None):
            return self.collate(fetch_many(indices))
        return self.collate([dataset[index] for index in indices])


class ShareCollator:
    """Collates one rank's share of a stream's batch, and returns it with its size. Every rank reads the whole stream.

    Args:
        template: The user's loader, which has the collate function.
        ranks: The trial's ranks.
    """

    def __init__(self, template: DataLoader[Any], ranks: Ranks) -> None:
        self._collate = template.collate_fn
        self._is_batched = template.batch_size is not None
        self._ranks = ranks

    def __call__(self, examples: Any) -> tuple[Any, int]:
        if not self._is_batched:
            batch = self._collate(examples)
            return batch, leading_size(batch)
        share = examples[self._ranks.rank :: self._ranks.size]
        return self._collate(share or examples[:1]), len(share)
