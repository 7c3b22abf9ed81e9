"""One model as a task and as a function. Each evaluation says which values its last step has really used."""

import torch
from torch import nn

import tuner

EPOCHS = 5


def build(config):
    activation = getattr(nn, config["activation"])()
    model = nn.Sequential(nn.Linear(4, config["width"]), activation, nn.Dropout(config["dropout"]))
    model.append(nn.Linear(config["width"], 1))
    nn.init.normal_(model[0].weight, std=config["scale"])
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=config["momentum"])
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: epoch / EPOCHS)


def loss_of(model, inputs):
    return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()


def used(model, optimizer, epoch):
    group = optimizer.param_groups[0]
    values = {"momentum": group["momentum"], "dropout": model[2].p}
    return values | ({"lr": group["lr"] * EPOCHS / epoch} if epoch else {})


class Evolving(tuner.Task):
    def setup(self, config, trial):
        self.config = config
        self.model, self.optimizer, scheduler = build(config)
        trial.schedule(scheduler, every="step")
        self.noise = config["noise"]
        self.offset = nn.Parameter(torch.zeros(1))
        self.late = None
        self.copy = None

    def train_step(self, trial):
        self.late = self.late or torch.optim.SGD([self.offset], lr=self.config["lr"])
        self.used = used(self.model, self.optimizer, trial.steps) | {"noise": self.noise / 0.5**trial.steps}
        self.copy = self.copy or self.config["momentum"]
        self.used |= {"late": self.late.param_groups[0]["lr"], "copy": self.copy}
        self.optimizer.zero_grad()
        loss_of(self.model, torch.randn(16, 4) * (1 + self.noise)).backward()
        self.optimizer.step()
        self.noise *= 0.5

    def evaluate(self, trial):
        return {"loss": loss_of(self.model, torch.eye(4)).item(), **getattr(self, "used", {})}


def train(config):
    folder = tuner.get_checkpoint()
    model, optimizer, scheduler = build(config)
    first = 0
    if folder:
        saved = torch.load(folder / "state.pt")
        for part, state in zip((model, optimizer, scheduler), saved["states"], strict=True):
            part.load_state_dict(state)
        first = saved["epoch"]
    for epoch in range(first, EPOCHS):
        values = used(model, optimizer, epoch)
        optimizer.zero_grad()
        loss_of(model.train(), torch.randn(16, 4)).backward()
        optimizer.step()
        scheduler.step()
        states = [part.state_dict() for part in (model, optimizer, scheduler)]
        torch.save({"states": states, "epoch": epoch + 1}, "state.pt")
        tuner.report({"loss": loss_of(model.eval(), torch.eye(4)).item(), **values}, checkpoint="state.pt")
