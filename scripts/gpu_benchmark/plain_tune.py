"""python -m scripts.gpu_benchmark.plain_tune WORKLOAD EPOCHS GPU_SHARE FOLDER

An endless random search as a Ray Tune script, with actor reuse. It saves no model. Each trial notes its start and its
evaluations in the file `marks` in the folder.
"""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path
from typing import Any

import ray
from ray import tune


def train(config: dict[str, Any]) -> None:
    import torch

    from scripts.gpu_benchmark.plain_loop import PlainLoop

    def mark() -> None:
        with Path(config["folder"], "marks").open("a") as file:
            file.write(f"{tune.get_context().get_trial_id()} {time.time()}\n")

    mark()
    loop = PlainLoop(config, torch.device("cuda" if ray.get_gpu_ids() else "cpu"))
    for _ in range(config["epochs"]):
        loop.train_epoch()
        loss = loop.evaluate()
        mark()
        tune.report({"loss": loss})


if __name__ == "__main__":
    workload, epochs, share, folder = sys.argv[1:]
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = "16"  # so that Tune starts all of its actors at once
    ray.init(address="local", include_dashboard=False)
    space = {"lr": tune.loguniform(1e-4, 3e-3), "dropout": tune.uniform(0.01, 0.3)}
    tune.Tuner(
        tune.with_resources(train, {"cpu": 1, "gpu": float(share)}),
        param_space={"workload": workload, "epochs": int(epochs), "folder": folder, **space},
        tune_config=tune.TuneConfig(num_samples=-1, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=folder, verbose=0),
    ).fit()
