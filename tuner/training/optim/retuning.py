"""Lets a checkpoint resume under another config, as in population based training (Jaderberg et al. 2017).

Optimizers and schedulers keep their hyperparameters in their `state_dict`s, so loading one would bring the old config's
values back. Each saved value is therefore merged with what the old and the new `setup` made of it.
Functions are retuned by the same rule, so this module does not import torch.
"""

from __future__ import annotations

import math
from typing import Any

Hyperparameters = dict[str, Any]  # by the name of the optimizer or scheduler

# The rates that torch's schedulers move, each with the rate that they start from.
_FIRST_RATES = {"lr": "initial_lr", "_last_lr": "base_lrs"}


def hyperparameters_of(owners: dict[str, Any]) -> Hyperparameters:
    """Returns the plain values in the `state_dict`s of optimizers and schedulers, which are given by name."""
    found = {}
    for name, owner in owners.items():
        state = owner.state_dict()
        if isinstance(state, dict) and "param_groups" in state:
            state = {"param_groups": [{**group, "params": None} for group in state["param_groups"]]}
        found[name] = plain(state)
    return found


def retuned(saved: Any, old: Any, new: Any) -> Any:
    """Returns a saved state with the new config's hyperparameters.

    A value that training has left alone is replaced. A float that it has moved, such as a decayed rate, is scaled, so
    that its schedule continues from where it is. Anything else that training has changed stays. So do floats that
    stand in a list, which may be weights, and those that a scheduler moves besides the rate.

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
    if plain(saved) == old and not isinstance(saved, dict | list) and not hasattr(saved, "ndim"):
        return new
    if all(isinstance(value, dict) for value in (saved, old, new)):
        return _retuned_dict(saved, old, new)
    if all(isinstance(value, list) for value in (saved, old, new)):
        if len(old) != len(new) and plain(saved) == old:
            return new
        merged = [retuned(*values) for values in zip(saved, old, new, strict=False)]
        return merged + saved[len(merged) :]  # the task may have added parameter groups since
    return saved


def _retuned_dict(saved: dict[Any, Any], old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, Any]:
    if old.keys() != new.keys() and plain(saved) == old:
        return type(saved)(new)  # such as the Counter of a MultiStepLR's milestones
    merged = saved.copy()
    for key in saved.keys() & old.keys() & new.keys():
        # A warm-up may start at zero, so the rate that torch's schedulers start from is the better measure.
        base = _FIRST_RATES.get(key, key)
        if base not in old or base not in new:
            base = key
        has_moved = plain(saved[key]) != old[key]
        is_rate = key in _FIRST_RATES and not isinstance(saved[key], dict)  # and not a scheduler of that name
        if is_rate and (has_moved or base != key) and old[base]:
            merged[key] = _scaled(saved[key], old[base], new[base])
        elif hasattr(saved[key], "ndim") and isinstance(old[key], float) and not has_moved:
            merged[key] = saved[key] * 0 + new[key]  # of the same kind, and on the same device
        elif has_moved and isinstance(old[key], float) and "initial_lr" not in old:
            merged[key] = _scaled(saved[key], old[key], new[key])
        else:
            merged[key] = retuned(saved[key], old[key], new[key])
    return merged


def _scaled(saved: Any, old: Any, new: Any) -> Any:
    """Returns a number, or each in a list, changed by the factor between the old and the new one."""
    if all(isinstance(value, list) for value in (saved, old, new)):
        scaled = [_scaled(*values) for values in zip(saved, old, new, strict=False)]
        return scaled + saved[len(scaled) :]
    are_numbers = all(isinstance(value, int | float) and math.isfinite(value) for value in (plain(saved), old, new))
    return saved / old * new if are_numbers and old and old != new else saved


def plain(value: Any) -> Any:
    """Returns a copy that can be compared and saved, with None for anything but containers, numbers and text."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, tuple):
        return tuple(plain(item) for item in value)
    if getattr(value, "ndim", None) == 0:
        return value.item()
    if isinstance(value, int | float | str):
        return value
    return None
