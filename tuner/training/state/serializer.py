"""Saves what a task holds by name, and restores it."""

from __future__ import annotations

import copy
import io
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.utils.data import Dataset

from tuner.training.data.batches import on_device
from tuner.training.introspection.kinds import (
    SCALAR_TYPES,
    SELF_SAVING,
    Kind,
    is_parameter,
    only_trains,
)
from tuner.training.ranks import Ranks
from tuner.training.state.blueprints import BlueprintWriter
from tuner.training.state.changes import Changes, save_task_state
from tuner.training.state.exports import is_module_internal
from tuner.training.state.gradient_hooks import GradientHooks
from tuner.training.state.graph import Node
from tuner.training.state.modes import set_modes
from tuner.training.state.optimizers import restore_groups, save_groups
from tuner.training.state.outer_values import OuterValues
from tuner.training.state.pickles import SetupEstimators
from tuner.training.state.rebuilding import BlueprintReader
from tuner.training.state.registry import StateOwner, StateRegistry, misfit
from tuner.training.state.symbols import Symbols
from tuner.training.state.tensors import SetupTensors, is_plain
from tuner.training.state.values import (
    Array,
    compact,
    digest,
    map_tensors,
    overwrite,
    placed,
    placement_of,
    state_of,
)


def _is_unsaved_iterator(node: Node) -> bool:
    """Returns whether the node is an iterator whose position no checkpoint holds. A file is taken for a log."""
    if node.kind is not Kind.OPAQUE or node.scope.is_transient or node.scope.is_delegated:
        return False
    return isinstance(node.value, Iterator) and not isinstance(node.value, io.IOBase | Dataset)


class StateSerializer:
    """A saved state is the values of the objects that setup made, plus blueprints of what came later.

    Args:
        task: The task, which need not be set up yet.
        registry: Finds what it holds.
        device: Where the trial trains.
    """

    def __init__(self, task: StateOwner, registry: StateRegistry, device: torch.device) -> None:
        self.anchors: dict[str, Any] = {"task": task}  # the loop's own objects, which saved ones may refer to
        self._task = task
        self._registry = registry
        self._device = device
        self.mark_setup()

    def mark_setup(self) -> None:
        """Takes what the task holds now as what setup makes."""
        self._registry.mark_setup()
        self._tensors = SetupTensors(self._registry.baseline)
        self._estimators = SetupEstimators(self._registry.baseline)
        self.outer_values = OuterValues(self._task, self._registry.baseline)
        self._hooks = GradientHooks(self._registry.parameters())
        self._symbols = Symbols(type(self._task), {type(node.value) for node in self._registry.baseline})

    def _saved_nodes(self, *, weights_only: bool) -> Iterator[Node]:
        for node in self._registry.graph:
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
        self._registry.discover()
        is_as_set_up = self._registry.graph is self._registry.baseline
        writer = self._writer()
        changes = Changes(self._registry.baseline, self._registry.transient, weights_only=weights_only)
        plain_changes = Changes(
            self._registry.baseline, self._registry.transient, weights_only=weights_only, plain=True
        )
        nodes = list(self._saved_nodes(weights_only=weights_only))
        held = {node.name: state_of(node.value) for node in nodes}
        stateful = [node.name for node in nodes if node.kind is Kind.STATEFUL]
        saved = {
            "held": held,
            "placement": {name: placement_of(held[name], self._device) for name in stateful},
            "unexported": [node.name for node in nodes if node.kind is Kind.GENERATOR],
            "task_state": save_task_state(self._task.state, writer),
            "changes": changes.save(writer, is_as_set_up=is_as_set_up),
            "plain_changes": plain_changes.save(writer, is_as_set_up=is_as_set_up),
            "unsaved": [*changes.unsaved, *plain_changes.unsaved],
            "outer_values": self.outer_values.save(),
            "estimators": self._estimators.save(),
            "tensors": self._tensors.save(weights_only=weights_only),
            "plain": {node.name: compact(node.value) for node in self._registry.graph if self._is_exported(node)},
            "blueprints": writer.blueprints,
        }
        if not weights_only:
            saved |= self._save_for_training(nodes, writer, with_gradients=with_gradients)
        return saved

    def _writer(self) -> BlueprintWriter:
        return BlueprintWriter(
            self._registry.baseline,
            self._registry.graph,
            self.anchors,
            self._registry.shared,
            self._symbols,
            self._device,
        )

    def _reader(self, saved: dict[str, Any]) -> BlueprintReader:
        blueprints = saved["blueprints"]
        return BlueprintReader(
            blueprints, self._registry.baseline, self._registry.graph, self.anchors, self._symbols, self._device
        )

    def plain_values(self) -> dict[str, Any]:
        """Returns a copy of the plain values that have changed since setup, and of those in `self.state`."""
        writer = self._writer()
        return {
            "plain_changes": Changes(
                self._registry.baseline, self._registry.transient, weights_only=False, plain=True
            ).save(writer),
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
        changes = Changes(self._registry.baseline, self._registry.transient, weights_only=weights_only, plain=True)
        changes.restore(saved["plain_changes"], reader, undoes_all=True, removes=True)
        self.outer_values.restore(saved["outer_values"])

    def _save_for_training(self, nodes: list[Node], writer: BlueprintWriter, *, with_gradients: bool) -> dict[str, Any]:
        """Returns what a checkpoint has beyond the weights."""
        parameters = self._registry.parameters()
        gradients = {}
        for name, parameter in parameters.items():
            if with_gradients and parameter.grad is not None:
                gradients[name] = parameter.grad.detach()
        return {
            "groups": {node.name: save_groups(node.value, writer) for node in nodes if node.kind is Kind.OPTIMIZER},
            "requires_grad": self._tensors.requires_grad(),
            "gradient_hooks": self._hooks.save(parameters, writer),
            "in_eval_mode": [
                self._registry.names[id(module)] for module in self._registry.submodules if not module.training
            ],
            "gradients": gradients,
            "iterators": [node.name for node in self._registry.graph if _is_unsaved_iterator(node)],
        }

    def _is_exported(self, node: Node) -> bool:
        """Returns whether the node is a tensor outside any `state_dict` that training has made or changed."""
        if not is_plain(node) or node.scope.only_trains or self._is_bare_parameter(node):
            return False
        return not self._is_constant(node) and not is_module_internal(node, self._registry.baseline)

    def restore(self, saved: dict[str, Any], *, is_whole: bool = True, undoes_all: bool = True, rank: int = 0) -> None:
        """Gives the task a saved state: a checkpoint's, or weights.

        Args:
            saved: What `save` gave.
            is_whole: False if `start_epoch` is about to run again, and the state will be restored once more after it.
            undoes_all: Whether tensors and modules that the task has gained since are taken away, outside modules too,
                and plain values there are put back.
            rank: The constants of rank 0 are not forced on other ranks.
        """
        self._registry.walk()
        if saved["changes"] is None:
            self._restore_values_only(saved, is_whole=is_whole)
            return
        reader = self._reader(saved)
        is_checkpoint = "groups" in saved
        changes = Changes(self._registry.baseline, self._registry.transient, weights_only=not is_checkpoint)
        changes.restore(saved["changes"], reader, undoes_all=undoes_all, removes=is_whole)
        if undoes_all and saved["plain_changes"] is not None:
            self._restore_plain_changes(saved, reader, weights_only=not is_checkpoint)
        try:
            self._task.state = reader.read(saved["task_state"])
        except LookupError as error:
            raise misfit("state", error) from error
        self._registry.walk()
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
        self._registry.load_states(held, is_whole=is_whole)
        if is_checkpoint:
            self._restore_flags(saved)
            self._hooks.restore(self._registry.parameters(), saved["gradient_hooks"], reader)
        self._registry.walk()

    def _restore_groups(self, saved: dict[str, Any], reader: BlueprintReader) -> None:
        for name, groups in saved["groups"].items():
            node = self._registry.graph.by_name.get(name)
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
            node = self._registry.baseline.by_id.get(id(parameter))
            if node is not None and self._tensors.is_weight(parameter) and node.name not in saved["requires_grad"]:
                raise LookupError(f"it did not train self.{node.name}")

    def _restore_flags(self, saved: dict[str, Any]) -> None:
        self._tensors.set_requires_grad(saved["requires_grad"])
        in_eval_mode = set(saved["in_eval_mode"])
        set_modes(
            [(module, self._registry.names[id(module)] not in in_eval_mode) for module in self._registry.submodules]
        )
        for name, parameter in self._registry.parameters().items():
            gradient = saved["gradients"].get(name)
            parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)

    def _restore_values_only(self, saved: dict[str, Any], *, is_whole: bool) -> None:
        """Restores the `state_dict`s and `self.state`, where nothing is known of how the task's structure changed."""
        self._registry.load_states(saved["held"], is_whole=is_whole)
        state = copy.deepcopy(saved["state"])
        if self._device.type != "cpu":
            for key, value in state.items():
                state[key] = on_device(value, getattr(self._task.state.get(key), "device", self._device))
        self._task.state.clear()
        self._task.state.update(state)

    def own_tensors(self, ranks: Ranks) -> dict[str, Array]:
        """Returns the plain tensors that differ from those of rank 0. Every rank has to call this, after `save`."""
        if ranks.size == 1:
            return {}
        tensors = {
            node.name: node.value for node in self._registry.graph if is_plain(node) and not self._is_constant(node)
        }
        digests = {name: digest(tensor) for name, tensor in tensors.items()}
        first = ranks.from_first(lambda: digests)
        differing = {name: compact(tensor) for name, tensor in tensors.items() if digests[name] != first.get(name)}
        return dict(map_tensors(differing, torch.Tensor.cpu))

    def load_own_tensors(self, tensors: dict[str, Array]) -> None:
        """Loads what `own_tensors` gave."""
        for name, values in tensors.items():
            node = self._registry.graph.by_name.get(name)
            if node is not None and node.kind is Kind.TENSOR:
                overwrite(node.value, values)

    def _is_constant(self, node: Node) -> bool:
        made_in_setup = self._registry.baseline.by_id.get(id(node.value))
        return made_in_setup is not None and self._tensors.is_constant(made_in_setup.name)
