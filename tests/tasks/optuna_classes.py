"""Samplers and pruners of a user's own. They write what they see into hidden files beside this one."""

import json
import random
import time
from pathlib import Path

import numpy as np
import optuna


def note(name, value):
    with Path(__file__).with_name(f".{name}").open("a") as file:
        print(json.dumps(value), file=file)


def seen(trial):
    return [trial.number, trial.state.name, trial.values, trial.params, trial.intermediate_values, trial.system_attrs]


class Spy(optuna.samplers.RandomSampler):
    def before_trial(self, study, trial):
        study.set_user_attr("asked", study.user_attrs.get("asked", 0) + 1)
        study._storage.set_trial_system_attr(trial._trial_id, "mark", 10 * trial.number)
        note("seen", {"asked": study.user_attrs["asked"], "trials": list(map(seen, study.trials[: trial.number]))})

    def after_trial(self, study, trial, state, values):
        study._storage.set_trial_system_attr(trial._trial_id, "told", state.name)


class Faulty(optuna.samplers.RandomSampler):
    def __init__(self, fault=None, seed=None):
        super().__init__(seed)
        self.fault = fault

    def infer_relative_search_space(self, study, trial):
        return study.trials[0].distributions

    def sample_relative(self, study, trial, search_space):
        return {"x": 7.0} if (self.fault, trial.number) == ("relative", 2) else {}

    def sample_independent(self, study, trial, param_name, param_distribution):
        if (self.fault, trial.number) == ("raises", 2):
            raise RuntimeError("no more ideas")
        if (self.fault, trial.number) == ("independent", 2):
            return 7.0
        return super().sample_independent(study, trial, param_name, param_distribution)


class FaultyPruner(optuna.pruners.BasePruner):
    def prune(self, study, trial):
        return 1 / (2 - trial.number) < 0


class WaitsForTheOthers(optuna.samplers.RandomSampler):
    """Its third suggestion ends only once the other worker's trial has, which takes the driver's answers."""

    def sample_independent(self, study, trial, param_name, param_distribution):
        if trial.number == 2:
            note("thinking", True)
            deadline = time.monotonic() + 120
            while not Path(__file__).with_name(".ended0.5").exists():
                assert time.monotonic() < deadline, "the driver has not answered the other worker"
                time.sleep(0.05)
        return super().sample_independent(study, trial, param_name, param_distribution)


def at_most_half(trial):
    return [trial.params["x"] - 0.5]


class SeedsItself(optuna.samplers.BaseSampler):
    """It has a generator of each kind, takes no seed, and has no `reseed_rng`."""

    shared = np.random.default_rng(1)

    def __init__(self):
        self.generators = {"python": random.Random(1), "legacy": [np.random.RandomState(1)]}

    def infer_relative_search_space(self, study, trial):
        return {}

    def sample_relative(self, study, trial, search_space):
        return {}

    def sample_independent(self, study, trial, param_name, param_distribution):
        generator = {"x": self.generators["python"], "y": self.generators["legacy"][0], "z": self.shared}[param_name]
        return generator.random()
