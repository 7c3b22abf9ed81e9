"""Other tuners' own searchers and schedulers, driven by four simulated workers.

Each starts from the base, halves from the first epoch by a factor of 3, and keeps its defaults otherwise.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable
from datetime import datetime
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import optuna

from .problem import WORKERS, Config, Meter, Options, Problem, Space, Trace

optuna.logging.set_verbosity(optuna.logging.ERROR)


class Peer(Protocol):
    def suggest(self, number: int) -> Config: ...

    def continues(self, number: int, epoch: int, value: float, *, is_last: bool) -> bool:
        """Hears a value, of which more is better, and returns whether the trial trains on."""


def define(problem: Problem, trial: Any) -> None:
    """Draws a config in Optuna's define-by-run style."""
    space = dict(problem.space)
    if problem.branches:
        space |= problem.branches[trial.suggest_categorical("branch", list(problem.branches))]
    for key, distribution in space.items():
        if isinstance(distribution, Options):
            trial.suggest_categorical(key, distribution.values)
        elif distribution.is_integer:
            trial.suggest_int(key, distribution.low, distribution.high, log=distribution.is_log)
        else:
            trial.suggest_float(key, distribution.low, distribution.high, log=distribution.is_log)


class RayTune:
    def __init__(self, sampler: Any, problem: Problem, base: Config, seed: int, *, asha: bool = True) -> None:
        from ray.tune.schedulers import ASHAScheduler, FIFOScheduler
        from ray.tune.search.optuna import OptunaSearch

        self.searcher = OptunaSearch(partial(define, problem), "score", "max", [dict(base)], sampler(seed=seed))
        self.scheduler: Any = FIFOScheduler()
        if asha:
            self.scheduler = ASHAScheduler("epoch", "score", "max", problem.epochs, grace_period=1, reduction_factor=3)

    def suggest(self, number: int) -> Config:
        self.scheduler.on_trial_add(None, SimpleNamespace(trial_id=str(number)))
        return dict(self.searcher.suggest(str(number)) or {})

    def continues(self, number: int, epoch: int, value: float, *, is_last: bool) -> bool:
        result = {"score": value, "epoch": epoch, "training_iteration": epoch}
        decision = self.scheduler.on_trial_result(None, SimpleNamespace(trial_id=str(number)), result)
        if decision == "STOP" or is_last:
            self.searcher.on_trial_complete(str(number), result)
            return False
        return True


class OptunaHyperband:
    def __init__(self, problem: Problem, base: Config, seed: int) -> None:
        self.problem = problem
        self.study = optuna.create_study(
            study_name=f"search {seed}",  # the brackets depend on the name
            direction="maximize",
            sampler=optuna.samplers.TPESampler(seed=seed),
            pruner=optuna.pruners.HyperbandPruner(1, problem.epochs, 3),
        )
        self.study.enqueue_trial(dict(base))
        self.trials: dict[int, optuna.Trial] = {}

    def suggest(self, number: int) -> Config:
        self.trials[number] = self.study.ask()
        define(self.problem, self.trials[number])
        return self.trials[number].params

    def continues(self, number: int, epoch: int, value: float, *, is_last: bool) -> bool:
        trial = self.trials[number]
        trial.report(value, epoch)
        if is_last:
            self.study.tell(trial, value)
            return False
        if trial.should_prune():
            self.study.tell(trial, state=optuna.trial.TrialState.PRUNED)
            return False
        return True


def syne_tune_space(space: Space) -> dict[str, Any]:
    from syne_tune import config_space

    kinds = {
        "int": config_space.randint,
        "logint": config_space.lograndint,
        "uniform": config_space.uniform,
        "loguniform": config_space.loguniform,
    }
    domains = {}
    for key, distribution in space.items():
        if isinstance(distribution, Options):
            domains[key] = config_space.choice(list(distribution.values))
        else:
            domains[key] = kinds[distribution.kind](distribution.low, distribution.high)
    return domains


class SyneTune:
    """It has no conditional spaces, so it draws every key and the task ignores those of the other branch."""

    def __init__(self, problem: Problem, base: Config, seed: int) -> None:
        from syne_tune.optimizer.baselines import ASHACQR

        space = syne_tune_space(problem.flat_space)
        self.scheduler = ASHACQR(space, "score", "epoch", problem.epochs, False, seed, points_to_evaluate=[dict(base)])
        self.trials: dict[int, Any] = {}

    def suggest(self, number: int) -> Config:
        from syne_tune.backend.trial_status import Trial

        config = self.scheduler.suggest().config
        self.trials[number] = Trial(number, config, datetime.now())
        self.scheduler.on_trial_add(self.trials[number])
        return dict(config)

    def continues(self, number: int, epoch: int, value: float, *, is_last: bool) -> bool:
        result = {"score": value, "epoch": epoch}
        decision = self.scheduler.on_trial_result(self.trials[number], result)
        if is_last:
            self.scheduler.on_trial_complete(self.trials[number], result)
        return decision == "CONTINUE" and not is_last


PEERS: dict[str, Callable[[Problem, Config, int], Peer]] = {
    "random": partial(RayTune, optuna.samplers.RandomSampler, asha=False),
    "ray_random_asha": partial(RayTune, optuna.samplers.RandomSampler),
    "ray_optuna_asha": partial(RayTune, optuna.samplers.TPESampler),
    "optuna_hyperband": OptunaHyperband,
    "ray_gp_asha": partial(RayTune, optuna.samplers.GPSampler),
    "syne_tune_asha_cqr": SyneTune,
}


class ScoreFilter:
    """Turns scores into values that every peer can take. Not all of them survive a NaN or an exploded loss."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._values: list[float] = []

    def value_of(self, score: float) -> float:
        """A crash is shown as the worst value so far, and a loss as at most 11 times the first one."""
        if not math.isfinite(score):
            return min(self._values, default=-10.0)
        value = self._problem.sign * score
        if self._values and self._problem.mode == "min":
            value = max(value, -11 * abs(self._values[0]))
        self._values.append(value)
        return value


def run_peer(name: str, problem: Problem, seed: int) -> Trace:
    np.random.seed(seed)  # Syne Tune draws from the global generator too
    meter = Meter(problem, seed)
    peer = PEERS[name](problem, meter.base, seed)
    scores = ScoreFilter(problem)
    running: list[tuple[float, int, int, Config]] = []  # when an epoch ends, its trial, its number and the config
    now = 0.0
    started = 0
    while meter.spent < problem.budget:
        while len(running) < WORKERS:
            config = peer.suggest(started)
            heapq.heappush(running, (now + meter.seconds(config), started, 1, config))
            started += 1
        now, number, epoch, config = heapq.heappop(running)
        score = meter.train_epoch(number, config, epoch)
        is_last = epoch == problem.epochs or not math.isfinite(score)
        if peer.continues(number, epoch, scores.value_of(score), is_last=is_last):
            heapq.heappush(running, (now + meter.seconds(config), number, epoch + 1, config))
    return meter.trace
