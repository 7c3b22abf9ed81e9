"""`trial.prepare`: makes a module ready for the trial's device and ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from tuner.errors import TaskError
from tuner.spec.settings.blocks import Loop
from tuner.training.precision import compile_in_place
from tuner.training.ranks import Ranks
from tuner.training.state.task_modes import TaskModes

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True, kw_only=True)
class ModulePreparer:
    """Moves, synchronises, freezes and compiles modules."""

    loop: Loop
    device: torch.device
    ranks: Ranks
    modes: TaskModes
    may_compile: bool

    def prepare(self, module: M, *, frozen: bool) -> M:
        if self.loop.sync_batchnorm and self.ranks.size > 1:
            if self.device.type == "cpu":
                raise TaskError("torch's SyncBatchNorm works on GPUs only. Remove loop.sync_batchnorm, or use GPUs.")
            module = nn.SyncBatchNorm.convert_sync_batchnorm(module)
        module.to(self.device)
        self.ranks.copy_from_first([*module.parameters(), *module.buffers()])
        if frozen:
            self.modes.freeze(module)
        if self.loop.compile and self.may_compile:
            compile_in_place(module, self.loop)
        return module
