"""A learner as a function for tuner."""

import random
from pathlib import Path

import numpy as np
from learners import LEARNERS, REPORTS, Config, load, save

import tuner


def train(config: Config) -> None:
    learner = LEARNERS[config["task"]](random.getrandbits(32))
    done = 0
    if folder := tuner.get_checkpoint():
        learner, done = load(folder / "state.pickle")
    for report in range(done, REPORTS):
        with np.errstate(all="ignore"):
            metrics = learner.train(config)
        save(learner, report + 1, Path("state.pickle"))
        tuner.report(metrics, checkpoint="state.pickle")
