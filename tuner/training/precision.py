"""`loop.precision`, `loop.kernels` and `loop.compile`."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from tuner.spec.settings import Loop

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


def choose_kernels(loop: Loop) -> None:
    """Sets every flag, so that none is left over from the trial before."""
    is_deterministic = loop.kernels == "deterministic"
    torch.set_float32_matmul_precision("high" if loop.precision == "tf32" else "highest")
    torch.backends.cudnn.allow_tf32 = loop.precision != "fp32"
    torch.backends.cudnn.benchmark = loop.kernels == "benchmark"
    torch.backends.cudnn.deterministic = is_deterministic
    if is_deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if is_deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(is_deterministic)


def compile_in_place(module: torch.nn.Module, loop: Loop) -> None:
    """What `Module.compile` does, so that names stay. That method silently skips torch's own, such as Sequential."""

    def call(*arguments: Any, **options: Any) -> Any:
        return module._call_impl(*arguments, **options)

    module._compiled_call_impl = torch.compile(call, mode=loop.compile if isinstance(loop.compile, str) else None)


def autocast(loop: Loop, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, _HALF[loop.precision]) if loop.precision in _HALF else nullcontext()


def gradient_scaler(loop: Loop, device: torch.device) -> torch.amp.GradScaler | None:
    return torch.amp.GradScaler(device.type) if loop.precision == "fp16" else None
