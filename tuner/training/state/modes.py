"""Train and eval modes: of modules, of optimizers that have them, and of a whole task."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tuner.training.state.registry import StateRegistry


def set_modes(modes: Sequence[tuple[nn.Module, bool]]) -> None:
    """Gives each module its mode. Parents come first, since `train` reaches down and may be overridden."""
    for module, is_training in modes:
        if module.training != is_training:
            module.train(is_training)
    for module, is_training in modes:
        if module.training != is_training:  # it has a second parent
            module.training = is_training


def wake_pretrained(submodules: Iterable[nn.Module], optimizers: Iterable[Any]) -> None:
    """Puts a pretrained Hugging Face model in train mode if it is trained. `from_pretrained` leaves it in eval."""
    trained = {id(weight) for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]}
    for module in submodules:
        if module.training or not hasattr(type(module), "save_pretrained") or not getattr(module, "name_or_path", True):
            continue
        if any(weight.requires_grad and id(weight) in trained for weight in module.parameters()):
            module.train()


def has_modes(optimizer: Any) -> bool:
    """Whether the optimizer is schedule-free (Defazio et al. 2024): it trains at other weights than it evaluates."""
    return hasattr(optimizer, "train") and hasattr(optimizer, "eval")


def _is_in_train_mode(optimizer: Any) -> bool:
    return bool(optimizer.param_groups[0].get("train_mode", getattr(optimizer, "train_mode", True)))


def set_optimizer_modes(optimizers: Iterable[Any], *, training: bool) -> None:
    """Switches the optimizers that have modes, as schedule-free ones do."""
    for optimizer in filter(has_modes, optimizers):
        if training:
            optimizer.train()
        else:
            optimizer.eval()


@contextmanager
def evaluation_weights(optimizers: Iterable[Any]) -> Iterator[bool]:
    """Has schedule-free optimizers put their averaged weights in place, and yields whether any did.

    Their way back rounds, so the training weights are put back from a copy. Evaluating then never changes training.
    """
    switched = [optimizer for optimizer in optimizers if has_modes(optimizer) and _is_in_train_mode(optimizer)]
    parameters = [weight for optimizer in switched for group in optimizer.param_groups for weight in group["params"]]
    copies = [(weight, weight.detach().clone()) for weight in parameters if not is_lazy(weight)]
    for optimizer in switched:
        optimizer.eval()
    try:
        yield bool(switched)
    finally:
        for optimizer in switched:
            optimizer.train()
        with torch.no_grad():
            for parameter, values in copies:
                parameter.copy_(values)


class HasMode(Protocol):
    """A task, as far as its mode goes."""

    training: bool


class TaskModes:
    """Keeps `task.training` and the modes of the task's modules in step.

    Args:
        task: The task.
        registry: The task's state.
    """

    def __init__(self, task: HasMode, registry: StateRegistry) -> None:
        task.training = True  # on the instance from the start, or the first evaluation would look like a change to it
        self._task = task
        self._registry = registry
        self._frozen: list[nn.Module] = []
        self._modes_in_training: list[tuple[nn.Module, bool]] = []

    def is_training(self) -> bool:
        return self._task.training

    def eval(self) -> None:
        """Puts every module in eval mode."""
        if self._task.training:
            self._modes_in_training = [(module, module.training) for module in self._registry.submodules]
        for module in self._registry.modules:
            module.train(False)
        self._task.training = False

    def train(self) -> None:
        """Gives each submodule back the mode that it had before `eval`."""
        set_modes(self._modes_in_training)
        self._modes_in_training = []
        self._task.training = True

    def freeze(self, module: nn.Module) -> None:
        """Switches off the module's gradients, and puts it in eval mode."""
        self._frozen.append(module.requires_grad_(False).eval())

    def keep_frozen_in_eval_mode(self) -> None:
        """Undoes a `train()` that has reached a frozen module, unless the task has unfrozen it."""
        for module in self._frozen:
            if not any(parameter.requires_grad for parameter in module.parameters()):
                module.eval()
