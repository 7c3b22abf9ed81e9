"""Tells the gradients that await an optimizer's step from those that are left over from one.

A checkpoint holds neither. That does no harm if they are left over, as in a loop that starts with `zero_grad`.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cache
from typing import Any
from weakref import WeakSet

_VERSION_AT_STEP = "_tuner_version_at_step"  # an attribute of a gradient. torch counts a tensor's changes in place
_optimizers: WeakSet[Any] = WeakSet()


def _gradients(optimizer: Any) -> Iterator[Any]:
    gradients = (parameter.grad for group in optimizer.param_groups for parameter in group["params"])
    return (gradient for gradient in gradients if gradient is not None)


def _on_step(stepped: Any, *_: object) -> None:
    # Any optimizer's step settles them all: a GAN's generator leaves gradients on its discriminator too.
    _optimizers.add(stepped)
    for optimizer in _optimizers:
        for gradient in _gradients(optimizer):
            setattr(gradient, _VERSION_AT_STEP, gradient._version)


@cache
def _add_hook() -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(_on_step)


def watch_steps() -> None:
    """Follows every optimizer's steps from now on, if the code has imported torch."""
    if "torch" in sys.modules:
        _add_hook()


def pending_gradients(optimizer: Any) -> list[float]:
    """Returns the norms of the optimizer's gradients that have grown since the latest step."""
    if not _add_hook.cache_info().currsize:
        return []
    pending = [grad for grad in _gradients(optimizer) if getattr(grad, _VERSION_AT_STEP, None) != grad._version]
    return [norm for gradient in pending if (norm := float(gradient.norm()))]
