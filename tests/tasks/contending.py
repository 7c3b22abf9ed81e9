"""A function that contends with others for a card of the stand-in for NVML."""

import time
from contextlib import suppress
from pathlib import Path

import pynvml
import ray
from notes import note

import tuner


def train(config):
    """Its score is x, however it is disturbed. Files in the folder `gates` change what it does."""
    gates = Path(config["gates"])
    if (gates / "hurry").exists():
        return {"score": config["x"]}
    note("started", x=config["x"], card=pynvml.own_card(), node=ray.get_runtime_context().get_node_id())
    try:
        pynvml.use(config["size"], config["busy"])
        for _ in range(config["reports"]):
            time.sleep(0.1 * max(1, pynvml.load()))
            tuner.report({"score": config["x"]})
            if _is_greedy(gates, config) and pynvml.load() > config["busy"]:
                note("greedy", x=config["x"])
                pynvml.use(config["greedy_size"], config["busy"])
    finally:
        pynvml.use(0)


def _is_greedy(gates, config):
    """The first trial that finds the file `greedy` is so from then on."""
    own = gates / f"greedy-{config['x']}"
    with suppress(FileNotFoundError):
        (gates / "greedy").rename(own)
    return own.exists()
