"""`tpe` and `gp`: Optuna's samplers (Akiba et al. 2019).

`tpe` is the tree-structured Parzen estimator (Bergstra et al. 2011, "Algorithms for Hyper-Parameter Optimization"),
and `gp` is Bayesian optimization with a Gaussian process (Snoek et al. 2012). Optuna's study is rebuilt from the
history for each suggestion, so resuming a search needs nothing more.
"""

from __future__ import annotations

import random
import time
import warnings
from concurrent.futures import Future
from dataclasses import dataclass
from threading import Thread

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.samplers import BaseSampler, GPSampler, TPESampler
from optuna.trial import TrialState
from threadpoolctl import threadpool_limits

from tuner.methods.history import History, Observation
from tuner.methods.samplers.base import STARTUP_TRIALS, IsUsable, Suggestion
from tuner.methods.surrogate.encoding import Encoding, is_unordered, margin
from tuner.spec.space.dimensions import Dimension, Point, Space

BEST_KEPT = 60
LATEST_KEPT = 140
MAX_ASKS = 8
NEGLIGIBLE_SECONDS = 0.02
NEGLIGIBLE_SHARE = 0.005  # of an attempt's time
FIRST_GP_SECONDS = 2.0  # the first suggestion imports torch


@dataclass(frozen=True)
class Result:
    """What Optuna is told of a trial."""

    point: Point
    value: float | None  # higher is better; None for a crash
    is_pending: bool


def _optuna_distribution(dimension: Dimension) -> BaseDistribution:
    if is_unordered(dimension):
        return CategoricalDistribution(range(int(dimension.distribution.size)))
    return FloatDistribution(margin(dimension), 1 - margin(dimension))


def _optuna_value(dimension: Dimension, position: float) -> float:
    if is_unordered(dimension):
        size = int(dimension.distribution.size)
        return min(int(position * size), size - 1)
    return min(max(position, margin(dimension)), 1 - margin(dimension))


def _best_first(observation: Observation) -> tuple[bool, bool, float]:
    return observation.value is None, not observation.has_every_repeat, -(observation.value or 0)


def _results(observations: list[Observation]) -> list[Result]:
    """Keeps the best and the latest trials, so that a suggestion's cost stops growing."""
    best = sorted(observations, key=_best_first)[:BEST_KEPT]
    kept = {trial.number for trial in best + observations[-LATEST_KEPT:]}
    return [Result(trial.point, trial.value, not trial.is_finished) for trial in observations if trial.number in kept]


def _floor_and_crash_values(results: list[Result]) -> tuple[float, float]:
    """Returns the value to which worse ones are raised, and the value that stands for a crash.

    Without a floor, one exploded loss would flatten all other differences.
    """
    values = [result.value for result in results if result.value is not None and not result.is_pending] or [0.0]
    low, middle, high = np.quantile(values, [0.25, 0.5, 1])
    floor = min(values)
    if high > low:
        floor = max(floor, middle - 4 * (high - low))
    return floor, floor - (0.1 * (high - floor) or 1)


class OptunaSampler:
    """Asks one of Optuna's samplers.

    Args:
        method: "tpe" or "gp".
        space: The search space.
        works_ahead: Whether a slow suggestion is worked out in a thread, one trial ahead, so that no worker waits.
    """

    def __init__(self, method: str, space: Space, *, works_ahead: bool) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
        self._method = method
        self._space = space
        self._works_ahead = works_ahead
        self._distributions = {
            name: _optuna_distribution(dimension)
            for name, dimension in space.dimensions.items()
            if dimension.distribution.size > 1
        }
        self._ahead: Future[Point | None] | None = None
        self._ask_seconds = FIRST_GP_SECONDS if method == "gp" else 0.0

    def suggest(self, history: History, rng: random.Random, is_usable: IsUsable) -> Suggestion | None:
        observations = list(history)
        results = _results(observations)
        if sum(not result.is_pending for result in results) < STARTUP_TRIALS:
            return None
        attempt_seconds = max(trial.longest_attempt for trial in observations[-20:])
        is_slow = self._ask_seconds >= max(NEGLIGIBLE_SECONDS, NEGLIGIBLE_SHARE * attempt_seconds)
        if self._works_ahead and is_slow:
            point = self._suggest_without_waiting(results, rng, is_usable)
        else:
            point = self._ask(results, rng.getrandbits(31), is_usable)
        return None if point is None else Suggestion(point)

    def _suggest_without_waiting(self, results: list[Result], rng: random.Random, is_usable: IsUsable) -> Point | None:
        """Takes the answer that a thread has worked out, and starts on the next."""
        point = None
        if self._ahead:
            if not self._ahead.done():
                return self._near_a_leader(results, rng, is_usable)
            point = self._ahead.result()
        if point is None or not is_usable(point):
            point = self._near_a_leader(results, rng, is_usable)
        if point:
            results = [*results, Result(point, None, is_pending=True)]
        self._ahead = Future()
        Thread(target=self._ask_ahead, args=(self._ahead, results, rng.getrandbits(31), is_usable)).start()
        return point

    def _near_a_leader(self, results: list[Result], rng: random.Random, is_usable: IsUsable) -> Point | None:
        scored = [result for result in results if result.value is not None]
        leaders = sorted(scored, key=lambda result: -(result.value or 0))[:3]
        if not leaders:
            return None
        encoding = Encoding(self._space)
        centres = np.array([encoding.row(leader.point) for leader in leaders])
        rows = encoding.near(centres, 30, np.random.default_rng(rng.getrandbits(32)))
        return next(filter(is_usable, map(encoding.point, rows)), None)

    def _ask_ahead(self, answer: Future[Point | None], results: list[Result], seed: int, is_usable: IsUsable) -> None:
        try:
            with threadpool_limits(1):  # the other cores are training
                answer.set_result(self._ask(results, seed, is_usable))
        except Exception as error:
            answer.set_exception(error)

    def _ask(self, results: list[Result], seed: int, is_usable: IsUsable) -> Point | None:
        started = time.perf_counter()
        study = self._study(results, seed)
        # An unusable point stays pending in the study, which pushes the next one elsewhere.
        points = (self._draw(study.ask()) for _ in range(MAX_ASKS))
        point = next(filter(is_usable, points), None)
        self._ask_seconds = time.perf_counter() - started
        return point

    def _sampler(self, seed: int) -> BaseSampler:
        if self._method == "tpe":
            return TPESampler(seed=seed, n_startup_trials=1, multivariate=True, group=True, constant_liar=True)
        # The GP models the keys that every trial has, and TPE those of the branches.
        for_branches = TPESampler(seed=seed, n_startup_trials=1, multivariate=False)
        return GPSampler(seed=seed, n_startup_trials=1, independent_sampler=for_branches)

    def _study(self, results: list[Result], seed: int) -> optuna.Study:
        study = optuna.create_study(direction="maximize", sampler=self._sampler(seed))
        floor, crash = _floor_and_crash_values(results)
        for result in results:
            params = {
                name: _optuna_value(self._space.dimensions[name], position)
                for name, position in result.point.items()
                if name in self._distributions
            }
            state = TrialState.COMPLETE
            if result.is_pending:
                state = TrialState.RUNNING
                value = None
            elif result.value is None:
                value = crash
            else:
                value = max(result.value, floor)
            distributions = {name: self._distributions[name] for name in params}
            study.add_trial(optuna.create_trial(state=state, value=value, params=params, distributions=distributions))
        return study

    def _draw(self, trial: optuna.Trial) -> Point:
        def pick(dimension: Dimension) -> float:
            if is_unordered(dimension):
                size = int(dimension.distribution.size)
                return (trial.suggest_categorical(dimension.id, list(range(size))) + 0.5) / size
            return trial.suggest_float(dimension.id, margin(dimension), 1 - margin(dimension))

        return self._space.draw(pick)
