"""Other tuners' own searchers and schedulers, driven by four simulated workers.

Each halves from the first epoch by a factor of 3 and keeps its defaults otherwise.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from datetime import datetime
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import optuna

from .problem import WORKERS, Meter, Problem, Range

optuna.logging.set_verbosity(optuna.logging.ERROR)
Config = dict[str, Any]


class Peer(Protocol):
    def suggest(self, number: int) -> Config: ...

    def goes_on(self, number: int, epoch: int, score: float) -> bool: ...


def define(problem: Problem, trial: Any) -> None:
    def draw(key: str, span: Range) -> None:
        kind, low, high = span
        suggest = trial.suggest_int if kind.endswith("int") else trial.suggest_float
        suggest(key, low, high, log=kind.startswith("log"))

    ranges = dict(problem.ranges)
    if problem.branches:
        ranges |= problem.branches[trial.suggest_categorical("branch", list(problem.branches))]
    for key, span in ranges.items():
        draw(key, span)


class RayTune:
    def __init__(self, sampler: Callable[..., Any], problem: Problem, seed: int, *, asha: bool = True) -> None:
        from ray.tune.schedulers import ASHAScheduler, FIFOScheduler
        from ray.tune.search.optuna import OptunaSearch

        self.epochs = problem.epochs
        goal: dict[str, Any] = {"metric": "score", "mode": problem.mode}
        self.searcher = OptunaSearch(partial(define, problem), sampler=sampler(seed=seed), **goal)
        self.scheduler: Any = FIFOScheduler()
        if asha:
            self.scheduler = ASHAScheduler("epoch", max_t=problem.epochs, grace_period=1, reduction_factor=3, **goal)

    def suggest(self, number: int) -> Config:
        self.scheduler.on_trial_add(None, SimpleNamespace(trial_id=str(number)))
        return dict(self.searcher.suggest(str(number)) or {})

    def goes_on(self, number: int, epoch: int, score: float) -> bool:
        result = {"score": score, "epoch": epoch, "training_iteration": epoch}
        decision = self.scheduler.on_trial_result(None, SimpleNamespace(trial_id=str(number)), result)
        if decision == "STOP" or epoch == self.epochs:
            self.searcher.on_trial_complete(str(number), result)
            return False
        self.searcher.on_trial_result(str(number), result)
        return True


class OptunaHyperband:
    def __init__(self, problem: Problem, seed: int) -> None:
        self.problem = problem
        self.study = optuna.create_study(
            study_name=f"search {seed}",  # the brackets depend on the name
            direction="maximize" if problem.mode == "max" else "minimize",
            sampler=optuna.samplers.TPESampler(seed=seed),
            pruner=optuna.pruners.HyperbandPruner(1, problem.epochs, 3),
        )
        self.trials: dict[int, optuna.Trial] = {}

    def suggest(self, number: int) -> Config:
        self.trials[number] = self.study.ask()
        define(self.problem, self.trials[number])
        return self.trials[number].params

    def goes_on(self, number: int, epoch: int, score: float) -> bool:
        trial = self.trials[number]
        trial.report(score, epoch)
        if epoch == self.problem.epochs:
            self.study.tell(trial, score)
        elif trial.should_prune():
            self.study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        else:
            return True
        return False


class SyneTune:
    """It has no conditional spaces, so it draws every key and the task ignores those of the other branch."""

    def __init__(self, problem: Problem, seed: int) -> None:
        from syne_tune import config_space as domains
        from syne_tune.optimizer.baselines import ASHACQR

        kinds = {"int": domains.randint, "logint": domains.lograndint}
        kinds |= {"uniform": domains.uniform, "loguniform": domains.loguniform}
        space = {key: kinds[kind](low, high) for key, (kind, low, high) in problem.all_ranges.items()}
        if problem.branches:
            space["branch"] = domains.choice(list(problem.branches))
        self.epochs = problem.epochs
        self.scheduler = ASHACQR(space, "score", "epoch", problem.epochs, problem.mode == "min", seed)
        self.trials: dict[int, Any] = {}

    def suggest(self, number: int) -> Config:
        from syne_tune.backend.trial_status import Trial

        config = self.scheduler.suggest().config
        self.trials[number] = Trial(number, config, datetime.now())
        self.scheduler.on_trial_add(self.trials[number])
        return dict(config)

    def goes_on(self, number: int, epoch: int, score: float) -> bool:
        result = {"score": score, "epoch": epoch}
        decision = self.scheduler.on_trial_result(self.trials[number], result)
        if epoch == self.epochs:
            self.scheduler.on_trial_complete(self.trials[number], result)
        return bool(decision == "CONTINUE" and epoch < self.epochs)


PEERS: dict[str, Callable[[Problem, int], Peer]] = {
    "random": partial(RayTune, optuna.samplers.RandomSampler, asha=False),
    "ray_random_asha": partial(RayTune, optuna.samplers.RandomSampler),
    "ray_optuna_asha": partial(RayTune, optuna.samplers.TPESampler),
    "optuna_hyperband": OptunaHyperband,
    "ray_gp_asha": partial(RayTune, optuna.samplers.GPSampler),
    "syne_tune_asha_cqr": SyneTune,
}


def run_peer(name: str, problem: Problem, seed: int) -> list[float]:
    np.random.seed(seed)
    peer, meter = PEERS[name](problem, seed), Meter(problem, seed)
    # Not every peer survives a NaN or an exploded loss, so they are shown a plainly bad score instead.
    bad = 0.0 if problem.mode == "max" else 10.0
    running: list[tuple[int, Config, int]] = []
    started = 0
    while len(meter.scores) < problem.budget:
        while len(running) < WORKERS:
            running.append((started, peer.suggest(started), 1))
            started += 1
        number, config, epoch = running.pop(0)
        score = meter.train_epoch(number, config)
        if peer.goes_on(number, epoch, score if math.isfinite(score) and score < 10 else bad):
            running.append((number, config, epoch + 1))
    return meter.scores
