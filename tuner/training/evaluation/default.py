"""The default evaluation: each term of `loss`, over every example exactly once."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from tuner.errors import TaskError
from tuner.training.data.batches import Batches, Drawn, has_only_ignored_labels
from tuner.training.data.factory import LoaderFactory
from tuner.training.data.loader import Loader
from tuner.training.devices import MAX_PENDING_VALUES, to_numbers
from tuner.training.evaluation.media import is_recordable
from tuner.training.evaluation.metrics import Pooled, is_torchmetric
from tuner.training.interfaces import Metrics
from tuner.training.optim.reductions import LossFunction, copied_mean, named_terms
from tuner.training.ranks import Ranks
from tuner.training.state.registry import StateRegistry

MAX_PENDING_BYTES = 2**26  # of pooled metrics' values on the device


class _BatchMean(NamedTuple):
    name: str
    mean: torch.Tensor
    size: int
    is_masked: torch.Tensor | None  # whether all of the batch's labels are ignored


class _Tally:
    """What one rank has found in one validation set."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.sizes: dict[str, int] = defaultdict(int)
        self.pools: dict[str, list[Pooled]] = defaultdict(list)
        self.metrics: dict[str, str] = {}  # the attribute that holds each torchmetrics term
        self._pending: list[_BatchMean] = []
        self._pending_parts: dict[str, list[Pooled]] = defaultdict(list)
        self._pending_bytes = 0

    def add(self, batch: _BatchMean) -> None:
        self._pending.append(batch)
        if len(self._pending) >= MAX_PENDING_VALUES:
            self.flush()

    def pool(self, name: str, part: Pooled) -> None:
        part.columns = [column.clone() for column in part.columns]  # a CUDA graph overwrites its outputs
        self._pending_parts[name].append(part)
        self._pending_bytes += sum(column.nbytes for column in part.columns)
        if self._pending_bytes >= MAX_PENDING_BYTES:
            self.flush()

    def flush(self) -> None:
        """Fetches all that is pending from its device."""
        self._flush_means()
        for name, parts in self._pending_parts.items():
            columns = zip(*(part.columns for part in parts), strict=True)
            parts[0].columns = [_joined_on_host(column) for column in columns]
            self.pools[name].append(parts[0])
        self._pending_parts.clear()
        self._pending_bytes = 0

    def _flush_means(self) -> None:
        """Fetches the means at once, and adds them up here, since the device may lack float64."""
        means = to_numbers([batch.mean for batch in self._pending])
        for batch, mean in zip(self._pending, means, strict=True):
            if not batch.size or (math.isnan(mean) and batch.is_masked):
                self.sums[batch.name] += 0.0  # a mean over nothing is left out
            else:
                self.sums[batch.name] += mean * batch.size
                self.sizes[batch.name] += batch.size
        self._pending = []


@dataclass(frozen=True, kw_only=True)
class DefaultEvaluation:
    """Pools the terms of a loss function over validation sets and ranks."""

    size_of: Callable[[Drawn], int]
    repeated_batches: Callable[[], Batches | None]  # which `tuner train --overfit` evaluates in place of the sets
    autocast: Callable[[], AbstractContextManager[Any]]
    loaders: LoaderFactory
    registry: StateRegistry
    ranks: Ranks

    @torch.no_grad()  # also when a user calls it on a loaded task
    def run(self, loss: LossFunction, valid_data: Any) -> Metrics:
        """Returns each term over a loader, or as `NAME/TERM` over each loader of a dict."""
        if valid_data is None and not self.repeated_batches():
            raise TaskError(
                "The task has nothing to evaluate. Set `self.valid_data = trial.loader(...)`, or define evaluate."
            )
        if not isinstance(valid_data, Mapping):
            return self._evaluate_set(loss, valid_data)
        results = {}
        for name, loader in valid_data.items():
            for term, value in self._evaluate_set(loss, loader).items():
                results[f"{name}/{term}"] = value
        return results

    def _batches_of(self, loader: Any) -> Iterable[Drawn]:
        if repeated := self.repeated_batches():
            return [Drawn(batch, size, is_last=False) for batch, size in zip(repeated, repeated.sizes, strict=True)]
        if not isinstance(loader, Loader | DataLoader):
            raise TaskError(f"self.valid_data holds a {type(loader).__name__}. Write `trial.loader(...)` around it.")
        return self.loaders.make(loader).by_hand()

    def _evaluate_set(self, loss: LossFunction, loader: Any) -> Metrics:
        names = self.registry.names
        metrics = {names[id(module)]: module for module in self.registry.submodules if is_torchmetric(module)}
        batches = self._batches_of(loader)
        with _reset_around(metrics.values()):
            tally, media = self._tally(loss, batches)
            tallies = self.ranks.gather(tally)
            return media | _means(tallies) | _pooled(tallies) | _computed(tallies, metrics)

    def _tally(self, loss: LossFunction, batches: Iterable[Drawn]) -> tuple[_Tally, Metrics]:
        """Returns this rank's numbers, and the first figure or other medium under each name."""
        tally = _Tally()
        media: Metrics = {}
        for drawn in batches:
            size = self.size_of(drawn)
            with self.autocast():
                terms = named_terms(loss(drawn.batch))
            is_masked = has_only_ignored_labels(drawn.batch)
            for name, value in terms.items():
                if isinstance(value, Pooled):
                    tally.pool(name, value)
                elif is_torchmetric(value):
                    tally.metrics[name] = self._attribute_of(name, value)
                elif isinstance(value, torch.Tensor) or hasattr(value, "__float__"):
                    tally.add(_BatchMean(name, copied_mean(value), size, is_masked))
                elif is_recordable(value):  # a model's output also holds caches and hidden states
                    media.setdefault(name, value)
        tally.flush()
        return tally, media

    def _attribute_of(self, name: str, metric: Any) -> str:
        if id(metric) not in self.registry.names:
            raise TaskError(f"The metric {name!r} has to outlive a batch. Make it in setup, as an attribute.")
        return self.registry.names[id(metric)]


def _joined_on_host(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """Joins tensors, with one wait for each run of them that is on a device."""
    return torch.cat([torch.cat(list(run)).cpu() for _, run in groupby(parts, lambda part: part.device)])


def _means(tallies: list[_Tally]) -> Metrics:
    results = {}
    for name in dict.fromkeys(name for tally in tallies for name in tally.sums):
        total = sum(tally.sums.get(name, 0) for tally in tallies)
        size = sum(tally.sizes.get(name, 0) for tally in tallies)
        results[name] = total / size if size else torch.nan
    return results


def _pooled(tallies: list[_Tally]) -> Metrics:
    results = {}
    for name in dict.fromkeys(name for tally in tallies for name in tally.pools):
        parts = [part for tally in tallies for part in tally.pools.get(name, ())]
        columns = zip(*(part.columns for part in parts), strict=True)
        joined = [torch.cat(column).double() for column in columns]
        results.update(parts[0].results(name, *joined))
    return results


def _computed(tallies: list[_Tally], metrics: dict[str, Any]) -> Metrics:
    attributes = {name: attribute for tally in tallies for name, attribute in tally.metrics.items()}
    return {name: metrics[attribute].compute() for name, attribute in attributes.items()}


@contextmanager
def _reset_around(metrics: Collection[Any]) -> Iterator[None]:
    """Resets torchmetrics before and after a set. One that only training updates gets its tally back."""
    tallies = []
    for metric in metrics:
        if getattr(metric, "update_count", 0):
            lists = {name: list(state) for name, state in metric.metric_state.items() if isinstance(state, list)}
            tallies.append((metric, {**vars(metric), **lists}))
    for metric in metrics:
        metric.reset()
    yield
    unused = [(metric, tally) for metric, tally in tallies if not metric.update_count]
    for metric in metrics:
        metric.reset()
    for metric, tally in unused:
        vars(metric).update(tally)
