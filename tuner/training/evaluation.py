"""The default evaluation: each term of `loss`, over every example exactly once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

from tuner.errors import TaskError
from tuner.training.batches import Drawn
from tuner.training.loader import Loader
from tuner.training.metrics import Pooled, is_torchmetric
from tuner.training.precision import autocast
from tuner.training.update import mean_of

if TYPE_CHECKING:
    from tuner.training.session import Session


class _Tally:
    def __init__(self) -> None:
        self.sums: dict[str, Any] = defaultdict(float)
        self.sizes: dict[str, int] = defaultdict(int)
        self.pools: dict[str, list[Pooled]] = defaultdict(list)
        self.metrics: dict[str, str] = {}  # the attribute that holds each torchmetrics term
        self.others: dict[str, Any] = {}


def _tally(session: Session, batches: Iterable[Drawn]) -> _Tally:
    tally = _Tally()
    for drawn in batches:
        size = session.size_of(drawn)
        with autocast(session.leg.loop, session.device):
            returned = session.task.loss(drawn.batch)
        for name, value in (returned if isinstance(returned, Mapping) else {"loss": returned}).items():
            if isinstance(value, Pooled):
                value.columns = [column.cpu() for column in value.columns]
                tally.pools[name].append(value)
            elif is_torchmetric(value):
                if id(value) not in session.holdings.names:
                    raise TaskError(f"The metric {name!r} has to outlive a batch. Make it in setup, as an attribute.")
                tally.metrics[name] = session.holdings.names[id(value)]
            elif isinstance(value, torch.Tensor) or hasattr(value, "__float__"):
                tally.sums[name] += mean_of(value).detach().double() * size
                tally.sizes[name] += size
            elif value is not None:
                tally.others.setdefault(name, value)
    tally.sums = {name: float(total) for name, total in tally.sums.items()}
    return tally


def _evaluate_set(session: Session, batches: Iterable[Drawn]) -> dict[str, Any]:
    held_metrics = {session.holdings.names[id(each)]: each for each in session.holdings.modules if is_torchmetric(each)}
    metric: Any
    for metric in held_metrics.values():
        metric.reset()
    own = _tally(session, batches)
    results, own.others = own.others, {}
    tallies = session.ranks.gather(own)
    for name in dict.fromkeys(name for tally in tallies for name in tally.sums):
        size = sum(tally.sizes.get(name, 0) for tally in tallies)
        results[name] = sum(tally.sums.get(name, 0) for tally in tallies) / size if size else torch.nan
    for name in dict.fromkeys(name for tally in tallies for name in tally.pools):
        parts = [part for tally in tallies for part in tally.pools.get(name, ())]
        columns = [torch.cat(column).double() for column in zip(*(part.columns for part in parts), strict=True)]
        results |= parts[0].results(name, *columns)
    for name, attribute in {name: held for tally in tallies for name, held in tally.metrics.items()}.items():
        metric = held_metrics[attribute]
        results[name] = metric.compute()
    for metric in held_metrics.values():
        metric.reset()
    return results


def evaluate_loss(session: Session) -> dict[str, Any]:
    data, overfitted = session.task.valid_data, session.feed.held_batches
    if data is None and not overfitted:
        raise TaskError(
            "The task has nothing to evaluate. Set `self.valid_data = trial.loader(...)`, or define evaluate."
        )
    results: dict[str, Any] = {}
    for name, loader in data.items() if isinstance(data, Mapping) else [(None, data)]:
        if overfitted:
            batches: Iterable[Drawn] = (Drawn(*pair, False) for pair in zip(overfitted, overfitted.sizes, strict=True))
        elif isinstance(loader, Loader | DataLoader):
            batches = session.trial.loader(loader).by_hand()
        else:
            raise TaskError(f"self.valid_data holds a {type(loader).__name__}. Write `trial.loader(...)` around it.")
        results |= {
            key if name is None else f"{name}/{key}": value for key, value in _evaluate_set(session, batches).items()
        }
    return results
