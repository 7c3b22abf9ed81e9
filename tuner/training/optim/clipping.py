"""The norm and the clipping of gradients, sparse ones included."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from tuner.spec.settings.blocks import Loop


def gradient_values(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Returns dense tensors that share memory with the gradients."""
    values = []
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is not None and gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            values.append(parameter.grad.values())
        elif gradient is not None:
            values.append(gradient)
    return values


def total_norm(gradients: list[torch.Tensor]) -> torch.Tensor:
    """Returns the 2-norm of all gradients together."""
    if all(gradient.is_cpu for gradient in gradients):
        # On a CPU, grouping by device as get_total_norm does takes longer than the sums of a small model.
        return torch.stack(torch._foreach_norm(gradients)).norm()
    return torch.nn.utils.get_total_norm(gradients)


def clip(gradients: list[torch.Tensor], norm: float, loop: Loop) -> None:
    """Applies `loop.clip_norm` and then `loop.clip_value`, in place."""
    if loop.clip_norm and norm > loop.clip_norm:
        torch._foreach_mul_(gradients, loop.clip_norm / (norm + 1e-6))
    if loop.clip_value:
        for gradient in gradients:
            gradient.clamp_(-loop.clip_value, loop.clip_value)
