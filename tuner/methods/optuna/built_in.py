"""`tpe` and `gp`: two of Optuna's samplers, made to learn from pruned and crashed trials at a cost that stops growing.

`tpe` is the tree-structured Parzen estimator (Bergstra et al. 2011, "Algorithms for Hyper-Parameter Optimization"),
and `gp` is Bayesian optimization with a Gaussian process (Snoek et al. 2012).
"""

from __future__ import annotations

import copy
import math
import random
import warnings
from collections.abc import Container
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.exceptions import ExperimentalWarning
from optuna.samplers import BaseSampler, GPSampler, TPESampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from threadpoolctl import threadpool_limits

from tuner.methods.optuna.study import SKIPPED
from tuner.record.study import CONSTRAINTS
from tuner.spec.search_file import SearchFile
from tuner.spec.space.distributions import Choice

BEST_KEPT = 60
LATEST_KEPT = 140
RANDOM_TRIALS = 10  # with which both samplers start


def _floor_and_crash_values(gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each objective, the value to which worse ones are raised, and the value that stands for a crash.

    Without a floor, one exploded loss would flatten all other differences. The random trials show the usual spread.
    """
    high = gains.max(axis=0)
    low, middle = np.quantile(gains[:RANDOM_TRIALS], [0.25, 0.5], axis=0)
    floor = np.maximum(gains.min(axis=0), np.where(high > low, middle - 4 * (high - low), -np.inf))
    return floor, floor - np.where(high > floor, 0.1 * (high - floor), 1)


def _has_score(trial: FrozenTrial) -> bool:
    return bool(trial.values) and all(map(math.isfinite, trial.values))


def _as_shown(study: optuna.Study) -> list[FrozenTrial]:
    """Returns the best and the latest trials, with each that has finished as complete."""
    trials = study.get_trials(deepcopy=False)
    trained = [trial for trial in trials if SKIPPED not in trial.system_attrs]
    signs = np.array([1 if direction is StudyDirection.MAXIMIZE else -1 for direction in study.directions])
    scored = [trial for trial in trained if _has_score(trial)]
    gains = signs * np.array([trial.values for trial in scored] or [0 * signs])
    floor, crash = _floor_and_crash_values(gains)
    kept = {trial.number for trial in trained[-LATEST_KEPT:]}
    if scored:
        kept.update(scored[row].number for row in np.argsort(-gains, axis=0).ravel()[:BEST_KEPT])
    # Suggestions that have just been skipped count as running, which pushes the next one elsewhere.
    earlier = trained[-2].number if len(trained) > 1 else -1
    all_broken = {key: 1.0 for trial in scored[-1:] for key in trial.system_attrs if key.startswith(f"{CONSTRAINTS}:")}
    shown = []
    for trial in trials:
        if trial.number in kept and trial.state.is_finished():
            gain = np.maximum(signs * trial.values, floor) if _has_score(trial) else crash
            attributes = trial.system_attrs if _has_score(trial) else all_broken
            shown.append(_changed(trial, TrialState.COMPLETE, (signs * gain).tolist(), attributes))
        elif trial.number in kept:
            shown.append(trial)
        elif trial.number > earlier and trial.params:
            shown.append(_changed(trial, TrialState.RUNNING, None, {}))
    return shown


def _changed(
    trial: FrozenTrial, state: TrialState, values: list[float] | None, attributes: dict[str, Any]
) -> FrozenTrial:
    changed = copy.copy(trial)
    changed.state = state
    changed.values = values
    changed.system_attrs = attributes
    return changed


class _View(optuna.Study):
    """A study as `tpe` and `gp` are shown it."""

    def __init__(self, study: optuna.Study) -> None:
        super().__init__(study.study_name, study._storage, study.sampler, study.pruner)
        self._shown = _as_shown(study)

    def _get_trials(
        self, deepcopy: bool = True, states: Container[TrialState] | None = None, use_cache: bool = False
    ) -> list[FrozenTrial]:
        return [trial for trial in self._shown if states is None or trial.state in states]


class BuiltInSampler(BaseSampler):
    """`tpe` or `gp`. Optuna's samplers ignore a failed trial, and so return to where it crashed. Here it is the worst.

    It also breaks every constraint. A pruned trial counts as complete, with its last score.
    The first trials, which are random, follow the weights of the `weighted` choices, by their names in the study.
    """

    def __init__(self, spec: SearchFile, weighted: dict[str, Choice]) -> None:
        seed = spec.settings.search.seed
        self._weighted = weighted
        self._rng = random.Random(seed)
        has_branches = any(dimension.branches for dimension in spec.configs.space.dimensions.values())
        self._sampler: BaseSampler
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            if spec.settings.search.method == "tpe":
                self._sampler = TPESampler(seed=seed, multivariate=has_branches or None, group=has_branches)
            else:  # the GP models the keys that every trial has, and TPE those of the branches
                for_branches = TPESampler(seed=seed, multivariate=False)
                self._sampler = GPSampler(seed=seed, independent_sampler=for_branches, warn_independent_sampling=False)

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        self._view = _View(study)  # once for each trial, since this is the first call for it
        return self._sampler.infer_relative_search_space(self._view, trial)

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if not isinstance(self._sampler, GPSampler):
            return self._sampler.sample_relative(self._view, trial, search_space)
        with threadpool_limits(1):  # the other cores are training
            return self._sampler.sample_relative(self._view, trial, search_space)

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        choice = self._weighted.get(param_name)
        if choice and len(self._view.get_trials(deepcopy=False, states=[TrialState.COMPLETE])) < RANDOM_TRIALS:
            return param_distribution.to_external_repr(choice.index_at(choice.random_position(self._rng.random())))
        return self._sampler.sample_independent(self._view, trial, param_name, param_distribution)
