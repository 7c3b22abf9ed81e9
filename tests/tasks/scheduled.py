"""A task whose score is flat almost at once, under a learning-rate schedule of each kind."""

import torch
from torch.optim import lr_scheduler
from torch.utils.data import TensorDataset

import tuner

OWN = {
    "multistep": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [20]),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 if epoch < 20 else 0.1),
    "warm-up": lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10),
}


class Scheduled(tuner.Task):
    def setup(self, config, trial):
        self.x = config["x"]
        self.model = trial.prepare(torch.nn.Linear(1, 1))
        self.optimizers = trial.optimizers(self.model, {"name": "SGD", "lr": 0.01, "schedule": config["schedule"]})
        if config["own"]:
            self.scheduler = trial.schedule(OWN[config["own"]](self.optimizers[0]), every="epoch")
        self.train_data = trial.loader(TensorDataset(torch.ones(1, 1)), batch_size=1)

    def loss(self, batch):
        return self.model(batch[0]).square().mean()

    def evaluate(self, trial):
        return {"score": self.x - 0.1**trial.steps}
