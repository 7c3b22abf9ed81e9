"""A workload's training as people write it without tuner."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

from scripts.gpu_benchmark.workloads import WORKLOADS, loss_of


@cache
def _datasets(name: str) -> tuple[TensorDataset, TensorDataset]:
    return WORKLOADS[name].datasets()


class PlainLoop:
    """A `DataLoader` with pinned memory, the default AdamW, and no wait for the device within an epoch."""

    def __init__(self, config: dict[str, Any], device: torch.device) -> None:
        self._workload = WORKLOADS[config["workload"]]
        self._device = device
        train, valid = _datasets(config["workload"])
        is_pinned = device.type == "cuda"
        self._train = DataLoader(train, self._workload.batch_size, shuffle=True, pin_memory=is_pinned)
        self._valid = DataLoader(valid, self._workload.batch_size, pin_memory=is_pinned)
        self._model = self._workload.model(config["dropout"]).to(device)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=config["lr"])

    def train_epoch(self) -> None:
        self._model.train()
        for batch in self._train:
            self._optimizer.zero_grad()
            self._loss(batch).backward()
            self._optimizer.step()

    @torch.no_grad()
    def evaluate(self) -> float:
        self._model.eval()
        return float(sum(map(self._loss, self._valid)) / len(self._valid))

    def _loss(self, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, labels = (tensor.to(self._device, non_blocking=True) for tensor in batch)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._workload.precision == "bf16"):
            return loss_of(self._model, inputs, labels)
