"""`trial.prepare`, with `loop.precision`, `loop.kernels` and `loop.compile`."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import nn

from tuner.errors import TaskError
from tuner.spec.settings.blocks import Loop
from tuner.training.cache import TrialCache
from tuner.training.compiling import ModuleCompiler
from tuner.training.ranks import Ranks
from tuner.training.state.modes import TaskModes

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


def autocast(loop: Loop, device: torch.device) -> AbstractContextManager[Any]:
    """Returns the context in which a loss is computed."""
    if loop.precision in _HALF:
        return torch.autocast(device.type, _HALF[loop.precision])
    return nullcontext()


def gradient_scaler(loop: Loop, device: torch.device) -> torch.amp.GradScaler | None:
    """Returns a scaler if the precision needs one."""
    if loop.precision == "fp16":
        return torch.amp.GradScaler(device.type)
    return None


M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True, kw_only=True)
class ModulePreparer:
    """Moves, synchronises, freezes and compiles modules."""

    loop: Loop
    device: torch.device
    ranks: Ranks
    modes: TaskModes
    cache: TrialCache
    may_compile: bool

    @cached_property
    def _compiler(self) -> ModuleCompiler:
        return ModuleCompiler(self.loop)

    def prepare(self, module: M, *, frozen: bool) -> M:
        if self.loop.sync_batchnorm and self.ranks.size > 1:
            if self.device.type == "cpu":
                raise TaskError("torch's SyncBatchNorm works on GPUs only. Remove loop.sync_batchnorm, or use GPUs.")
            module = nn.SyncBatchNorm.convert_sync_batchnorm(module)
        self.cache.move(module, self.device)
        self.ranks.copy_from_first([*module.parameters(), *module.buffers()])
        if frozen:
            self.modes.freeze(module)
        if self.loop.compile and self.may_compile:
            self._compiler.compile_in_place(module)
        return module
