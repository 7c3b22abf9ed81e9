"""The curves of torch's schedulers. A fork can change their height, and has to keep their shape."""

from __future__ import annotations

import math
import sys
from contextlib import suppress
from typing import Any

from tuner.training.optim.retuning import plain

_RATES = frozenset({"optimizer", "base_lrs", "max_lrs", "min_lrs", "default_min_lr", "eta_min", "_last_lr"})
_SAMPLED_STEPS = sorted({0, *(round(1.05**power) for power in range(350))})  # up to 25 million


def is_scheduler(value: Any) -> bool:
    """Returns whether this is one of torch's schedulers."""
    module = sys.modules.get("torch.optim.lr_scheduler")
    return module is not None and module.LRScheduler in type(value).__mro__


def shape_of(value: Any) -> Any:
    """Returns a scheduler's settings without its rates. It calls a `LambdaLR`'s functions, which may have state."""
    if is_scheduler(value):
        members = {name: member for name, member in vars(value).items() if name not in _RATES}
        return [type(value).__name__, {name: shape_of(member) for name, member in members.items()}]
    if isinstance(value, list):
        return list(map(shape_of, value))
    if not callable(value):
        return repr(plain(value))
    # By its results, since its closure may hold the whole config.
    factors = []
    with suppress(Exception):  # past its end
        for step in _SAMPLED_STEPS:
            factors.append(repr(float(value(step))))
    return factors


def keep_floor(scheduler: Any, old: dict[str, Any]) -> None:
    """Puts a scaled rate back onto its cosine, whose `eta_min` has not been scaled with it.

    Args:
        scheduler: A fork's, with its own values.
        old: Its `state_dict` in a fresh setup of the parent.
    """
    for inner, inner_old in zip(getattr(scheduler, "_schedulers", ()), old.get("_schedulers", ()), strict=False):
        keep_floor(inner, inner_old)
    if "eta_min" not in old or not {"T_max", "T_i"} & old.keys():
        return
    done = scheduler.T_cur / scheduler.T_i if "T_i" in old else scheduler.last_epoch / scheduler.T_max
    share = (1 + math.cos(math.pi * done)) / 2
    for group, base, old_base in zip(
        scheduler.optimizer.param_groups, scheduler.base_lrs, old["base_lrs"], strict=False
    ):
        parents = old["eta_min"] + (old_base - old["eta_min"]) * share
        own = scheduler.eta_min + (base - scheduler.eta_min) * share
        # If the rate is elsewhere, something other than this cosine has set it.
        is_on_curve = old_base and math.isclose(group["lr"], parents / old_base * base)
        if is_on_curve and not math.isclose(group["lr"], own):
            group["lr"] = own
