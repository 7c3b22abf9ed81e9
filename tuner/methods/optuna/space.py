"""A search file's space as Optuna's distributions."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from tuner.methods.history import History
from tuner.methods.optuna.frozen import Params, are_plain, distribution_of, names_of, suggested_params
from tuner.methods.surrogate.encoding import margin
from tuner.record.trials import TrialRecord
from tuner.spec.files.scalars import is_number
from tuner.spec.space.configs import Candidate, Configs
from tuner.spec.space.dimensions import Dimension
from tuner.spec.space.distributions import Choice
from tuner.spec.space.injection import Assignment


class _Parameter:
    """One dimension, as the `suggest` call that an Optuna user would write for it.

    Where Optuna has no such call, a sampler picks an option's index, or a position from 0 to 1 in a range.
    """

    def __init__(self, name: str, dimension: Dimension) -> None:
        own = dimension.distribution
        self.name = name
        self.distribution: BaseDistribution
        self.is_continuous = False
        self._own = own
        if isinstance(own, Choice):
            self._is_literal = are_plain(own.options)
            self.distribution = CategoricalDistribution(own.options if self._is_literal else range(len(own.options)))
            return
        has_unit_steps = isinstance(own.step, int) and own.step == 1
        self._is_literal = own.prior is None and (not own.log or own.step is None or has_unit_steps)
        self.is_continuous = self._is_literal and own.step is None
        self.distribution = FloatDistribution(margin(dimension), 1 - margin(dimension))
        if self._is_literal:
            self.distribution = distribution_of(asdict(own))

    def position_of(self, value: Any) -> float:
        """Returns the position of one of Optuna's values."""
        if isinstance(self._own, Choice):
            return (self.distribution.to_internal_repr(value) + 0.5) / self._own.size
        return self._own.extrapolated_position(value) if self._is_literal else float(value)

    def value_at(self, position: float, exact: Any) -> Any:
        """Returns Optuna's value at a position, or the nearest. A position only rounds to a trial's `exact` value."""
        if isinstance(self._own, Choice):
            return self.distribution.to_external_repr(self._own.index_at(position))
        if not self._is_literal:
            assert isinstance(self.distribution, FloatDistribution)
            return min(max(position, self.distribution.low), self.distribution.high)
        value = self._own.value_at(position)
        if self.is_continuous and is_number(exact) and math.isclose(exact, value):
            return min(max(float(exact), self._own.low), self._own.high)
        return value


class OptunaSpace:
    """Translates between configs and Optuna's parameters. A key with a single value is not one of them.

    Args:
        configs: The base config and the search space, as they are now.
        history: Knows where in the space each trial lies.

    Attributes:
        weighted: The choices that have weights, by Optuna's names for them.
    """

    def __init__(self, configs: Configs, history: History) -> None:
        self._configs = configs
        self._history = history
        varied = {name: entry for name, entry in configs.space.dimensions.items() if entry.distribution.size > 1}
        names = names_of({name: dimension.label for name, dimension in varied.items()})
        self._parameters = {name: _Parameter(names[name], dimension) for name, dimension in varied.items()}
        self._distributions = {parameter.name: parameter.distribution for parameter in self._parameters.values()}
        self.weighted = {
            names[name]: dimension.distribution
            for name, dimension in varied.items()
            if isinstance(dimension.distribution, Choice) and dimension.distribution.weights
        }

    def draw(self, suggest: Callable[[str, BaseDistribution], Any]) -> Candidate:
        """Returns a config, with a value from `suggest` for each parameter that it has, in the file's order."""
        exact = {}

        def pick(dimension: Dimension) -> float:
            parameter = self._parameters[dimension.id]
            value = suggest(parameter.name, parameter.distribution)
            if parameter.is_continuous:
                exact[dimension.id] = value
            return parameter.position_of(value)

        space = self._configs.space
        point = space.draw(pick)
        assignments = []
        for name, position in point.items():
            dimension = space.dimensions[name]
            if dimension.target:
                value = exact.get(name, dimension.distribution.value_at(position))
                assignments.append(Assignment(dimension.target, value, dimension.depth))
        return self._configs.assign(assignments, point)

    def allows(self, candidate: Candidate) -> bool:
        """Returns whether a config that was drawn meets the constraints, and has valid loop settings."""
        return not self._configs.violation(candidate) and self._configs.allowed_at(candidate.point or {}) is not None

    def holds(self, trial: TrialRecord) -> bool:
        """Returns whether the trial lies in the space, or near it."""
        return self._history.point_of(trial) is not None

    def with_distributions(self, values: dict[str, Any]) -> Params:
        """Returns values that were drawn from this space, with their distributions."""
        return Params(values, {name: self._distributions[name] for name in values})

    def params_of(self, trial: TrialRecord) -> Params:
        """Returns a trial's parameters. One that lies outside the space has none."""
        if trial.suggested:
            return suggested_params(trial)
        values = {}
        for name, position in (self._history.point_of(trial) or {}).items():
            if parameter := self._parameters.get(name):
                exact = trial.params.get(self._configs.space.dimensions[name].label)
                values[parameter.name] = parameter.value_at(position, exact)
        return self.with_distributions(values)
