"""Optuna's brute-force sampler, for any choices that an objective may list."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from tuner.methods.optuna.frozen import are_plain
from tuner.record.study import option_key


def _needs_keys(distribution: BaseDistribution) -> bool:
    return isinstance(distribution, CategoricalDistribution) and not are_plain(distribution.choices)


def _by_key(distribution: Any) -> dict[str, Any]:
    return {option_key(option): option for option in distribution.choices}


def _keyed(trial: FrozenTrial) -> FrozenTrial:
    """Returns the trial with a text in place of each option that is not plain."""
    keyed = copy.copy(trial)
    for name, distribution in trial.distributions.items():
        if _needs_keys(distribution):
            keyed.params = keyed.params | {name: option_key(trial.params[name])}
            keyed.distributions = keyed.distributions | {name: CategoricalDistribution(list(_by_key(distribution)))}
    return keyed


class _KeyedStudy:
    """As much of a study and of its storage as the brute-force sampler uses."""

    def __init__(self, study: optuna.Study) -> None:
        self.stop = study.stop
        self._study = study
        self._study_id = study._study_id
        self._storage = self

    def get_all_trials(self, *arguments: Any, **keywords: Any) -> list[FrozenTrial]:
        return list(map(_keyed, self._study._storage.get_all_trials(*arguments, **keywords)))


class BruteForceSampler(optuna.samplers.BruteForceSampler):
    """Optuna's looks options up in a dict, so it fails on lists, and never finishes `[0, False]` or `[1, 1]`."""

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        shown: Any = _KeyedStudy(study)
        if not _needs_keys(param_distribution):
            return super().sample_independent(shown, _keyed(trial), param_name, param_distribution)
        options = _by_key(param_distribution)
        keys = CategoricalDistribution(list(options))
        return options[super().sample_independent(shown, _keyed(trial), param_name, keys)]

    def after_trial(
        self, study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        shown: Any = _KeyedStudy(study)
        super().after_trial(shown, _keyed(trial), state, values)
