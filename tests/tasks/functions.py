"""Plain functions to tune. Each notes the epochs that it really trains."""

import functools
import itertools
import json
import os
import random
import sys
import tempfile
from pathlib import Path

import numpy as np

import tuner


def note(name, value):
    with open(Path(__file__).with_name(f".{name}"), "a") as file:
        file.write(json.dumps(value) + "\n")


def score(config, epoch):
    if scores := config.get("scores"):
        return scores[epoch - 1]
    return config["x"] * (1 - 0.9**epoch)


def plain(config):
    for epoch in range(1, config.get("epochs", 12) + 1):
        note("epochs", [config["x"], epoch])
        tuner.report({"score": score(config, epoch)})


def saving(config):
    first = 1
    if not config.get("ignores") and (folder := tuner.get_checkpoint()):
        first = json.loads(next(folder.rglob("state.json")).read_text())["epoch"] + 1
    for epoch in range(first, config.get("epochs", 12) + 1):
        note("epochs", [config["x"], epoch])
        if epoch == config.get("flaky_at") and not (failed := Path(__file__).with_name(".failed")).exists():
            failed.touch()
            raise ConnectionError("the data is away")
        if epoch == config.get("dies_at") and not (died := Path(__file__).with_name(".died")).exists():
            died.touch()
            os._exit(1)
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "inner", "state.json")
            file.parent.mkdir()
            file.write_text(json.dumps({"x": config["x"], "epoch": epoch}))
            checkpoint = file if config.get("as_file") else folder
            if epoch % config.get("every", 1):
                checkpoint = None
            tuner.report({"score": score(config, epoch), "torch": "torch" in sys.modules}, checkpoint=checkpoint)
    return config.get("returns")


def stubborn(config):
    for epoch in itertools.count(1):
        try:
            tuner.report({"score": min(epoch, 5)})
        except Exception:
            note("caught", epoch)
        note("epochs", epoch)


def swallowing(config):
    for epoch in range(1, 6):
        try:
            tuner.report(config.get("metrics") or {"score": epoch})
        except BaseException:
            continue
    return 100


def echo(config):
    note("configs", config)
    for metrics in config.get("reports", []):
        tuner.report(metrics, checkpoint=config.get("checkpoint"))
    return config.get("returns")


def draws(config):
    return random.random() + np.random.random()


partial = functools.partial(draws)
