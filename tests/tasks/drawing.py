"""Functions whose scores depend on every random number that they draw. The file is also a script."""

import enum
import itertools
import json
import optparse
import os
import random
import tempfile
import time
from dataclasses import dataclass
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


def draws_after_some_reports(config):
    for epoch in range(load(tuner.get_checkpoint())["epoch"], 4):
        report(random.random(), {"epoch": epoch + 1})
        if epoch == 1:
            random.random()


def decays_after_its_report(config):
    state = {"rate": 1} | load(tuner.get_checkpoint())
    epoch = state["epoch"]
    while epoch < 4:
        report(state["rate"], state | {"epoch": epoch + 1})
        state["rate"] *= 0.5
        epoch += 1


class Shuffler:
    def __init__(self):
        self.names = list(range(9))
        self.order = np.arange(9)

    def first(self):
        random.shuffle(self.names)
        np.random.shuffle(self.order)
        self.calls = getattr(self, "calls", 0) + 1
        return 100 * self.calls + 10 * self.names[0] + self.order[0]


def shuffles_in_place(config):
    shuffler = Shuffler()
    for epoch in range(load(tuner.get_checkpoint())["epoch"], 4):
        report(shuffler.first(), {"epoch": epoch + 1})


def runs_out_of_patience(config):
    history = kept = []
    bad_epochs = 0
    for epoch in range(load(tuner.get_checkpoint())["epoch"], 9):
        history.append(random.random())
        report(sum(kept), {"epoch": epoch + 1})
        bad_epochs += history[-1] < 1
        if bad_epochs == 4:
            break


def reports_before_it_trains(config):
    state = {"weights": [0.0]} | load(tuner.get_checkpoint())
    weights = np.array(state["weights"])
    step = state["epoch"]
    while True:
        if step % config.get("every", 1) == 0:
            report(weights[0] + random.random(), {"epoch": step, "weights": weights.tolist()})
        weights += random.random()
        step += 1
        if step > 3 * config.get("every", 1):
            break


def forgets_its_momentum(config):
    momentum = np.zeros(3)
    for epoch in range(load(tuner.get_checkpoint())["epoch"], 4):
        momentum += 1
        report(momentum[0], {"epoch": epoch + 1})


def repeats_an_epoch(config):
    for epoch in range(max(0, load(tuner.get_checkpoint())["epoch"] - 2), 4):
        report(epoch, {"epoch": epoch + 1})


def reports_within_an_epoch(config):
    for epoch in range(load(tuner.get_checkpoint())["epoch"], 2):
        for example in random.sample(range(2), 2):
            report(example, {"epoch": epoch + 1})


def keeps_an_iterator(config):
    examples = itertools.cycle(range(3))
    for epoch in range(load(tuner.get_checkpoint())["epoch"], 4):
        report(next(examples), {"epoch": epoch + 1})


def has_a_setup_of_its_own(config):
    """Only the baseline and the split matter. The rest differs between any two setups."""
    state = {"weights": [0]} | load(tuner.get_checkpoint())
    first = state["epoch"]
    baseline = first + 0.5
    began = time.time()
    process = os.getpid() + first
    files = [os.path.join(tempfile.gettempdir(), f"attempt-{first}", "data.csv")]
    if not first and config.get("draws_only_at_first"):
        np.random.rand(9)
    split = np.random.rand(9) if config.get("is_array") else np.random.permutation(99).tolist()
    for epoch in range(first, 4):
        assert began <= time.time() and process == os.getpid() + first and files
        report(baseline + split[0], {"epoch": epoch + 1, "weights": [epoch]})


def never_reads_its_counter(config):
    done = load(tuner.get_checkpoint())["epoch"]
    skipped = 0 if config.get("starts_over") else done
    for _ in range(4 - skipped):
        done += 1
        report(done, {"epoch": done})


class Phase(enum.Enum):
    WARMUP = 1
    MAIN = 2


def rebinds(config):
    choices = {
        "enum": tuple(Phase),
        "function": (lambda: abs, lambda: round),
        "builtin": (abs, round),
        "class": (Sampler, Shuffler),
        "object": (Path(), object()),
    }
    before, after = choices[config["kind"]]
    current = before
    for epoch in range(load(tuner.get_checkpoint())["epoch"], 4):
        report(int(current is after), {"epoch": epoch + 1})
        current = after


@dataclass(slots=True)
class Slotted:
    count: int = 0


class WithDefault:
    count = 0


def counts_in_attributes(config):
    class Shared:
        count = 0

    counters = [Slotted(), WithDefault(), Shared]
    for epoch in range(load(tuner.get_checkpoint())["epoch"], 4):
        for counter in counters:
            counter.count += 1
        report(sum(counter.count for counter in counters), {"epoch": epoch + 1})


def has_a_loop_of_one_line(config):
    def train(epoch):
        report(random.random(), {"epoch": epoch + 1})
        return epoch + 1

    epoch = load(tuner.get_checkpoint())["epoch"]
    while epoch < 4: epoch = train(epoch)  # noqa: E701  # fmt: skip


def shuffles_a_table(config):
    import pandas as pd

    table = pd.DataFrame({"number": range(9), "name": list("abcdefghi")})
    for epoch in range(load(tuner.get_checkpoint())["epoch"], 4):
        table = table.sample(frac=1)
        report(table["number"].iloc[0], {"epoch": epoch + 1})


def changes_a_librarys_number(config):
    estimator = optparse.Values({"weights": np.zeros(2), "updates": 0})  # any class of a library will do
    for epoch in range(load(tuner.get_checkpoint())["epoch"], 4):
        estimator.updates += 1
        report(estimator.updates, {"epoch": epoch + 1})


def unfreezes(config):
    import torch

    state = {"weight": 1.0} | load(tuner.get_checkpoint())
    weight = torch.tensor(state["weight"])
    optimizer = torch.optim.SGD([weight], 0.1)
    for epoch in range(state["epoch"], 4):
        if epoch == 0:
            weight.requires_grad_(True)
        weight.square().backward()
        if (epoch + 1) % config.get("steps_every", 1) == 0:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        report(weight.item(), {"epoch": epoch + 1, "weight": weight.item()})


def trains_with_torch(config):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(2, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.Linear(4, 1)
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])
    workers = {"num_workers": 1, "persistent_workers": True} if config.get("has_workers") else {}
    loader = torch.utils.data.DataLoader(torch.randn(8, 2), 4, shuffle=True, **workers)
    batch = next(iter(torch.utils.data.DataLoader(loader.dataset)))
    first = 0
    if folder := tuner.get_checkpoint():
        state = torch.load(folder / "state.pt")
        first = state["epoch"]
        model.load_state_dict(state["model"])
        if not config.get("forgets"):
            optimizer.load_state_dict(state["optimizer"])
    for epoch in range(first, 4):
        for batch in loader:
            loss = model(batch).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        note("epochs", epoch + 1)
        with tempfile.TemporaryDirectory() as folder:
            state = {"epoch": epoch + 1, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, Path(folder, "state.pt"))
            tuner.report({"score": loss}, checkpoint=folder)
        scheduler.step()


if __name__ == "__main__":
    random.seed(0)
    np.random.seed(0)
    draws_before_its_loop({})
