"""Training metrics between two entries of the log. They stay on their device until the entry is due."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import torch

from tuner.core.progress import START, Progress
from tuner.training.counters import progress_from_dict, progress_to_dict
from tuner.training.devices import MAX_PENDING_VALUES, to_numbers
from tuner.training.evaluation.media import as_number
from tuner.training.interfaces import LogEntry
from tuner.training.optim.reductions import gradient_values
from tuner.training.state.registry import StateRegistry

HISTOGRAM_BINS = 30


class TrainingLog:
    """Collects what training logs, and turns it into entries.

    Args:
        registry: The task's state, which has the learning rates and the parameters.
        has_histograms: Whether each entry has histograms of the weights and gradients.
    """

    def __init__(self, registry: StateRegistry, *, has_histograms: bool) -> None:
        self._registry = registry
        self._has_histograms = has_histograms
        self._since = START
        self._media: dict[str, Any] = {}
        self._values: dict[str, list[Any]] = defaultdict(list)
        self._counts: dict[str, int] = defaultdict(int)

    @property
    def has_media(self) -> bool:
        """Whether a figure or the like is waiting, which makes an entry due at once."""
        return bool(self._media)

    def add(self, name: str, value: Any) -> None:
        """Takes a number, a tensor with one element, or a figure or other medium."""
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            self.add_number(name, value.detach().reshape(()).to(torch.float32, copy=True))
        elif (number := as_number(value)) is not None:
            self.add_number(name, number)
        else:
            self._media[name] = value

    def add_number(self, name: str, value: float | torch.Tensor) -> None:
        """Takes a number, or a tensor without dimensions that nothing will change."""
        values = self._values[name]
        values.append(value)
        self._counts[name] += 1
        if len(values) >= MAX_PENDING_VALUES:
            values[:] = [_total(values)]

    def take_entry(self, at: Progress, more_numbers: dict[str, float]) -> LogEntry:
        """Returns the means since the last entry with the learning rates as they are now, and starts afresh."""
        numbers = {name: float(_total(values)) / self._counts[name] for name, values in self._values.items()}
        numbers.update(self._learning_rates())
        if seconds := at.seconds - self._since.seconds:
            numbers["examples_per_second"] = (at.examples - self._since.examples) / seconds
        numbers.update(more_numbers)
        finite = {name: value if math.isfinite(value) else None for name, value in numbers.items()}
        entry = LogEntry(at, finite, self._media, self._histograms())
        self._values.clear()
        self._counts.clear()
        self._media = {}
        self._since = at
        return entry

    def state_dict(self) -> dict[str, Any]:
        totals = {name: float(_total(values)) for name, values in self._values.items()}
        return {"totals": totals, "counts": dict(self._counts), "since": progress_to_dict(self._since)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._values = defaultdict(list, {name: [total] for name, total in state["totals"].items()})
        self._counts = defaultdict(int, state["counts"])
        self._since = progress_from_dict(state["since"])

    def _learning_rates(self) -> dict[str, float]:
        """Returns each rate as `lr`, with the optimizer's name and the group's index where there are several."""
        optimizers = self._registry.optimizers
        rates = {}
        for optimizer in optimizers:
            for index, group in enumerate(optimizer.param_groups):
                name = "lr"
                if len(optimizers) > 1:
                    name += f"/{self._registry.names[id(optimizer)]}"
                if len(optimizer.param_groups) > 1:
                    name += f"/{index}"
                if group.get("lr") is not None:
                    rates[name] = float(group["lr"])
        return rates

    def _histograms(self) -> dict[str, Any]:
        if not self._has_histograms:
            return {}
        found = {}
        for name, parameter in self._registry.parameters().items():
            found[f"weights/{name}"] = _histogram(parameter)
            for gradient in gradient_values([parameter]):
                found[f"gradients/{name}"] = _histogram(gradient)
        return {name: histogram for name, histogram in found.items() if histogram}


def _total(values: list[Any]) -> Any:
    """Adds up numbers and tensors. Tensors alone, all on one device, are added there without waiting for it."""
    devices = {getattr(value, "device", None) for value in values}
    if len(devices) == 1 and isinstance(values[0], torch.Tensor):
        return torch.stack(values).sum()
    return sum(to_numbers(values))


def _histogram(tensor: torch.Tensor) -> dict[str, Any] | None:
    values = tensor.detach().flatten().float()
    values = values[values.isfinite()]
    if not len(values):
        return None
    low = values.min().item()
    high = values.max().item()
    counts = torch.histc(values.cpu(), HISTOGRAM_BINS, low, high).long().tolist()
    return {"low": low, "high": high, "counts": counts}
