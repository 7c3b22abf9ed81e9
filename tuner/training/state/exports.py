"""Picks the tensors that make up the model, for `tuner best --export`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tuner.training.introspection.kinds import Kind
from tuner.training.introspection.members import NON_PERSISTENT_BUFFER
from tuner.training.state.graph import Node, StateGraph


def flat_tensors(state: Any, prefix: str = "") -> dict[str, torch.Tensor]:
    """The tensors and numeric arrays at any depth of a state, by dotted name."""
    tensors = {}
    if not isinstance(state, Mapping):
        state = dict(enumerate(state))
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            tensors[f"{prefix}{key}"] = value
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            tensors[f"{prefix}{key}"] = torch.from_numpy(value.copy())
        elif isinstance(value, Mapping | list | tuple):
            tensors |= flat_tensors(value, f"{prefix}{key}.")
    return tensors


def model_tensors(saved: dict[str, Any]) -> dict[str, torch.Tensor]:
    """What an export of a weights file holds."""
    held = {name: state for name, state in saved["held"].items() if name not in saved["unexported"]}
    trained = flat_tensors(held) | flat_tensors(saved["plain"])
    return trained or flat_tensors(saved["tensors"]["constants"])


def is_module_internal(node: Node, baseline: StateGraph) -> bool:
    """Whether a plain tensor is a module's cache or a metric's tally, which is no part of a model's weights."""
    attribute = node
    while attribute.owner is not None and attribute.owner.kind is not Kind.MODULE:
        attribute = attribute.owner
    if attribute.owner is None:
        return False
    if isinstance(attribute.key, tuple):
        return bool(attribute.key[0] == NON_PERSISTENT_BUFFER)
    if attribute.key.startswith("_") or hasattr(type(attribute.owner.value), "metric_state"):
        return True
    if attribute is not node:
        return False
    # What a forward pass leaves on its module was absent after setup, or was computed from the parameters.
    after_setup = baseline.by_name.get(node.name)
    return after_setup is None or bool(getattr(after_setup.value, "requires_grad", False))
