"""Gives a task's trial its settings of torch, and puts back those that it has changed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any

import torch

from tuner.runners.processes.state import process_state_kept
from tuner.spec.settings.blocks import Loop
from tuner.training.compiling import compiled_graphs_for
from tuner.training.precision import choose_kernels

# What has an `fp32_precision` since torch 2.9. Each inherits from the one above it, so the general ones come first.
_PRECISION_OWNERS = (
    "backends",
    "backends.cudnn",
    "backends.mkldnn",
    "backends.cuda.matmul",
    "backends.cudnn.conv",
    "backends.cudnn.rnn",
    "backends.mkldnn.matmul",
    "backends.mkldnn.conv",
    "backends.mkldnn.rnn",
)


@contextmanager
def isolated(loop: Loop) -> Iterator[None]:
    """Runs a trial with these settings, and then restores the process's folder, environment, streams and torch."""
    with process_state_kept(), torch_settings_for(loop):
        yield


@contextmanager
def torch_settings_for(loop: Loop) -> Iterator[None]:
    """Gives torch the kernels that a trial asks for, and afterwards undoes what the trial has set there itself."""
    dtype = torch.get_default_dtype()
    device = torch.get_default_device()
    threads = torch.get_num_threads()
    choose_kernels(loop)
    precisions = _fp32_precisions()
    try:
        with (
            compiled_graphs_for(loop),
            torch.enable_grad(),
            torch.autograd.set_detect_anomaly(torch.is_anomaly_enabled()),
        ):
            yield
    finally:
        torch.set_default_dtype(dtype)
        torch.set_num_threads(threads)
        if torch.get_default_device() != device:
            torch.set_default_device(None)
        for owner, precision in precisions:
            if owner.fp32_precision != precision:
                owner.fp32_precision = precision


def _fp32_precisions() -> list[tuple[Any, str]]:
    precisions = []
    for path in _PRECISION_OWNERS:
        with suppress(AttributeError):
            owner = attrgetter(path)(torch)
            precisions.append((owner, owner.fp32_precision))
    return precisions
