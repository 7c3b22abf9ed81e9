"""Looks inside data sets and samplers, without reading their examples."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import Dataset, Sampler

from tuner.training.introspection.kinds import CONTAINERS, Kind, kind_of
from tuner.training.introspection.members import attributes_of, members_of

MAX_TRANSFORMS = 32  # a longer container in a data set holds examples
_WRAPPED = ("dataset", "datasets", "sampler", "batch_sampler")


def wrapped_by(wrapper: Any) -> list[Any]:
    """The data sets or samplers directly inside a wrapper such as `Subset`, `ConcatDataset` or `BatchSampler`."""
    found = []
    for name, value in attributes_of(wrapper).items():
        if isinstance(value, Dataset | Sampler):
            found.append(value)
        elif name == "datasets" and isinstance(value, list | tuple | dict):
            found += members_of(value, kind_of(value)).values()
        elif name in _WRAPPED and kind_of(value) not in (Kind.SCALAR, Kind.TENSOR, *CONTAINERS):
            found.append(value)
    return found


def with_wrapped(*outermost: Any) -> list[Any]:
    """These data sets or samplers, and those inside them at any depth, each once."""
    found: dict[int, Any] = {}
    waiting = list(outermost)
    while waiting:
        item = waiting.pop(0)
        if id(item) not in found:
            found[id(item)] = item
            waiting += wrapped_by(item)
    return list(found.values())


def parts_of(dataset: Any) -> Iterator[tuple[str, Any]]:
    """A data set, its transforms and whatever else it holds besides its examples, each with its path."""
    waiting = [("dataset", dataset)]
    seen = set()
    while waiting:
        path, value = waiting.pop(0)
        kind = kind_of(value)
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield path, value
        if kind is Kind.OBJECT or (kind is Kind.OPAQUE and isinstance(value, Dataset)):
            waiting += [(f"{path}.{key}", member) for key, member in attributes_of(value).items()]
        elif kind in (Kind.DICT, Kind.SEQUENCE) and len(value) <= MAX_TRANSFORMS:
            waiting += [(f"{path}.{key}", member) for key, member in members_of(value, kind).items()]


def generators_in(dataset: Any) -> list[tuple[str, Any]]:
    """The random generators of a data set and of its transforms, each with its path."""
    return [(path, part) for path, part in parts_of(dataset) if kind_of(part) is Kind.GENERATOR]
