"""A DataLoader whose order is seeded, whose batches are split over the ranks, and which can start in mid-pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, starmap
from typing import Any, TypeVar

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from tuner.core.seeds import derived_seed
from tuner.errors import TaskError
from tuner.training.data.batches import PINNING_DEVICES, Drawn, without_overlap
from tuner.training.data.copying import copied
from tuner.training.data.datasets import generators_in, with_wrapped
from tuner.training.data.fetching import Fetcher, Job, JobSampler, ShareCollator
from tuner.training.data.resident import ResidentPass, ResidentTensors, Rows, plain_tensors, shuffled
from tuner.training.randomness import RandomStream
from tuner.training.ranks import Ranks

T = TypeVar("T")

READ_AHEAD = 1024  # batches of indices, since switching the random generators for each one would be slow
_JOB_SEED_STRIDE = 1_000_003  # more than there are ranks
_WORKER_OPTIONS = (
    "num_workers",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
    "worker_init_fn",
)
_TEMPLATE_ATTRIBUTES = ("dataset", "batch_size", "sampler", "batch_sampler", "collate_fn", "drop_last", "num_workers")
_NOTHING: Any = object()


class Loader:
    """What `trial.loader` returns. It can be iterated and measured like the DataLoader that it was made from.

    Args:
        template: That DataLoader, which is never iterated itself.
        seed: The trial's seed.
        ranks: The ranks over which each batch is split.
        device: Where batches go.
        resident: The worker's copies of small data sets there.
        is_training: Returns whether the task is training, and not being evaluated.
        key: Tells this loader from the trial's others, so that each has its own order.
    """

    only_trains = True  # its state belongs in checkpoints, not with the weights

    def __init__(
        self,
        template: DataLoader[Any],
        seed: int,
        ranks: Ranks,
        device: torch.device,
        resident: ResidentTensors,
        is_training: Callable[[], bool],
        key: tuple[Any, ...] = (),
    ) -> None:
        if ranks.size > 1 and template.batch_sampler is None:
            raise TaskError("With several ranks, trial.loader needs a batch_size or batch_sampler to split over them.")
        if isinstance(template.sampler, DistributedSampler):
            raise TaskError("trial.loader splits each batch over the ranks itself. Remove the DistributedSampler.")
        self.template = template
        self.epochs_begun = 0
        self._seed = seed
        self._ranks = ranks
        self._device = device
        self._resident = resident
        self._is_training = is_training
        self._key = key
        self._is_stream = isinstance(template.dataset, IterableDataset)
        self._order: Any = template.sampler if template.batch_sampler is None else template.batch_sampler
        self._passes_by_hand = 0
        # One for epochs and one for other passes, since an evaluation may read this loader in mid-epoch.
        self._with_workers: dict[bool, tuple[JobSampler, DataLoader[Any]]] = {}

    def __getattr__(self, name: str) -> Any:
        if name in _TEMPLATE_ATTRIBUTES:
            return getattr(self.template, name)
        raise AttributeError(name)

    def __len__(self) -> int:
        return len(self.template)

    def __iter__(self) -> Iterator[Any]:
        return (drawn.batch for drawn in self.by_hand())

    @property
    def known_length(self) -> int | None:
        """The number of batches in a pass, or None for a stream that does not say."""
        try:
            return len(self)
        except (TypeError, NotImplementedError):
            return None

    def by_hand(self) -> Iterator[Drawn]:
        """Starts a pass that is not an epoch. In an evaluation, it is the same each time."""
        turn = 0
        if self._is_training():
            self._passes_by_hand += 1
            turn = self._passes_by_hand
        seed = derived_seed(self._seed, "by hand", turn, *self._key)
        return (drawn for drawn in self._pass(seed, 0, is_epoch=False) if drawn.size)

    def epoch(self, epoch: int, skip: int = 0) -> Iterator[Drawn]:
        """Starts this epoch's pass, without its first `skip` batches."""
        self.epochs_begun += 1
        self._set_epoch(epoch)
        return self._pass(derived_seed(self._seed, "epoch", epoch), skip, is_epoch=True)

    def catch_up(self, epoch: int, passes: int) -> None:
        """Puts a sampler with state of its own where it was before an epoch, by drawing its earlier passes again."""
        self.epochs_begun = passes
        if self._is_stream or self._has_stateless_sampler():
            return
        for earlier in range(epoch - passes, epoch):
            self._set_epoch(earlier)
            for _ in self._sampled(derived_seed(self._seed, "epoch", earlier)):
                pass

    def close(self) -> None:
        """Stops the worker processes."""
        self._with_workers.clear()

    def state_dict(self) -> dict[str, int]:
        return {"passes_by_hand": self._passes_by_hand}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._passes_by_hand = state["passes_by_hand"]

    def _has_stateless_sampler(self) -> bool:
        sampler = self.template.sampler
        batch_sampler = self.template.batch_sampler
        if type(sampler) not in (RandomSampler, SequentialSampler) or getattr(sampler, "generator", None) is not None:
            return False
        return batch_sampler is None or (type(batch_sampler) is BatchSampler and batch_sampler.sampler is sampler)

    def _set_epoch(self, epoch: int) -> None:
        for part in with_wrapped(self.dataset, self.sampler, self.batch_sampler):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def _pass(self, seed: int, skip: int, *, is_epoch: bool) -> Iterator[Drawn]:
        # A pass by hand in training may end after one batch, which would not repay a look at all of the data.
        if (is_epoch or not self._is_training()) and (resident := self._resident_pass()):
            return starmap(resident.draw, _skipped(_marking_last(self._rows(resident, seed)), skip))
        if self._is_stream:
            batches = self._streamed(seed, skip)
        elif self.template.num_workers:
            batches = self._fetched_by_workers(self._jobs(seed, skip), is_epoch)
        else:
            batches = map(Fetcher(self.template).__getitem__, self._jobs(seed, skip))
        if self._device.type == "cpu":
            return batches
        # In this process, a batch that is fetched early would draw other random numbers than it does after a resume.
        reads_ahead = bool(self.template.num_workers) and not self._is_stream
        return copied(batches, self._device, pin=self.template.pin_memory, reads_ahead=reads_ahead)

    def _resident_pass(self) -> ResidentPass | None:
        if not (tensors := plain_tensors(self.template)):
            return None
        if self._device.type != "cpu":
            copies = self._resident.on_device(tensors, self._device)
            return ResidentPass(self.dataset, copies, self._ranks) if copies else None
        if self.template.num_workers or not all(tensor.is_cpu for tensor in tensors):
            return None
        return ResidentPass(self.dataset, list(tensors), self._ranks)  # which needs no Python for each example

    def _rows(self, resident: ResidentPass, seed: int) -> Iterator[Rows]:
        """Returns the batches of `_sampled`, whose indices go to the device many batches at a time."""
        sampler = self.sampler
        if self._has_stateless_sampler():
            length = len(sampler.data_source)
            if type(sampler) is SequentialSampler:
                return resident.in_order(torch.arange(length, device="cpu"), self._order.batch_size, len(self))
            if not sampler.replacement and len(sampler) == length:
                return resident.in_order(shuffled(length, seed), self._order.batch_size, len(self))
        return chain.from_iterable(map(resident.sampled, _chunks_with_own_randomness(self._order, seed, READ_AHEAD)))

    def _sampled(self, seed: int) -> Iterator[Any]:
        return _with_own_randomness(self._order, seed, READ_AHEAD)

    def _jobs(self, seed: int, skip: int) -> Iterator[Job]:
        order = _skipped(enumerate(_marking_last(self._sampled(seed))), skip)
        return (self._job(indices, is_last, seed + index * _JOB_SEED_STRIDE) for index, (indices, is_last) in order)

    def _job(self, indices: Any, is_last: bool, batch_seed: int) -> Job:
        ranks = self._ranks
        seed = (batch_seed + ranks.rank) % 2**63
        if self.template.batch_sampler is None:
            size = len(indices) if isinstance(indices, list) else 1
            return Job(indices, size, is_last, seed)
        indices = list(indices)
        share = indices[ranks.rank :: ranks.size]
        return Job(share or indices[:1], len(share), is_last, seed)

    def _worker_options(self, seed: int) -> dict[str, Any]:
        options = {name: getattr(self.template, name) for name in _WORKER_OPTIONS}
        return {**options, "generator": torch.Generator("cpu").manual_seed(seed)}

    def _fetched_by_workers(self, jobs: Iterator[Job], is_epoch: bool) -> Iterator[Drawn]:
        if is_epoch not in self._with_workers:
            sampler = JobSampler()
            pin = self.template.pin_memory and self._device.type in PINNING_DEVICES
            generators = [generator for _, generator in generators_in(self.dataset)] if is_epoch else []
            inner = DataLoader(
                Fetcher(self.template, generators),
                batch_size=None,
                sampler=sampler,
                collate_fn=without_overlap if pin else _unchanged,
                pin_memory=pin,
                **self._worker_options(self._seed),
            )
            self._with_workers[is_epoch] = sampler, inner
        sampler, inner = self._with_workers[is_epoch]
        sampler.next_pass = jobs
        return iter(inner)

    def _streamed(self, seed: int, skip: int) -> Iterator[Drawn]:
        template = self.template
        inner = DataLoader(
            template.dataset,
            template.batch_size,
            drop_last=template.drop_last,
            collate_fn=ShareCollator(template, self._ranks),
            **{**self._worker_options(seed), "persistent_workers": False},
        )
        batches = _skipped(_marking_last(_with_own_randomness(inner, seed, 1)), skip)
        return (Drawn(batch, size, is_last) for (batch, size), is_last in batches)


def _marking_last(items: Iterable[T]) -> Iterator[tuple[T, bool]]:
    """Yields each item, and whether it is the last."""
    iterator = iter(items)
    item = next(iterator, _NOTHING)
    while item is not _NOTHING:
        following = next(iterator, _NOTHING)
        yield item, following is _NOTHING
        item = following


def _skipped(items: Iterator[T], count: int) -> Iterator[T]:
    """Skips at once, and not at the first read, since a resume then gives the task's generators their later state."""
    next(islice(items, count, count), None)
    return items


def _with_own_randomness(items: Iterable[T], seed: int, at_once: int) -> Iterator[T]:
    """Iterates with generators of its own, so that reading ahead or seeking changes nothing in training."""
    return chain.from_iterable(_chunks_with_own_randomness(items, seed, at_once))


def _chunks_with_own_randomness(items: Iterable[T], seed: int, at_once: int) -> Iterator[list[T]]:
    stream = RandomStream(seed)
    with stream.active():
        iterator = iter(items)
        chunk = list(islice(iterator, at_once))
    while len(chunk) == at_once:
        yield chunk
        with stream.active():
            chunk = list(islice(iterator, at_once))
    yield chunk


def _unchanged(drawn: Any) -> Any:
    return drawn
