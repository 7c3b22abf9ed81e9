"""Finds what a task holds, saves it by name and restores it."""

from __future__ import annotations

import copy
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from tuner.errors import TaskError
from tuner.training.data.batches import on_device
from tuner.training.data.datasets import with_wrapped
from tuner.training.data.loader import Loader
from tuner.training.introspection.kinds import (
    CONTAINERS,
    SCALAR_TYPES,
    SELF_SAVING,
    Kind,
    is_parameter,
    kind_of,
    only_trains,
)
from tuner.training.introspection.members import members_of, set_members
from tuner.training.ranks import Ranks
from tuner.training.state.blueprints import BlueprintWriter
from tuner.training.state.changes import Changes, save_task_state
from tuner.training.state.exports import is_module_internal
from tuner.training.state.gradient_hooks import GradientHooks
from tuner.training.state.graph import MAX_ITEMS, Node, StateGraph
from tuner.training.state.modes import set_modes
from tuner.training.state.optimizers import OptimizerWatch, outermost, restore_groups, save_groups
from tuner.training.state.outer_values import OuterValues
from tuner.training.state.pickles import SetupEstimators
from tuner.training.state.rebuilding import BlueprintReader
from tuner.training.state.symbols import Symbols
from tuner.training.state.tensors import SetupTensors, is_plain
from tuner.training.state.values import (
    Array,
    compact,
    digest,
    load_state_into,
    map_tensors,
    overwrite,
    placed,
    placement_of,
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


def _is_unsaved_iterator(node: Node) -> bool:
    """Returns whether the node is an iterator whose position no checkpoint holds. A file is taken for a log."""
    if node.kind is not Kind.OPAQUE or node.scope.is_transient or node.scope.is_delegated:
        return False
    return isinstance(node.value, Iterator) and not isinstance(node.value, io.IOBase | Dataset)


class StateRegistry:
    """The modules, optimizers, schedulers, tensors and generators of one task.

    `discover` finds them. `mark_setup` notes what setup made, which every later setup makes again; a saved state is
    the values of those objects, plus blueprints of what came later.

    Args:
        task: The task, which need not be set up yet.
        stepped: The schedulers that the loop steps, by cadence. Those that the task adds later are saved.
        device: Where the trial trains.
    """

    def __init__(self, task: StateOwner, stepped: dict[str, list[Any]], device: torch.device) -> None:
        self.registered: list[Any] = []
        self.loaders: WeakSet[Loader] = WeakSet()
        self._stepped = stepped
        self._task = task
        self.anchors: dict[str, Any] = {"task": task}  # the loop's own objects, which saved ones may refer to
        self._device = device
        self._optimized: list[torch.Tensor] = []
        self._cached: dict[int, Any] = {}
        self.names: dict[int, str] = {}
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
        held_before = {identity for identity, name in self.names.items() if not _is_only_registered(name)}
        self._find()
        dropped = set()
        for identity in held_before.intersection(map(id, self.optimizers)):
            if _is_only_registered(self.names[identity]):
                dropped.add(identity)
        if dropped:
            self.registered[:] = [each for each in self.registered if id(each) not in dropped]
            self._find()

    def _find(self) -> None:
        """Walks the task anew."""
        transient = self._task.transient
        if isinstance(transient, str):
            transient = [transient]
        self._transient = tuple(transient)

        self._shared = set(self._cached)
        for dataset in with_wrapped(*(loader.dataset for loader in self.loaders)):
            if kind_of(dataset) not in SELF_SAVING:
                self._shared.add(id(dataset))

        extras = {REGISTERED: self.registered, STEPPED: self._stepped, OPTIMIZED: self._optimized}
        self._graph = StateGraph(self._task, extras, self._transient, self._shared)
        self._sort_nodes()

    def _sort_nodes(self) -> None:
        """Lists the objects of the latest walk by what they are."""
        self._nodes = [node for node in self._graph if node.kind in SELF_SAVING]
        self.names = {id(node.value): node.name for node in self._nodes}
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
        self._find()
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                self._optimized += [each for each in group["params"] if id(each) not in self._graph.by_id]
        if self._optimized:
            self._find()
        self._baseline = self._graph
        self._tensors = SetupTensors(self._baseline)
        self._estimators = SetupEstimators(self._baseline)
        self.outer_values = OuterValues(self._task, self._baseline)
        self._hooks = GradientHooks(self.parameters())
        self._symbols = Symbols(type(self._task), {type(node.value) for node in self._baseline})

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
            for node in self._graph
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
        return {node.name for node in self._graph if id(node.value) not in self._baseline.by_id}

    def generator_states(self) -> dict[str, Any]:
        """Returns the state of each random generator that the task holds, by name."""
        return {node.name: state_of(node.value) for node in self._nodes if node.kind is Kind.GENERATOR}

    def _saved_nodes(self, *, weights_only: bool) -> Iterator[Node]:
        for node in self._graph:
            if node.scope.is_transient or node.is_registered:
                continue
            if weights_only and node.scope.only_trains:
                continue
            if node.kind is Kind.TENSOR:
                if self._is_bare_parameter(node):
                    yield node
            elif node.kind in SELF_SAVING and not (weights_only and only_trains(node.value)):
                yield node

    def _is_bare_parameter(self, node: Node) -> bool:
        """One that was trainable after setup stays a parameter while it is frozen."""
        if is_lazy(node.value):
            return False
        return is_parameter(node.value) or self._tensors.is_weight(node.value)

    def save(self, *, weights_only: bool = False, with_gradients: bool = False) -> dict[str, Any]:
        """Returns the task's state. Its tensors are the task's own, and not copies.

        Args:
            weights_only: Whether to leave out what only training needs.
            with_gradients: Whether to include the gradients that the parameters have now.
        """
        self.discover()
        writer = self._writer()
        changes = Changes(self._baseline, self._transient, weights_only=weights_only)
        plain_changes = Changes(self._baseline, self._transient, weights_only=weights_only, plain=True)
        nodes = list(self._saved_nodes(weights_only=weights_only))
        held = {node.name: state_of(node.value) for node in nodes}
        stateful = [node.name for node in nodes if node.kind is Kind.STATEFUL]
        saved = {
            "held": held,
            "placement": {name: placement_of(held[name], self._device) for name in stateful},
            "unexported": [node.name for node in nodes if node.kind is Kind.GENERATOR],
            "task_state": save_task_state(self._task.state, writer),
            "changes": changes.save(writer),
            "plain_changes": plain_changes.save(writer),
            "unsaved": [*changes.unsaved, *plain_changes.unsaved],
            "outer_values": self.outer_values.save(),
            "estimators": self._estimators.save(),
            "tensors": self._tensors.save(weights_only=weights_only),
            "plain": {node.name: compact(node.value) for node in self._graph if self._is_exported(node)},
            "blueprints": writer.blueprints,
        }
        if not weights_only:
            saved |= self._save_for_training(nodes, writer, with_gradients=with_gradients)
        return saved

    def _writer(self) -> BlueprintWriter:
        return BlueprintWriter(self._baseline, self._graph, self.anchors, self._shared, self._symbols, self._device)

    def _reader(self, saved: dict[str, Any]) -> BlueprintReader:
        blueprints = saved["blueprints"]
        return BlueprintReader(blueprints, self._baseline, self._graph, self.anchors, self._symbols, self._device)

    def plain_values(self) -> dict[str, Any]:
        """Returns a copy of the plain values that have changed since setup, and of those in `self.state`."""
        writer = self._writer()
        return {
            "plain_changes": Changes(self._baseline, self._transient, weights_only=False, plain=True).save(writer),
            "outer_values": self.outer_values.save(),
            "state": {
                key: value
                for key, value in self._task.state.items()
                if type(key) is str and type(value) in SCALAR_TYPES
            },
            "state_keys": [key for key in self._task.state if type(key) is str],
            "blueprints": writer.blueprints,
        }

    def load_plain_values(self, saved: dict[str, Any]) -> None:
        """Restores what `plain_values` gave."""
        self._restore_plain_changes(saved, self._reader(saved), weights_only=False)
        state = self._task.state
        for key, value in list(state.items()):
            if type(key) is str and type(value) in SCALAR_TYPES and key not in saved["state_keys"]:
                del state[key]
        state.update({key: value for key, value in saved["state"].items() if type(state.get(key)) in SCALAR_TYPES})

    def _restore_plain_changes(self, saved: dict[str, Any], reader: BlueprintReader, *, weights_only: bool) -> None:
        changes = Changes(self._baseline, self._transient, weights_only=weights_only, plain=True)
        changes.restore(saved["plain_changes"], reader, undoes_all=True, removes=True)
        self.outer_values.restore(saved["outer_values"])

    def _save_for_training(self, nodes: list[Node], writer: BlueprintWriter, *, with_gradients: bool) -> dict[str, Any]:
        """Returns what a checkpoint has beyond the weights."""
        parameters = self.parameters()
        gradients = {}
        for name, parameter in parameters.items():
            if with_gradients and parameter.grad is not None:
                gradients[name] = parameter.grad.detach()
        return {
            "groups": {node.name: save_groups(node.value, writer) for node in nodes if node.kind is Kind.OPTIMIZER},
            "requires_grad": self._tensors.requires_grad(),
            "gradient_hooks": self._hooks.save(parameters, writer),
            "in_eval_mode": [self.names[id(module)] for module in self.submodules if not module.training],
            "gradients": gradients,
            "iterators": [node.name for node in self._graph if _is_unsaved_iterator(node)],
        }

    def _is_exported(self, node: Node) -> bool:
        """Returns whether the node is a tensor outside any `state_dict` that training has made or changed."""
        if not is_plain(node) or node.scope.only_trains or self._is_bare_parameter(node):
            return False
        return not self._is_constant(node) and not is_module_internal(node, self._baseline)

    def restore(self, saved: dict[str, Any], *, is_whole: bool = True, undoes_all: bool = True, rank: int = 0) -> None:
        """Gives the task a saved state: a checkpoint's, or weights.

        Args:
            saved: What `save` gave.
            is_whole: False if `start_epoch` is about to run again, and the state will be restored once more after it.
            undoes_all: Whether tensors and modules that the task has gained since are taken away, outside modules too,
                and plain values there are put back.
            rank: The constants of rank 0 are not forced on other ranks.
        """
        self._find()
        if saved["changes"] is None:
            self._restore_values_only(saved, is_whole=is_whole)
            return
        reader = self._reader(saved)
        is_checkpoint = "groups" in saved
        changes = Changes(self._baseline, self._transient, weights_only=not is_checkpoint)
        changes.restore(saved["changes"], reader, undoes_all=undoes_all, removes=is_whole)
        if undoes_all and saved["plain_changes"] is not None:
            self._restore_plain_changes(saved, reader, weights_only=not is_checkpoint)
        try:
            self._task.state = reader.read(saved["task_state"])
        except LookupError as error:
            raise misfit("state", error) from error
        self._find()
        try:
            self._estimators.restore(saved["estimators"])
        except LookupError as error:
            raise misfit(", self.".join(saved["estimators"]), error) from error
        self._tensors.reshape(saved["tensors"])
        self._tensors.restore(saved["tensors"], with_constants=rank == 0)
        if is_checkpoint:
            self._restore_groups(saved, reader)
        held = dict(saved["held"])
        for name, placement in saved["placement"].items():
            held[name] = placed(held[name], placement, self._device)
        self.load_states(held, is_whole=is_whole)
        if is_checkpoint:
            self._restore_flags(saved)
            self._hooks.restore(self.parameters(), saved["gradient_hooks"], reader)
        self._find()

    def _restore_groups(self, saved: dict[str, Any], reader: BlueprintReader) -> None:
        for name, groups in saved["groups"].items():
            node = self._graph.by_name.get(name)
            if node is None or node.kind is not Kind.OPTIMIZER:
                continue
            try:
                for group in node.value.param_groups:
                    self._check_known(group["params"], saved)
                restore_groups(node.value, groups, reader)
            except LookupError as error:
                raise misfit(name, error) from error

    def _check_known(self, parameters: Iterable[torch.Tensor], saved: dict[str, Any]) -> None:
        """A parameter that an edited setup adds would otherwise drop out of its optimizer in silence."""
        for parameter in parameters:
            node = self._baseline.by_id.get(id(parameter))
            if node is not None and self._tensors.is_weight(parameter) and node.name not in saved["requires_grad"]:
                raise LookupError(f"it did not train self.{node.name}")

    def _restore_flags(self, saved: dict[str, Any]) -> None:
        self._tensors.set_requires_grad(saved["requires_grad"])
        in_eval_mode = set(saved["in_eval_mode"])
        set_modes([(module, self.names[id(module)] not in in_eval_mode) for module in self.submodules])
        for name, parameter in self.parameters().items():
            gradient = saved["gradients"].get(name)
            parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)

    def _restore_values_only(self, saved: dict[str, Any], *, is_whole: bool) -> None:
        """Restores the `state_dict`s and `self.state`, where nothing is known of how the task's structure changed."""
        self.load_states(saved["held"], is_whole=is_whole)
        state = copy.deepcopy(saved["state"])
        if self._device.type != "cpu":
            for key, value in state.items():
                state[key] = on_device(value, getattr(self._task.state.get(key), "device", self._device))
        self._task.state.clear()
        self._task.state.update(state)

    def load_states(self, states: dict[str, Any], *, is_whole: bool = True) -> None:
        """Loads each state into the object of its name."""
        for name, state in states.items():
            node = self._graph.by_name.get(name)
            if node is None:
                if is_whole and hasattr(state, "_metadata") and state:  # a module's
                    message = f"self.{name} was saved, but setup did not make it, so it is not restored."
                    warnings.warn(message, stacklevel=1)
            elif node.kind in SELF_SAVING or (node.kind is Kind.TENSOR and not node.is_registered):
                try:
                    load_state_into(node.value, state)
                except (RuntimeError, ValueError, KeyError) as error:
                    raise misfit(name, error) from error

    def own_tensors(self, ranks: Ranks) -> dict[str, Array]:
        """Returns the plain tensors that differ from those of rank 0. Every rank has to call this, after `save`."""
        if ranks.size == 1:
            return {}
        tensors = {node.name: node.value for node in self._graph if is_plain(node) and not self._is_constant(node)}
        digests = {name: digest(tensor) for name, tensor in tensors.items()}
        first = ranks.from_first(lambda: digests)
        differing = {name: compact(tensor) for name, tensor in tensors.items() if digests[name] != first.get(name)}
        return dict(map_tensors(differing, torch.Tensor.cpu))

    def load_own_tensors(self, tensors: dict[str, Array]) -> None:
        """Loads what `own_tensors` gave."""
        for name, values in tensors.items():
            node = self._graph.by_name.get(name)
            if node is not None and node.kind is Kind.TENSOR:
                overwrite(node.value, values)

    def _is_constant(self, node: Node) -> bool:
        made_in_setup = self._baseline.by_id.get(id(node.value))
        return made_in_setup is not None and self._tensors.is_constant(made_in_setup.name)

    @contextmanager
    def keeping_structure(self) -> Iterator[None]:
        """Afterwards each module holds the very layers and parameters that it held, which the optimizers know."""
        self._find()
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
