"""The numbers of one update: the named terms that a loss function returns, and the gradients' norm and clipping."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from itertools import groupby
from typing import Any

import torch

from tuner.errors import TaskError
from tuner.spec.settings.blocks import Loop

LossFunction = Callable[[Any], Any]
Terms = dict[str, torch.Tensor]
NUMBER_TYPES = (torch.Tensor, float, int)


def named_terms(returned: Any) -> Mapping[str, Any]:
    """Returns what a loss function returned, by name. A model's output object may have the loss as an attribute."""
    if isinstance(returned, Mapping):
        return returned
    return {"loss": getattr(returned, "loss", returned)}


def terms_with_loss(returned: Any) -> Mapping[str, Any]:
    """Returns the named terms, of which one has to be the loss."""
    terms = named_terms(returned)
    if not isinstance(terms.get("loss"), NUMBER_TYPES):
        got = f"a dict of {list(terms)}" if terms is returned else type(returned).__name__
        raise TaskError(f'A loss function returns a tensor, or a dict with one under "loss"; got {got}.')
    return terms


def mean_of(value: Any) -> torch.Tensor:
    """Returns the mean of a tensor in at least single precision, or a plain number as a tensor on the CPU."""
    if not isinstance(value, torch.Tensor):
        return torch.tensor(float(value), dtype=torch.float64, device="cpu")
    if value.dtype not in (torch.float32, torch.float64):
        value = value.float()
    if value.ndim:
        return value.mean()
    return value


def copied_mean(value: Any) -> torch.Tensor:
    """Returns the detached mean in memory of its own. A CUDA graph writes each batch's outputs over the last one's."""
    mean = mean_of(value)
    if mean is value:
        return mean.detach().clone()
    return mean.detach()


def weighted_mean(means_and_sizes: list[tuple[torch.Tensor, int]]) -> torch.Tensor:
    """Returns the mean of one term over the batches that have it and that count for something."""
    counted = [(mean, size) for mean, size in means_and_sizes if size] or means_and_sizes[:1]
    if len(counted) == 1:
        return counted[0][0]
    if not all(mean.is_cpu for mean, _ in counted):
        counted = [(mean.float(), size) for mean, size in counted]  # a plain number's float64 is not for every device
    total = sum(size for _, size in counted)
    return reduce(torch.add, [mean * (size / total) for mean, size in counted])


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
    if gradients[0].device.type in ("cpu", "cuda") and len({gradient.get_device() for gradient in gradients}) == 1:
        # Grouping by device, as get_total_norm does, takes longer than the sums of a small model.
        norm: torch.Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        return norm
    return torch.nn.utils.get_total_norm(gradients)


def clip(gradients: list[torch.Tensor], norm: torch.Tensor, loop: Loop) -> None:
    """Applies `loop.clip_norm` and then `loop.clip_value`, in place."""
    if loop.clip_norm:
        factor = (loop.clip_norm / (norm + 1e-6)).clamp(max=1)
        for _, on_device in groupby(gradients, key=torch.Tensor.get_device):
            group = list(on_device)
            torch._foreach_mul_(group, factor.to(group[0].device))
    if loop.clip_value:
        for gradient in gradients:
            gradient.clamp_(-loop.clip_value, loop.clip_value)
