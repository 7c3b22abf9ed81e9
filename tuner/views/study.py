"""Any run as an in-memory `optuna.Study`, for Optuna's plots and tools."""

from __future__ import annotations

import math
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from tuner.methods.optuna.frozen import (
    Params,
    are_plain,
    directions_of,
    distribution_of,
    frozen_trial,
    suggested_params,
)
from tuner.methods.optuna.study import Storage
from tuner.record.run import Run
from tuner.record.state import RunState
from tuner.record.text import value_text
from tuner.spec.files.references import MISSING
from tuner.views.analysis.parameters import Parameter, parameters_of
from tuner.views.analysis.values import TrialValues


def _range(dimension: dict[str, Any], values: list[float]) -> BaseDistribution:
    """Returns a range that holds every value, since `runs` and earlier drivers may have had others."""
    bounds = [bound for bound in (dimension["low"], dimension["high"], *values) if math.isfinite(bound)]
    low = min(bounds)
    high = max(bounds)
    log = dimension["log"] and low > 0
    step = dimension["step"]
    is_whole = isinstance(step, int) and all(float(value).is_integer() for value in values)
    if log or not step or not all(math.isclose(math.remainder(bound, step), 0, abs_tol=1e-9) for bound in bounds):
        step = 1 if is_whole else None
    if step and not is_whole:
        return FloatDistribution(low, high, step=step)
    return distribution_of({"low": low, "high": high, "log": log, "step": step})


def _distribution(parameter: Parameter, dimension: dict[str, Any]) -> BaseDistribution:
    if parameter.options is None:
        return _range(dimension, list(parameter.values.values()))
    if parameter.choices and are_plain(parameter.choices):
        return CategoricalDistribution(parameter.choices)
    return CategoricalDistribution(parameter.options)


def _add_listed_key(state: RunState, key: str, params: dict[int, Params]) -> None:
    """Adds a key that is not in the space, as in a queue, as a choice among the values that trials were given."""
    lookup = TrialValues(state)
    found = {number: lookup.get(trial, key) for number, trial in state.trials.items()}
    values = {number: value for number, value in found.items() if value is not MISSING}
    if not all(are_plain([value]) for value in values.values()):
        values = {number: value_text(value) for number, value in values.items()}
    distribution = CategoricalDistribution(list(dict.fromkeys(values.values())))
    for number, value in values.items():
        params[number].values[key] = value
        params[number].distributions[key] = distribution


def _params(state: RunState) -> dict[int, Params]:
    """Returns each trial's parameters, by its number, under the names that the report gives them."""
    params = {number: suggested_params(trial) for number, trial in state.trials.items()}
    if state.has_optuna_objective:
        for _, distributions in params.values():
            for name, distribution in distributions.items():
                if isinstance(distribution, CategoricalDistribution):  # Optuna's storages take no subclass
                    distributions[name] = CategoricalDistribution(distribution.choices)
        return params
    for parameter in parameters_of(state, varied_only=False):
        distribution = _distribution(parameter, state.space[parameter.id])
        for number, value in parameter.values.items():
            params[number].values[parameter.label] = distribution.to_external_repr(value)
            params[number].distributions[parameter.label] = distribution
    tuned = {dimension["label"] for dimension in state.space.values()} if state.drivers else set()
    for key in TrialValues(state).keys:
        if key not in tuned:
            _add_listed_key(state, key, params)
    return params


def study_of(run: Run) -> optuna.Study:
    """Returns a study that holds the run's trials under their own numbers."""
    state = run.state
    storage = Storage(run.name, directions_of(state))
    storage.restore(state.study.user_attrs, state.study.system_attrs)
    for number, params in _params(state).items():
        storage.append(frozen_trial(state, state.trials[number], params), number)
    return optuna.load_study(study_name=run.name, storage=storage)
