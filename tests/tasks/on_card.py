"""A function that takes some of a card of the stand-in for NVML."""

import time

import pynvml

import tuner


def train(config):
    pynvml.use(config["size"], config["busy"])
    try:
        for _ in range(config["reports"]):
            time.sleep(config["sleep"])
            tuner.report({"score": config["size"]})
    finally:
        pynvml.use(0)
