"""Finds what a task holds, and gives it names."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tuner.errors import TaskError
from tuner.training.data.datasets import with_wrapped
from tuner.training.data.loader import Loader
from tuner.training.introspection.kinds import (
    CONTAINERS,
    SELF_SAVING,
    Kind,
    is_parameter,
    kind_of,
)
from tuner.training.introspection.members import members_of, set_members
from tuner.training.state.graph import MAX_ITEMS, StateGraph
from tuner.training.state.optimizers import OptimizerWatch, outermost
from tuner.training.state.values import (
    load_state_into,
    state_of,
)

REGISTERED = "trial"  # the name of the list of what `trial` made or was handed
STEPPED = "stepped"  # the name of the schedulers that the loop steps
OPTIMIZED = "optimized"  # the name of the list of parameters that only an optimizer leads to


class StateOwner(Protocol):
    """What the registry needs to know of a task, besides its attributes."""

    state: dict[str, Any]
    transient: Sequence[str]


def _is_only_registered(name: str) -> bool:
    """Returns whether an object has this name because `trial` knows it, and none of the task's attributes does."""
    return name.startswith(f"{REGISTERED}.")


class StateRegistry:
    """The modules, optimizers, schedulers, tensors and generators of one task.

    `discover` finds them. `mark_setup` notes what setup made, which every later setup makes again.

    Args:
        task: The task, which need not be set up yet.
        stepped: The schedulers that the loop steps, by cadence. Those that the task adds later are saved.

    Attributes:
        graph: What the task held at the latest walk.
        baseline: What it held after setup.
        shared: The ids of data sets and cached values, which belong to no one trial.
        transient: The names below which nothing is saved.
    """

    def __init__(self, task: StateOwner, stepped: dict[str, list[Any]]) -> None:
        self.registered: list[Any] = []
        self.loaders: WeakSet[Loader] = WeakSet()
        self._stepped = stepped
        self._task = task
        self._optimized: list[torch.Tensor] = []
        self._extras = {REGISTERED: self.registered, STEPPED: stepped, OPTIMIZED: self._optimized}
        self._cached: dict[int, Any] = {}
        self.graph = StateGraph(task, self._extras, (), set())
        self._sort_nodes()
        self.mark_setup()

    def mark_cached(self, value: Any, depth: int = 2) -> None:
        """Marks a value that trials share, and its members to this depth, as data that is never saved."""
        kind = kind_of(value)
        if kind is Kind.SCALAR or kind in SELF_SAVING or id(value) in self._cached:
            return
        self._cached[id(value)] = value
        if depth and (kind is Kind.OBJECT or (kind in CONTAINERS and len(value) <= MAX_ITEMS)):
            for member in members_of(value, kind).values():
                self.mark_cached(member, depth - 1)

    def discover(self) -> None:
        """Finds what the task holds now, and forgets an optimizer from `trial.optimizers` that it has let go of."""
        names_before = self.names
        self.walk()
        if self.names is names_before:
            return
        held_before = {identity for identity, name in names_before.items() if not _is_only_registered(name)}
        dropped = set()
        for identity in held_before.intersection(map(id, self.optimizers)):
            if _is_only_registered(self.names[identity]):
                dropped.add(identity)
        if dropped:
            self.registered[:] = [held for held in self.registered if id(held) not in dropped]
            self.walk()

    def walk(self) -> None:
        """Brings `graph` up to date, and forgets nothing."""
        transient = self._task.transient
        if isinstance(transient, str):
            transient = [transient]
        self.transient = tuple(transient)

        self.shared = set(self._cached)
        for dataset in with_wrapped(*(loader.dataset for loader in self.loaders)):
            if kind_of(dataset) not in SELF_SAVING:
                self.shared.add(id(dataset))

        if not self.graph.is_current(self.transient, self.shared):
            self.graph = StateGraph(self._task, self._extras, self.transient, self.shared)
            self._sort_nodes()

    def _sort_nodes(self) -> None:
        """Lists the objects of the latest walk by what they are."""
        self._nodes = [node for node in self.graph if node.kind in SELF_SAVING]
        self.names: dict[int, str] = {id(node.value): node.name for node in self._nodes}
        self.submodules: list[nn.Module] = []
        self.modules: list[nn.Module] = []  # those that are no other module's layer
        self.schedulers: list[LRScheduler] = []
        optimizer_nodes = []
        for node in self._nodes:
            if node.kind is Kind.MODULE:
                self.submodules.append(node.value)
                if not node.is_registered:
                    self.modules.append(node.value)
            elif node.kind is Kind.OPTIMIZER:
                optimizer_nodes.append(node)
            elif isinstance(node.value, LRScheduler):
                self.schedulers.append(node.value)
        self.optimizers: list[Optimizer] = outermost(optimizer_nodes)
        self._watch = OptimizerWatch(self._task, optimizer_nodes)
        self._statistics: list[torch.Tensor] | None = None

    def current_optimizers(self) -> list[Optimizer]:
        """Returns the optimizers, with any made since the last discovery. It is cheap enough for each step."""
        if not self.optimizers or self._watch.has_changed():
            self.discover()
        return self.optimizers

    def mark_setup(self) -> None:
        """Takes what the task holds now as what setup makes."""
        self.walk()
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                self._optimized += [weight for weight in group["params"] if id(weight) not in self.graph.by_id]
        if self._optimized:
            self.walk()
        self.baseline = self.graph

    @property
    def statistics(self) -> list[torch.Tensor]:
        """The buffers that a forward pass changes."""
        if self._statistics is not None:
            return self._statistics
        layers = [layer for layer in self.submodules if vars(layer).get("track_running_stats")]
        buffers = [buffer for layer in layers for buffer in layer.buffers()]
        if any(map(is_lazy, buffers)):
            return [buffer for buffer in buffers if not is_lazy(buffer)]
        self._statistics = buffers
        return buffers

    def parameters(self) -> dict[str, torch.Tensor]:
        """Returns each parameter once, by name. Those of a lazy layer count once it has run."""
        return {
            node.name: node.value
            for node in self.graph
            if node.kind is Kind.TENSOR and is_parameter(node.value) and not is_lazy(node.value)
        }

    def optimizers_and_schedulers(self) -> dict[str, Any]:
        """Returns each by name, with optimizers that others wrap and schedulers that are not torch's."""
        stepped = [scheduler for schedulers in self._stepped.values() for scheduler in schedulers]
        wanted = set(map(id, [*self.schedulers, *stepped]))
        return {
            node.name: node.value for node in self._nodes if node.kind is Kind.OPTIMIZER or id(node.value) in wanted
        }

    def late_names(self) -> set[str]:
        """Returns the names of the objects that the task has gained since setup."""
        return {node.name for node in self.graph if id(node.value) not in self.baseline.by_id}

    def generator_states(self) -> dict[str, Any]:
        """Returns the state of each random generator that the task holds, by name."""
        return {node.name: state_of(node.value) for node in self._nodes if node.kind is Kind.GENERATOR}

    def load_states(self, states: dict[str, Any], *, is_whole: bool = True) -> None:
        """Loads each state into the object of its name."""
        for name, state in states.items():
            node = self.graph.by_name.get(name)
            if node is None:
                if is_whole and hasattr(state, "_metadata") and state:  # a module's
                    message = f"self.{name} was saved, but setup did not make it, so it is not restored."
                    warnings.warn(message, stacklevel=1)
            elif node.kind in SELF_SAVING or (node.kind is Kind.TENSOR and not node.is_registered):
                try:
                    load_state_into(node.value, state)
                except (RuntimeError, ValueError, KeyError) as error:
                    raise misfit(name, error) from error

    @contextmanager
    def keeping_structure(self) -> Iterator[None]:
        """Afterwards each module holds the very layers and parameters that it held, which the optimizers know."""
        self.walk()
        modules = [node for node in self._nodes if node.kind is Kind.MODULE]
        try:
            yield
        finally:
            for node in modules:
                set_members(node.value, node.kind, node.members or {})


def misfit(name: str, error: Exception) -> TaskError:
    """Returns the error for a saved state that the object of this name cannot take."""
    return TaskError(
        f"The saved state of self.{name} does not fit what setup built: {error}\n"
        "setup has to build the same thing from the same config."
    )
