"""Functions without torch for population-based training. Each report says which values its pass has really used."""

import json
import pickle
import random
import time
from pathlib import Path

import numpy as np

import tuner


def train(config):
    """It keeps a decaying rate in its own checkpoint, and leaves a decaying noise to tuner."""
    state = {"epoch": 0, "rate": config["rate"], "weights": [config["start"]] * config["width"]}
    noise = config["noise"]
    if folder := tuner.get_checkpoint():
        state = json.loads((folder / "state.json").read_text())
    for epoch in range(state["epoch"], 6):
        used = {"rate": state["rate"] / 0.9**epoch, "noise": noise / 0.5**epoch}
        state["weights"] = [w + state["rate"] * (1 - w) + random.gauss(0, noise) for w in state["weights"]]
        state["rate"] *= 0.9
        state["epoch"] = epoch + 1
        noise *= 0.5
        Path("state.json").write_text(json.dumps(state))
        tuner.report({"score": -abs(1 - state["weights"][0]), **used}, checkpoint="state.json")


def awaits_the_probe(config):
    """Or else one worker could train the population to its end while another is slow over the probe."""
    folder = tuner.get_checkpoint()
    if folder and json.loads((folder / "state.json").read_text())["epoch"] > 1:
        while not any('"probed"' in file.read_text() for file in Path(config["run"]).glob("ledger/*.jsonl")):
            time.sleep(0.01)
    train(config)


def unseeded(config):
    """Its first weights differ from one setup to the next, which must not pass for the work of a key."""
    rng = np.random.default_rng()
    weights = rng.random(config["width"])
    bias = float(rng.random())
    first = 0
    if folder := tuner.get_checkpoint():
        with np.load(folder / "state.npz") as saved:
            weights, first = saved["weights"], int(saved["epoch"])
    for epoch in range(first, 4):
        weights = weights + config["rate"]
        bias += 1
        np.savez("state.npz", weights=weights, epoch=epoch + 1)
        tuner.report({"score": config["rate"], "bias": bias - epoch}, checkpoint="state.npz")


def reads_none(config):
    for _ in range(3):
        tuner.report({"score": config["rate"]})


def saves_none(config):
    tuner.get_checkpoint()
    reads_none(config)


def skips_a_pass(config):
    for epoch in range(2 if tuner.get_checkpoint() else 0, 3):
        Path("state.json").write_text("{}")
        tuner.report({"score": epoch * config["rate"]}, checkpoint="state.json")


def has_no_loop(config):
    tuner.get_checkpoint()
    Path("state.json").write_text("{}")
    tuner.report({"score": 0}, checkpoint="state.json")
    tuner.report({"score": 1}, checkpoint="state.json")


class Agent:
    def __init__(self, rate):
        self.rate = rate
        self.weight = 0.0


def keeps_an_alias(config):
    """What it has loaded stays in a variable, and leads to the same agent."""
    agent = Agent(config["rate"])
    first = 0
    if folder := tuner.get_checkpoint():
        saved = pickle.loads((folder / "state.pkl").read_bytes())
        agent, first = saved["agent"], saved["epoch"]
    for epoch in range(first, 6):
        agent.weight += agent.rate
        rate = agent.rate / 0.9**epoch
        agent.rate *= 0.9
        Path("state.pkl").write_bytes(pickle.dumps({"agent": agent, "epoch": epoch + 1}))
        tuner.report({"score": agent.weight, "rate": rate}, checkpoint="state.pkl")


def warms_up(config):
    """It reads its rate only in the first three passes, and its noise in all."""
    rate, weight, first = 0.0, np.zeros(1), 0
    if folder := tuner.get_checkpoint():
        rate, weight, first = pickle.loads((folder / "state.pkl").read_bytes())
    for epoch in range(first, 7):
        rate = config["rate"] * (epoch + 1) / 3 if epoch < 3 else rate * 0.9
        weight = weight + rate + config["noise"]
        peak = rate / (0.9 ** (epoch - 2) if epoch >= 3 else (epoch + 1) / 3)
        Path("state.pkl").write_bytes(pickle.dumps((rate, weight, epoch + 1)))
        tuner.report({"score": weight[0], "rate": peak}, checkpoint="state.pkl")
