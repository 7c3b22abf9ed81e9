"""One model as a task and as a function. Each evaluation says which values its last step has really used."""

import math

import torch
from torch import nn
from torch.optim import lr_scheduler

import tuner

EPOCHS = 5
FLOOR = 0.005


def build(config):
    activation = getattr(nn, config["activation"])()
    model = nn.Sequential(nn.Linear(4, config["width"]), activation, nn.Dropout(config["dropout"]))
    model.append(nn.Linear(config["width"], 1))
    nn.init.normal_(model[0].weight, std=config["scale"])
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=config["momentum"])
    return model, optimizer, lr_scheduler.LambdaLR(optimizer, lambda epoch: epoch / EPOCHS)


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


def scheduled(config):
    """Every key but `lr` moves a schedule that counts steps."""
    weight = nn.Parameter(torch.ones(1))
    optimizers = {name: torch.optim.SGD([weight], lr=config["lr"]) for name in ("lr", "closure", "warm", "by_hand")}
    schedulers = {
        "lr": lr_scheduler.OneCycleLR(optimizers["lr"], config["lr"], total_steps=config["total"]),
        "closure": lr_scheduler.LambdaLR(optimizers["closure"], lambda step: 1 - step / config["end"]),
        "warm": lr_scheduler.LinearLR(optimizers["warm"], total_iters=config["warm"]),
    }
    parts = [*optimizers.values(), *schedulers.values()]
    first = steps = 0
    if folder := tuner.get_checkpoint():
        weight.data, states, first, steps = torch.load(folder / "state.pt", weights_only=False)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
    for epoch in range(first, 3):
        for _ in range(8 // config["batch"]):
            steps += 1
            optimizers["by_hand"].param_groups[0]["lr"] = config["lr"] / steps
            weight.grad = weight.detach().clone()
            for part in parts:
                part.step()
        torch.save((weight.data, [part.state_dict() for part in parts], epoch + 1, steps), "state.pt")
        peak = optimizers["lr"].param_groups[0]["max_lr"]
        tuner.report({"loss": weight.item(), "lr": peak}, checkpoint="state.pt")


class Batched(tuner.Task):
    """Its batch size sets its scheduler's length, and it never reads its `unused`."""

    def setup(self, config, trial):
        self.config = config
        self.model = nn.Linear(4, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=config["lr"])
        self.train_data = trial.loader(list(torch.eye(4)), batch_size=config["batch"])
        trial.schedule(lr_scheduler.CosineAnnealingLR(self.optimizer, trial.total_steps, eta_min=FLOOR))

    def loss(self, batch):
        return loss_of(self.model, batch * self.config["gain"])

    def evaluate(self, trial):
        share = (1 + math.cos(math.pi * trial.progress)) / 2
        rate = {"lr": FLOOR + (self.optimizer.param_groups[0]["lr"] - FLOOR) / share if share else self.config["lr"]}
        return {"loss": loss_of(self.model, torch.eye(4)).item(), **rate}


class Unfreezing(tuner.Task):
    """Its third step adds groups at a third of the first rate, at a tenth of the present one, and at a constant."""

    def setup(self, config, trial):
        self.config = config
        self.model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(4)))
        self.optimizer = torch.optim.SGD(self.model[0].parameters(), lr=config["lr"], momentum=config["momentum"])
        self.pull = None

    def train_step(self, trial):
        groups = self.optimizer.param_groups
        if trial.steps == 2:
            self.pull = 0.3 * self.config["lr"]
            for layer, rate in zip(self.model[1:], [self.config["lr"] / 3, groups[0]["lr"] / 10, 0.002], strict=True):
                self.optimizer.add_param_group({"params": layer.parameters(), "lr": rate})
        self.optimizer.zero_grad()
        loss_of(self.model, torch.ones(1, 1)).backward()
        self.optimizer.step()
        for group in groups[::2]:
            group["lr"] /= math.pi

    def evaluate(self, trial):
        metrics = {"loss": loss_of(self.model, torch.ones(1, 1)).item()}
        if self.pull:
            first, third, tenth, constant = (group["lr"] for group in self.optimizer.param_groups)
            shares = [third * 3, tenth * 10 * math.pi**trial.steps, first * math.pi**trial.steps, self.pull / 0.3]
            errors = [share / self.config["lr"] - 1 for share in shares] + [constant - 0.002]
            metrics["error"] = max(map(abs, errors))
        return metrics
