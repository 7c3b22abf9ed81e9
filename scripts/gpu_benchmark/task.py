"""Any of the workloads as a task."""

from __future__ import annotations

from typing import Any

import tuner
from scripts.gpu_benchmark.workloads import WORKLOADS, loss_of


class Benchmarked(tuner.Task):
    def setup(self, config: dict[str, Any], trial: tuner.Trial) -> None:
        workload = WORKLOADS[config["workload"]]
        train, valid = trial.cached(config["workload"], workload.datasets)
        self.train_data = trial.loader(train, batch_size=workload.batch_size, shuffle=True)
        self.valid_data = trial.loader(valid, batch_size=workload.batch_size)
        self.model = trial.prepare(workload.model(config["dropout"]))
        self.optimizers = trial.optimizers(self.model, {"name": "AdamW", "lr": config["lr"]})

    def loss(self, batch: Any) -> Any:
        return loss_of(self.model, *batch)
