"""Optimizers from a block of the config."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from tuner.errors import TaskError, suggest
from tuner.record.values import dotted
from tuner.spec.settings.validation import Block, validated
from tuner.training.optim.fusing import fuse
from tuner.training.ranks import sparse_parameters

B = TypeVar("B", bound=Block)
OWN_KEYS = ("name", "sparse", "groups", "freeze", "schedule", "warm_start")
TAKES_SPARSE = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)
Named = dict[str, nn.Parameter]


def checked(model: type[B], written: Any, key: str) -> B:
    """Returns what is written under a key of the block, validated, or raises TaskError."""
    block, faults = validated(model, written)
    if block is None:
        raise TaskError("\n".join(f"trial.optimizers: {dotted((key, *path))}: {message}" for path, message in faults))
    return block


def _optimizer_class(name: Any) -> Any:
    own = {key: value for key, value in vars(torch.optim).items() if inspect.isclass(value) and key != "Optimizer"}
    for key, value in own.items():
        if key.lower() == str(name).lower():
            return value
    if "schedulefree" in str(name).lower() and str(name).isidentifier():
        name = f"schedulefree.{name}"
    module, _, attribute = str(name).replace(":", ".").rpartition(".")
    try:
        found: type[Optimizer] = getattr(import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        fix = f"{suggest(str(name), own)} Or write package.Class."
        if module:
            fix = f"It cannot be imported: {error}."
        raise TaskError(f"trial.optimizers: name: {name!r} is no optimizer. {fix}") from None
    return found


def _matching(patterns: Any, parameters: Named, key: str) -> set[str]:
    """Returns the names of the parameters that match. A pattern matches a whole name, or a module above it."""
    if isinstance(patterns, str):
        patterns = [patterns]
    found: set[str] = set()
    for pattern in patterns or ():
        names = {name for name in parameters if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not names:
            raise TaskError(
                f"trial.optimizers: {key}: the pattern {pattern!r} matches no parameter. "
                f"{suggest(pattern, parameters)} In a pattern, * stands for any text."
            )
        found |= names
    return found


def _group_options(groups: Any, parameters: Named) -> dict[str, dict[str, Any]]:
    """Returns each parameter's own options. Factors multiply; for the rest, the later group wins."""
    options: dict[str, dict[str, Any]] = {name: {} for name in parameters}
    for index, group in enumerate(groups or ()):
        if not isinstance(group, Mapping) or "match" not in group:
            raise TaskError(
                f"trial.optimizers: groups.{index}: expected a mapping like {{match: '*.bias', weight_decay: 0}}."
            )
        for name in _matching(group["match"], parameters, f"groups.{index}.match"):
            factor = options[name].get("lr_factor", 1) * group.get("lr_factor", 1)
            options[name].update(group, lr_factor=factor)
            del options[name]["match"]
    return options


def _build(
    block: Mapping[str, Any], parameters: Named, own_options: dict[str, dict[str, Any]], *, is_sparse: bool
) -> Optimizer:
    kind = _optimizer_class(block.get("name", "AdamW"))
    accepted = inspect.signature(kind).parameters
    takes_anything = any(option.kind is option.VAR_KEYWORD for option in accepted.values())
    options = {key: value for key, value in block.items() if key not in OWN_KEYS}
    options.update({key: tuple(value) for key, value in options.items() if isinstance(value, list)})
    groups: dict[str, dict[str, Any]] = {}  # parameters with equal options share a group
    for name, parameter in parameters.items():
        own = own_options[name]
        if is_sparse:  # a sparse optimizer has no weight decay, say, for a group to switch off
            own = {key: value for key, value in own.items() if key in accepted or key == "lr_factor"}
        group = groups.setdefault(repr(own), {"params": [], **own})
        group["params"].append(parameter)
    for key in {*options, *(key for group in groups.values() for key in group)} - {"params", "lr_factor"}:
        if key not in accepted and not takes_anything:
            raise TaskError(
                f"trial.optimizers: {kind.__name__} takes no {key!r}. {suggest(key, [*accepted, *OWN_KEYS])}"
            )
    optimizer: Optimizer = kind(list(groups.values()), **options)
    for group in optimizer.param_groups:
        if (factor := group.pop("lr_factor", 1)) != 1:
            group["lr"] *= factor
    fuse(optimizer)
    return optimizer


def _sparse_block(block: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the block for the sparse parameters' optimizer, with defaults from the dense one's."""
    kind = _optimizer_class(block.get("name", "AdamW"))
    shared = ("lr", "betas", "eps") if "Adam" in kind.__name__ else ("lr",)
    default = {key: block[key] for key in shared if key in block}
    own = block.get("sparse") or {}
    if "name" in own:
        return {key: value for key, value in default.items() if key == "lr"} | dict(own)
    name = kind.__name__ if kind in TAKES_SPARSE else "SparseAdam"
    return {**default, "name": name, **own}


def build_optimizers(module: nn.Module, block: Mapping[str, Any]) -> list[Optimizer]:
    """Returns one optimizer for the dense parameters and one for the sparse, where the module has them."""
    parameters = dict(module.named_parameters())
    for name in _matching(block.get("freeze"), parameters, "freeze"):
        parameters[name].requires_grad_(False)
    own_options = _group_options(block.get("groups"), parameters)
    sparse_weights = sparse_parameters([module])
    trainable = {name: weight for name, weight in parameters.items() if weight.requires_grad}
    dense = {name: weight for name, weight in trainable.items() if weight not in sparse_weights}
    sparse = {name: weight for name, weight in trainable.items() if weight in sparse_weights}
    optimizers = []
    if dense:
        optimizers.append(_build(block, dense, own_options, is_sparse=False))
    if sparse:
        optimizers.append(_build(_sparse_block(block), sparse, own_options, is_sparse=True))
    if not optimizers:
        raise TaskError("trial.optimizers: the module has no parameter left to train. Freeze less of it.")
    return optimizers
