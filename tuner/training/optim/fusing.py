"""Fused optimizers, which step all parameters in one kernel and can skip a step without the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

FUSED_ON: dict[type[Optimizer], tuple[str, ...]] = {
    Adam: ("cpu", "cuda"),
    AdamW: ("cpu", "cuda"),
    SGD: ("cpu", "cuda"),
    Adagrad: ("cpu",),
}
MOMENTS = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "sum"}  # of the parameter's shape


def fuse(optimizer: Optimizer) -> None:
    """Makes a new optimizer fused, if torch has that for its class and the task has not chosen an implementation."""
    if type(optimizer) not in FUSED_ON:
        return
    for options in (optimizer.defaults, *optimizer.param_groups):
        if options["fused"] is not None or options["foreach"] is not None or options["differentiable"]:
            return
    for options in (optimizer.defaults, *optimizer.param_groups):
        options["fused"] = True
    optimizer.register_step_pre_hook(_before_step)


def is_fused(optimizer: Optimizer) -> bool:
    """Returns whether the optimizer's step runs on the device alone."""
    return type(optimizer) in FUSED_ON and all(group.get("fused") for group in optimizer.param_groups)


def can_skip_on_device(optimizer: Optimizer) -> bool:
    """Returns whether `step_unless` can take the optimizer's next step, with the gradients as they are."""
    if not is_fused(optimizer) or _has_hooks(optimizer):
        return False
    _unfuse_where_unfit(optimizer)
    # A parameter's first step makes its state, which fused SGD would leave uninitialised if it skipped that step.
    with_state = [group for group in optimizer.param_groups if group.get("momentum") != 0]
    has_state = all(parameter in optimizer.state for group in with_state for parameter in _with_gradient(group))
    return has_state and is_fused(optimizer)


def step_unless(optimizers: Sequence[Optimizer], is_skipped: torch.Tensor) -> None:
    """Steps fused optimizers, which change nothing if the tensor is 1. `GradScaler` skips a step in the same way."""
    for optimizer in optimizers:
        vars(optimizer)["found_inf"] = is_skipped
        try:
            optimizer.step()
        finally:
            del vars(optimizer)["found_inf"]


def _has_hooks(optimizer: Optimizer) -> bool:
    """Returns whether the task has hooks on the optimizer's step, which must not run for an update that is skipped."""
    hooks = [*optimizer._optimizer_step_pre_hooks.values(), *optimizer._optimizer_step_post_hooks.values()]
    return any(hook is not _before_step for hook in hooks)


def _before_step(optimizer: Optimizer, arguments: Any, options: Any) -> None:
    if "found_inf" not in vars(optimizer):  # or else `can_skip_on_device` has just looked
        _unfuse_where_unfit(optimizer)


def _unfuse_where_unfit(optimizer: Optimizer) -> None:
    """Takes groups back to torch's default. Only the gradients show whether the kernels fit, so this runs at a step."""
    for group in optimizer.param_groups:
        if group.get("fused") and not _fits(optimizer, group):
            group["fused"] = None
            for parameter in group["params"]:  # the default counts steps on the host
                if "step" in (state := optimizer.state.get(parameter, {})):
                    state["step"] = state["step"].cpu()


def _with_gradient(group: dict[str, Any]) -> list[torch.Tensor]:
    return [parameter for parameter in group["params"] if parameter.grad is not None]


def _fits(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    stepped = _with_gradient(group)
    # Fused SGD makes the momentum of all parameters at once, and fails on one that joins later.
    if type(optimizer) is SGD and len({parameter in optimizer.state for parameter in stepped}) > 1:
        return False
    may_use_cuda = "cuda" in FUSED_ON[type(optimizer)]
    for parameter in stepped:
        gradient: Any = parameter.grad
        if type(parameter) not in (nn.Parameter, torch.Tensor) or gradient.layout is not torch.strided:
            return False
        if parameter.is_cpu:  # whose kernels for half precision lose small steps that the default keeps
            has_kernel = parameter.dtype in (torch.float32, torch.float64)
        else:
            has_kernel = may_use_cuda and parameter.is_cuda and parameter.is_floating_point()
        moments = [held for name, held in optimizer.state.get(parameter, {}).items() if name in MOMENTS]
        if not has_kernel or not _are_laid_out_alike([parameter, gradient, *moments]):
            return False
    return True


def _are_laid_out_alike(tensors: list[torch.Tensor]) -> bool:
    """The kernels walk through memory and ignore strides. A model's may change after its optimizer's state is made."""
    if all(map(torch.Tensor.is_contiguous, tensors)):
        return True
    return all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in tensors)
