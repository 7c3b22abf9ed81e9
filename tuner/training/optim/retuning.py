"""Lets a checkpoint resume under another config, as in population based training (Jaderberg et al. 2017).

Optimizers and schedulers keep their hyperparameters in their `state_dict`s, so loading one would bring the old config's
values back. Each saved value is therefore merged with what the old and the new `setup` made of it.
"""

from __future__ import annotations

from typing import Any

import torch

Hyperparameters = dict[str, Any]  # by the name of the optimizer or scheduler


def hyperparameters_of(owners: dict[str, Any]) -> Hyperparameters:
    """Returns the plain values in the `state_dict`s of optimizers and schedulers, which are given by name."""
    found = {}
    for name, owner in owners.items():
        state = owner.state_dict()
        if isinstance(state, dict) and "param_groups" in state:
            state = {"param_groups": [{**group, "params": None} for group in state["param_groups"]]}
        found[name] = _plain(state)
    return found


def retuned(saved: Any, old: Any, new: Any) -> Any:
    """Returns a saved state with the new config's hyperparameters.

    A value that training has left alone is replaced. A learning rate that a scheduler has moved is scaled, so that
    the schedule continues from where it is. Anything else that training has changed stays.

    Args:
        saved: The state, or a part of it.
        old: The same part of `hyperparameters_of` after the old config's `setup`.
        new: Likewise, after the new config's.

    Example:
        >>> retuned({"lr": 0.25, "momentum": 0.9}, {"lr": 1.0, "momentum": 0.9}, {"lr": 2.0, "momentum": 0.5})
        {'lr': 0.5, 'momentum': 0.5}
    """
    if old == new:
        return saved
    if _plain(saved) == old and not isinstance(saved, dict | list | torch.Tensor):
        return new
    if all(isinstance(value, dict) for value in (saved, old, new)):
        return _retuned_dict(saved, old, new)
    if all(isinstance(value, list) for value in (saved, old, new)):
        if len(old) != len(new) and _plain(saved) == old:
            return new
        merged = [retuned(*values) for values in zip(saved, old, new, strict=False)]
        return merged + saved[len(merged) :]  # the task may have added parameter groups since
    return saved


def _retuned_dict(saved: dict[Any, Any], old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, Any]:
    if old.keys() != new.keys() and _plain(saved) == old:
        return type(saved)(new)  # such as the Counter of a MultiStepLR's milestones
    merged = saved.copy()
    for key in saved.keys() & old.keys() & new.keys():
        merged[key] = retuned(saved[key], old[key], new[key])
    # A warm-up may start at zero, so the rate that torch's schedulers start from is the better measure.
    base = "initial_lr" if "initial_lr" in old and "initial_lr" in new else "lr"
    if saved.get("lr") is not None and old.get(base) and new.get(base) not in (None, old[base]):
        merged["lr"] = saved["lr"] / old[base] * new[base]
    return merged


def _plain(value: Any) -> Any:
    """Returns a copy that can be compared and saved, with None for anything but containers, numbers and text."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, tuple):
        return tuple(_plain(item) for item in value)
    if getattr(value, "ndim", None) == 0:
        return value.item()
    if isinstance(value, int | float | str):
        return value
    return None
