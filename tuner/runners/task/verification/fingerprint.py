"""A digest of each plain value that a task can reach, so that a check can name what a restore lost."""

from __future__ import annotations

import inspect
import itertools
import logging
import operator
import uuid
import zlib
from collections import deque
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tuner.training.data.loader import Loader
from tuner.training.task import Task

Fingerprint = dict[str, int]  # by the name that the user would write, like `self.helper.steps`

MAX_VALUES = 5000
MAX_DEPTH = 6
MAX_MEMBERS = 16  # of a container whose members are named one by one
SAMPLE_SIZE = 256

_SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)
_PLAIN_TYPES = frozenset(_SCALARS)
_SEQUENCES = (list, tuple, deque)
_IGNORED = (type, type(annotations), ModuleType, logging.Logger, Optimizer, LRScheduler, nn.Parameter)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def differences(earlier: Fingerprint, now: Fingerprint) -> list[str]:
    """Returns the names whose earlier values are now different or gone."""
    return [name for name, digest in earlier.items() if now.get(name) != digest]


def sample_of(tensor: torch.Tensor, size: int = SAMPLE_SIZE) -> torch.Tensor:
    """Returns a copy of evenly spaced elements, on the CPU."""
    if is_lazy(tensor) or tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.layout != torch.strided:
        return torch.zeros(0)
    tensor = tensor.detach()
    stride = max(1, tensor.numel() // size)
    if tensor.is_contiguous():
        return tensor.view(-1)[::stride].to("cpu", copy=True)
    return tensor.take(torch.arange(0, tensor.numel(), stride, device=tensor.device)).cpu()


def _checksum_of(tensor: torch.Tensor) -> int:
    """Digests a sample's bytes, which is many times faster than writing its numbers out."""
    sample = sample_of(tensor).resolve_conj().clone(memory_format=torch.contiguous_format)
    return zlib.crc32(sample.view(torch.uint8).numpy().data)


def _summary(value: Any, depth: int = 0) -> Any:
    """Returns a small stand-in for the value, which is equal in every process for equal values."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, torch.Tensor):
        return _checksum_of(value)
    if isinstance(value, np.ndarray):
        sample = value.flat[:: max(1, value.size // SAMPLE_SIZE)]
        return value.shape, _summaries(sample.tolist(), depth + 1)
    if depth > 2:
        return None
    size = SAMPLE_SIZE if depth == 0 else MAX_MEMBERS
    if isinstance(value, set | frozenset):
        return len(value)
    if isinstance(value, dict):
        first = itertools.islice(value.items(), size)
        items = [(repr(_summary(key, 2)), _summary(item, depth + 1)) for key, item in first]
        return len(value), sorted(items, key=operator.itemgetter(0))
    if isinstance(value, _SEQUENCES):
        ends = [*itertools.islice(value, size), *itertools.islice(reversed(value), 1)]
        return len(value), _summaries(ends, depth + 1)
    if isinstance(value, Iterator):
        return uuid.uuid4().hex  # its position cannot be seen, so it always counts as different
    return _summary(getattr(value, "__dict__", None), depth) if depth else None


def _summaries(values: list[Any], depth: int) -> list[Any]:
    if set(map(type, values)) <= _PLAIN_TYPES:  # such as the indices of a split
        return values
    return [_summary(each, depth) for each in values]


def _members(name: str, value: Any) -> list[tuple[str, Any]] | None:
    """Returns the parts of a value that get names of their own, or None if it is digested as a whole."""
    if isinstance(value, Loader):
        return [(f"{name}.dataset", value.dataset)]
    if isinstance(value, FunctionType):
        enclosed = inspect.getclosurevars(value).nonlocals if value.__closure__ else {}
        return [(f"{variable} (inside {name})", member) for variable, member in enclosed.items()]
    if isinstance(value, (dict, *_SEQUENCES)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        members = [(f"{name}[{key!r:.40}]", item) for key, item in itertools.islice(items, MAX_MEMBERS + 1)]
        has_objects = any(not isinstance(item, (*_SCALARS, torch.Tensor, np.ndarray)) for _, item in members)
        return members if has_objects and len(members) <= MAX_MEMBERS else None
    if isinstance(value, (*_SCALARS, torch.Tensor, Iterator)) or not hasattr(value, "__dict__"):
        return None
    attributes = dict(vars(value))
    if isinstance(value, nn.Module):
        attributes = {key: member for key, member in attributes.items() if key not in _MODULE_INTERNALS}
        attributes.update(value.named_children())
    return [(f"{name}.{key}", member) for key, member in attributes.items()]


def _roots(task: Task) -> Iterator[tuple[str, Any]]:
    """Yields the task's attributes, and the globals of the module that defines it."""
    for name, value in vars(task).items():
        if name not in ("trial", "training"):
            yield f"self.{name}", value
    for name, value in getattr(inspect.getmodule(type(task)), "__dict__", {}).items():
        if not name.startswith("_") and not callable(value):
            yield name, value


def take_fingerprint(task: Task) -> Fingerprint:
    """Digests the values that the task can reach, nearest first, up to `MAX_VALUES`."""
    fingerprint: Fingerprint = {}
    seen = {id(task), id(task.trial)}
    queue = deque((name, value, 1) for name, value in _roots(task))
    while queue and len(fingerprint) < MAX_VALUES:
        name, value, depth = queue.popleft()
        if isinstance(value, _IGNORED) or id(value) in seen or depth > MAX_DEPTH:
            continue
        if not isinstance(value, _SCALARS):
            seen.add(id(value))
        try:
            if (members := _members(name, value)) is not None:
                queue += [(*member, depth + 1) for member in members]
            else:
                fingerprint[name] = zlib.crc32(repr(_summary(value)).encode(errors="replace"))
        except Exception:  # any object can be found here, and a strange one must not fail the trial
            continue
    return fingerprint
