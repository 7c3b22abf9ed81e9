"""Functions whose scores depend on every random number that they draw. The file is also a script."""

import itertools
import json
import random
import tempfile
from pathlib import Path

import numpy as np
from functions import note

import tuner

NOISE = np.random.RandomState(3)


class Sampler:
    def __init__(self):
        self.generator = np.random.default_rng(1)


def report(score, state):
    note("epochs", state["epoch"])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "state.json").write_text(json.dumps(state))
        tuner.report({"score": score}, checkpoint=Path(folder, "state.json"))


def load(folder):
    if folder is None:
        return {"epoch": 0}
    [file] = folder.iterdir()
    return json.loads(file.read_text())


def draws_before_its_loop(config):
    epoch = load(tuner.get_checkpoint())["epoch"]
    with tempfile.TemporaryDirectory():
        split = random.random() + np.random.rand()
    while epoch < 4:
        epoch += 1
        shuffle = random.random()
        for phase in ("train", "valid"):
            if phase == "valid":
                report(split + shuffle + np.random.rand(), {"epoch": epoch})


def saves_its_generator(config):
    state = load(tuner.get_checkpoint())
    if "random" in state:
        random.setstate((3, tuple(state["random"]), None))
    for epoch in range(state["epoch"], 4):
        report(random.random(), {"epoch": epoch + 1, "random": random.getstate()[1]})


def has_its_own_generators(config):
    import torch

    torch.manual_seed(0)
    first = load(tuner.get_checkpoint())["epoch"]
    loader = torch.utils.data.DataLoader(range(99), shuffle=True, generator=torch.Generator().manual_seed(2))
    fit(first, loader, Sampler(), lambda: float(torch.rand(())))


def fit(first, loader, sampler, dropout):
    for epoch in range(first, 4):
        report(int(next(iter(loader))) + sampler.generator.random() + NOISE.rand() + dropout(), {"epoch": epoch + 1})


def logs_after_its_report(config):
    for epoch in range(load(tuner.get_checkpoint())["epoch"], 4):
        report(random.random(), {"epoch": epoch + 1})
        note("logs", epoch)


def calls_in_its_condition(config):
    epochs = list(range(load(tuner.get_checkpoint())["epoch"]))
    while len(epochs) < 4:
        epochs.append(len(epochs))
        report(random.random(), {"epoch": len(epochs)})


def draws_after_some_reports(config):
    for epoch in range(load(tuner.get_checkpoint())["epoch"], 4):
        report(random.random(), {"epoch": epoch + 1})
        if epoch == 2:
            random.random()


def decays_after_its_report(config):
    state = {"rate": 1} | load(tuner.get_checkpoint())
    for epoch in range(state["epoch"], 4):
        report(state["rate"], state | {"epoch": epoch + 1})
        state["rate"] *= 0.5


def steps_a_scheduler_after_its_report(config):
    import torch

    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1)]), 10)
    for epoch in range(load(tuner.get_checkpoint())["epoch"], 4):
        report(epoch, {"epoch": epoch + 1})
        scheduler.optimizer.step()
        scheduler.step()


def reports_within_an_epoch(config):
    for epoch in range(load(tuner.get_checkpoint())["epoch"], 4):
        for place, example in enumerate(random.sample(range(4), 4)):
            if place == 1:
                report(example, {"epoch": epoch})


def keeps_an_iterator(config):
    examples = itertools.cycle(range(3))
    for epoch in range(load(tuner.get_checkpoint())["epoch"], 4):
        report(next(examples), {"epoch": epoch + 1})


def shuffles_in_place(config):
    order = list(range(9))
    for epoch in range(load(tuner.get_checkpoint())["epoch"], 4):
        random.shuffle(order)
        report(order[0], {"epoch": epoch + 1})


if __name__ == "__main__":
    random.seed(0)
    np.random.seed(0)
    draws_before_its_loop({})
