"""A run's record in Optuna's terms."""

from __future__ import annotations

import math
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Literal, NamedTuple

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from tuner.core import states
from tuner.record.events import Evaluated, Numbers
from tuner.record.state import RunState
from tuner.record.study import CONSTRAINTS, option_key, recordable
from tuner.record.trials import TrialRecord

Direction = Literal["minimize", "maximize"]
DIRECTIONS: dict[str, Direction] = {"min": "minimize", "max": "maximize"}


class Params(NamedTuple):
    """A trial's values, and what each was drawn from, by Optuna's name for it."""

    values: dict[str, Any]
    distributions: dict[str, BaseDistribution]


def directions_of(state: RunState) -> list[Direction]:
    """Returns the direction of the objective, and then of each further one."""
    return [DIRECTIONS[objective.mode] for objective in (state.objective, *state.tradeoffs.also)]


def names_of(labels: dict[str, str]) -> dict[str, str]:
    """Returns Optuna's name for each dimension, by its id. That is its key, unless another dimension has that too."""
    taken = list(labels.values())
    return {name: label if taken.count(label) == 1 else name for name, label in labels.items()}


def are_plain(options: Iterable[Any]) -> bool:
    """Returns whether Optuna can hold these options as they are, and can tell them apart."""
    listed = list(options)
    is_plain = all(isinstance(option, bool | int | float | str | None) for option in listed)
    return is_plain and len(set(listed)) == len(listed)


class _Options(CategoricalDistribution):
    """Options that are not plain. TPE reads those of running trials back from JSON, and `runs` gives them as YAML."""

    def __init__(self, options: Iterable[Any]) -> None:
        self.choices = tuple(options)

    def to_internal_repr(self, param_value_in_external_repr: Any) -> float:
        keys = list(map(option_key, self.choices))
        key = option_key(recordable(param_value_in_external_repr))
        return keys.index(key) if key in keys else super().to_internal_repr(param_value_in_external_repr)


def distribution_of(dimension: dict[str, Any]) -> BaseDistribution:
    """Returns Optuna's form of a dimension, as the record describes it. A step that is an int gives ints."""
    if "options" in dimension:
        return (CategoricalDistribution if are_plain(dimension["options"]) else _Options)(dimension["options"])
    kind: Any = IntDistribution if isinstance(dimension["step"], int) else FloatDistribution
    distribution: BaseDistribution = kind(**{key: dimension[key] for key in ("low", "high", "log", "step")})
    return distribution


def suggested_params(trial: TrialRecord) -> Params:
    """Returns the values that a trial of an Optuna objective has asked for."""
    values = {name: event.value for name, event in trial.suggested.items()}
    return Params(values, {name: distribution_of(event.dimension) for name, event in trial.suggested.items()})


def _infinities(evaluation: Evaluated | None) -> dict[str, float]:
    """Returns the metrics that were infinite. The run ranks them with NaN, but Optuna takes them as values."""
    return {name: sign * math.inf for name, sign in evaluation.infinite.items()} if evaluation else {}


def _values(state: RunState, trial: TrialRecord, further: list[str]) -> list[float | None]:
    """Returns the score and the further objectives. A trial that diverged to an infinite score has that score."""
    first = state.objective.metric
    metrics: Numbers = {**trial.metrics, first: trial.score}
    for repeat in trial.repeats:
        metrics |= _infinities(repeat.scored)
    if trial.state is states.TrialState.DIVERGED and trial.current.evaluations:
        last = trial.current.evaluations[-1]
        if first in last.infinite:
            metrics = {**metrics, **(last.metrics or {}), **_infinities(last)}
    return [metrics.get(name) for name in (first, *further)]


def _intermediate_values(state: RunState, trial: TrialRecord) -> dict[int, float]:
    """An Optuna objective names its steps. Other code's evaluations count from 0, on through its repeats."""
    if state.has_optuna_objective:
        reports = [report for report in trial.repeats[0].evaluations if not report.is_returned]
        steps = [int(report.at.steps) for report in reports]
    else:
        reports = [report for repeat in trial.repeats for report in repeat.evaluations if not report.is_returned]
        steps = list(range(len(reports)))
    metric = state.objective.metric
    return {
        step: _infinities(report).get(metric, math.nan) if report.score is None else report.score
        for step, report in zip(steps, reports, strict=True)
    }


def _constraints(state: RunState, trial: TrialRecord) -> dict[str, float]:
    """Returns each condition of `objective.subject_to` as a constraint, which is broken above 0."""
    constraints = {}
    for condition in state.tradeoffs.conditions:
        excess = condition.excess(trial.metrics) or 0.0
        if not condition.holds(trial.metrics):
            excess = excess or 1.0  # the metric is missing, or on a bound that it has to stay off
        constraints[f"{CONSTRAINTS}:{condition}"] = excess
    return constraints


def _ending(trial: TrialRecord, values: list[Any], curve: dict[int, float]) -> tuple[TrialState, list[float] | None]:
    if not trial.state.is_finished:
        return TrialState.RUNNING, None
    if trial.state is states.TrialState.PRUNED:  # which has its last step's value, as in a study
        last = curve[max(curve)] if curve else math.nan
        return TrialState.PRUNED, None if math.isnan(last) else [last]
    if None in values:
        return TrialState.FAIL, None
    return TrialState.COMPLETE, values


def frozen_trial(state: RunState, trial: TrialRecord, params: Params, *, is_for_pruner: bool = False) -> FrozenTrial:
    """Returns a trial as a study would hold it. One that is paused counts as running.

    Optuna has no intermediate values beside several objectives, so a pruner is shown only the first.
    """
    further = () if is_for_pruner else state.tradeoffs.also
    curve = {} if further else _intermediate_values(state, trial)
    values = _values(state, trial, [objective.metric for objective in further])
    ending, told = _ending(trial, values, curve)
    system_attrs = dict(trial.system_attrs)
    if ending in (TrialState.COMPLETE, TrialState.PRUNED):
        system_attrs |= _constraints(state, trial)
    started = trial.attempts[0].time if trial.attempts else trial.origin.time
    ended = trial.attempts[-1].time + trial.attempts[-1].seconds if trial.attempts else started
    return FrozenTrial(
        number=trial.number,
        trial_id=trial.number,
        state=ending,
        value=None,
        values=told,
        datetime_start=datetime.fromtimestamp(started),
        datetime_complete=datetime.fromtimestamp(ended) if ending.is_finished() else None,
        params=dict(params.values),
        distributions=dict(params.distributions),
        user_attrs=dict(trial.user_attrs),
        system_attrs=system_attrs,
        intermediate_values=curve,
    )
