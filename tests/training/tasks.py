import torch
from torch import nn
from torch.utils.data import TensorDataset

import tuner

X = torch.randn(43, 4, generator=torch.Generator().manual_seed(0))
Y = X.sum(1, keepdim=True).tanh()


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


class Regression(tuner.Task):
    def setup(self, config, trial):
        self.config = config
        self.model = trial.prepare(network())
        self.train_data = trial.loader(TensorDataset(X, Y), batch_size=config.get("batch_size", 8))
        self.valid_data = trial.loader(TensorDataset(X, Y), batch_size=10)
        self.optimizers = trial.optimizers(self.model, config.get("optimizer", {"name": "SGD", "lr": 0.1}))

    def loss(self, batch):
        return (self.model(batch[0]) - batch[1]).square().mean()


class OneWeight(tuner.Task):
    """The gradient of each batch is its one value, and the learning rate is 1."""

    def setup(self, config, trial):
        self.weight = nn.Parameter(torch.zeros((), device=trial.device))
        self.optimizer = torch.optim.SGD([self.weight], lr=1)
        self.train_data = trial.loader(TensorDataset(torch.tensor(config["gradients"])), batch_size=1)

    def loss(self, batch):
        return self.weight * batch[0].sum()

    def evaluate(self, trial):
        return {"loss": self.weight}


def assert_same_weights(first, second, **tolerance):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), **{"rtol": 0, "atol": 0, **tolerance})
