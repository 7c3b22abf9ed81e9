"""One weight that counts the steps, and scores that the config dictates."""

import os
import random
import time

import torch
from notes import note
from torch.utils.data import TensorDataset

import tuner


class Scripted(tuner.Task):
    def setup(self, config, trial):
        self.config = config
        self.model = trial.prepare(torch.nn.Linear(1, 1, bias=False))
        torch.nn.init.zeros_(self.model.weight)
        self.model.register_buffer("ballast", torch.zeros(config["ballast"]))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1)
        self.train_data = trial.loader(TensorDataset(torch.ones(2, 1)), batch_size=1)
        if not trial.is_loading:
            print(f"setting up trial {trial.number}")
            facts = {"dtype": str(torch.get_default_dtype()), "leak": os.environ.get("LEAK"), "draw": random.random()}
            note(
                "setups", trial=trial.number, seed=trial.seed, fold=trial.fold, threads=torch.get_num_threads(), **facts
            )

    def loss(self, batch):
        time.sleep(self.config["sleep"])
        fault = self.config["fault"] if self.trial.steps >= self.config["fault_step"] else None
        if fault == "raise":
            raise ValueError(f"no good at step {self.trial.steps}")
        if fault == "memory":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        if fault == "exit":
            raise SystemExit(3)
        if fault == "leak":
            torch.set_default_dtype(torch.float64)
            os.environ["LEAK"] = "yes"
            os.chdir("/")
        return -self.model(batch[0]).sum() * (float("nan") if fault == "nan" else 1)

    def evaluate(self, trial):
        epochs, scores = round(self.model.weight.item() / 2), self.config["scores"]
        if self.config["fault"] == "silent":
            return {"scor": 1}
        if trial.is_final:
            return {"score": 1000, "weight": self.model.weight}
        return {"score": scores[epochs - 1] if scores else self.config["x"] + epochs / 100 + trial.fold / 10}
