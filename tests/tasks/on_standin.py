import os
from pathlib import Path

import standin
import torch
import torch._dynamo

import tuner

torch._dynamo.config.recompile_limit = 77


class OnStandIn(tuner.Task):
    """Scores the process that it ran in, and may poison the device in training or in its final evaluation."""

    def setup(self, config, trial):
        self.fault = config["fault"]
        self.weight = torch.ones(1, device=trial.device)
        with Path(__file__).with_name(".workers").open("a") as notes:
            print([os.getpid(), torch._dynamo.config.recompile_limit], file=notes)
        torch._dynamo.config.recompile_limit = 1

    def train_step(self, trial):
        self.poison_if(self.fault == "training")

    def evaluate(self, trial):
        self.poison_if(self.fault == "final" and trial.is_final)
        return {"score": self.weight.sum()}

    def poison_if(self, is_due):
        if is_due:
            standin.Card.poison = "Triton Error [CUDA]: an illegal memory access was encountered"
            self.weight = self.weight + 1
