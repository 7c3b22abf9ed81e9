"""The parameters of a run, with the value that each trial had for them.

A trial is known by its values and not by where a sampler drew it. So entries of `runs` count too, and so do trials from
before the space was widened.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tuner.record.state import RunState
from tuner.record.text import one_line, value_text
from tuner.record.trials import TrialRecord
from tuner.record.values import fingerprint
from tuner.spec.files.references import MISSING
from tuner.spec.files.scalars import is_number
from tuner.views.analysis.values import TrialValues

MAX_BRANCH_NAME = 40


@dataclass
class Parameter:
    """One dimension of the space.

    Attributes:
        id: Its id in the space.
        label: The name that users see, which is unique in the run.
        values: Its value in each trial in which it was active, by the trial's number. For a choice, that is the
            index of the option.
        options: The text of each option of a choice, or None for a range.
        numbers: The options of a choice among numbers, which are sorted. Otherwise None.
        choices: The options themselves, except for a choice of branches.
        is_log: Whether a range is spread over logarithms.
        under: The branch that each enclosing choice has to take for it to be active, by the choice's id.
    """

    id: str
    label: str
    values: dict[int, float] = field(default_factory=dict)
    options: list[str] | None = None
    numbers: list[float] | None = None
    is_log: bool = False
    choices: list[Any] | None = None
    under: dict[str, int] = field(default_factory=dict)

    @property
    def is_ordered(self) -> bool:
        return self.options is None or self.numbers is not None

    def varies_among(self, trials: Iterable[int]) -> bool:
        """Returns whether the trials with these numbers differ in it."""
        return len({self.values[number] for number in trials if number in self.values}) > 1

    def text(self, value: float) -> str:
        """Returns one of `values` as users know it."""
        if self.options is None:
            return value_text(value)
        return self.options[int(value)]

    def positions(self, values: Iterable[float]) -> list[float]:
        """Returns where values lie on the parameter's own scale, from 0 for the lowest tried to 1 for the highest."""
        scale = math.log if self.is_log else float
        lowest = scale(min(self.values.values()))
        width = scale(max(self.values.values())) - lowest
        return [(scale(value) - lowest) / (width or 1) for value in values]


def _distinct(names: list[str]) -> list[str]:
    """Numbers the names that occur more than once."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({index + 1})" for index, name in enumerate(names)]


def _is_constant(dimension: dict[str, Any]) -> bool:
    return len(dimension.get("options", ())) == 1


class _SpaceReader:
    """Finds each trial's place in the space, as the run's latest driver described it."""

    def __init__(self, state: RunState) -> None:
        self._space: dict[str, dict[str, Any]] = state.space
        self._trials = list(state.trials.values())
        self._values = TrialValues(state)
        # The ids of the dimensions in each branch, by the choice's id and the branch's index. None holds the roots.
        self._members: dict[tuple[str, int] | None, list[str]] = defaultdict(list)
        for name, dimension in self._space.items():
            innermost = next(reversed(dimension["under"].items()), None)
            self._members[innermost].append(name)

    def parameters(self, *, varied_only: bool) -> list[Parameter]:
        found: dict[str, dict[int, Any]] = {name: {} for name in self._space}
        for trial in self._trials:
            for name, value in self._read(trial).items():
                found[name][trial.number] = value
        parameters = [self._parameter(name, values) for name, values in found.items() if values]
        varied = [parameter for parameter in parameters if parameter.varies_among(parameter.values)]
        if not varied_only:
            varied = [parameter for parameter in parameters if parameter in varied or self._may_vary(parameter)]
        counts = Counter(parameter.label for parameter in varied)
        labels = [
            self._qualified(parameter) if counts[parameter.label] > 1 else parameter.label for parameter in varied
        ]
        for parameter, label in zip(varied, _distinct(labels), strict=True):
            parameter.label = label
        return varied

    def _may_vary(self, parameter: Parameter) -> bool:
        return parameter.options is None or len(parameter.options) > 1

    def _read(self, trial: TrialRecord) -> dict[str, Any]:
        """Returns the value of each dimension that took effect in the trial."""
        values: dict[str, Any] = {}
        setters: dict[str, str] = {}  # by key; where two dimensions set one key, the deeper one wins
        for name, value in self._walk(trial, None):
            label = self._space[name]["label"]
            if "branches" not in self._space[name]:
                rival = setters.setdefault(label, name)
                if name.count("nested|") < rival.count("nested|"):
                    continue
                values.pop(rival, None)
                setters[label] = name
            values[name] = value
        return values

    def _walk(self, trial: TrialRecord, branch: tuple[str, int] | None) -> Iterator[tuple[str, Any]]:
        for name in self._members[branch]:
            if "branches" not in self._space[name]:
                value = self._values.get(trial, self._space[name]["label"])
                if value is not MISSING:
                    yield name, value
            elif (index := self._branch_taken(trial, name)) is not None:
                yield name, index
                yield from self._walk(trial, (name, index))

    def _branch_taken(self, trial: TrialRecord, choice: str) -> int | None:
        count = self._space[choice]["branches"]
        fitting = [index for index in range(count) if all(self._fits(trial, n) for n in self._members[choice, index])]
        position = (trial.origin.point or {}).get(choice)
        if position is None:
            return max(fitting, key=lambda index: len(self._members[choice, index]), default=None)
        # The position that was drawn tells alike branches apart, but misleads if a branch has been added since.
        drawn = min(int(position * count), count - 1)
        return max(fitting, key=lambda index: (self._keys_set(trial, choice, index), index == drawn), default=drawn)

    def _keys_set(self, trial: TrialRecord, choice: str, index: int) -> int:
        """Returns how many of a branch's keys the trial has set, less those that it has not."""
        dimensions = [self._space[name] for name in self._members[choice, index]]
        is_set = [dimension["label"] in trial.params for dimension in dimensions if "branches" not in dimension]
        return is_set.count(True) - is_set.count(False)

    def _fits(self, trial: TrialRecord, name: str) -> bool:
        dimension = self._space[name]
        if "branches" in dimension:
            return True
        value = self._values.get(trial, dimension["label"])
        if "options" in dimension:
            return value is not MISSING and fingerprint(value) in map(fingerprint, dimension["options"])
        return is_number(value) and dimension["low"] <= value <= dimension["high"]

    def _parameter(self, name: str, values: dict[int, Any]) -> Parameter:
        dimension = self._space[name]
        parameter = Parameter(name, dimension["label"], under=dimension["under"])
        if "branches" in dimension:
            parameter.values = values
            parameter.options = _distinct(self._branch_names(name))
            if key := self._deciding_key(name):
                parameter.label = key
                parameter.options = [value_text(constants[key]) for constants in self._constants(name)]
        elif "options" in dimension or not all(map(is_number, values.values())):
            _fill_choice(parameter, dimension.get("options", []), values)
        else:
            parameter.values = values
            parameter.is_log = dimension["log"] and min(values.values()) > 0
        return parameter

    def _constants(self, choice: str) -> list[dict[str, Any]]:
        """Returns the constants that each branch sets, by key."""
        constants = []
        for index in range(self._space[choice]["branches"]):
            dimensions = (self._space[name] for name in self._members[choice, index])
            constants.append({entry["label"]: entry["options"][0] for entry in dimensions if _is_constant(entry)})
        return constants

    def _deciding_key(self, choice: str) -> str | None:
        """Returns a key that every branch sets to a constant of its own. Users know the choice by that key."""
        constants = self._constants(choice)
        for key in constants[0]:
            if len({value_text(branch[key]) for branch in constants if key in branch}) == len(constants):
                return key
        return None

    def _branch_names(self, choice: str) -> list[str]:
        """Names each branch by the constants that it sets, or else by its keys."""
        names = []
        for index, constants in enumerate(self._constants(choice)):
            words = [f"{key}={value_text(value)}" for key, value in constants.items()]
            if not words:
                words = [self._space[name]["label"] for name in self._members[choice, index]]
            names.append(one_line(", ".join(words) or "base", MAX_BRANCH_NAME))
        return names

    def _qualified(self, parameter: Parameter) -> str:
        """Returns the label with its branch, for a key that several branches set."""
        branches = [self._branch_names(choice)[index] for choice, index in parameter.under.items()]
        if not branches:
            return parameter.label
        by_constants = [name for name in branches if "=" in name]
        return f"{parameter.label} [{', '.join(by_constants or branches[-1:])}]"


def _fill_choice(parameter: Parameter, listed: list[Any], values: dict[int, Any]) -> None:
    """Sets the options to those that the space lists, and any others that trials have had."""
    key_of = partial(fingerprint, is_exact=len(set(map(fingerprint, listed))) < len(listed))  # as for [1, 1.0]
    distinct = {key_of(option): option for option in [*values.values(), *listed]}
    options = [distinct[key] for key in dict.fromkeys([*map(key_of, listed), *distinct])]
    if all(map(is_number, options)):
        options.sort()
        parameter.numbers = options
    indices = {key_of(option): index for index, option in enumerate(options)}
    parameter.choices = options
    parameter.options = _distinct([value_text(option) for option in options])
    parameter.values = {number: indices[key_of(value)] for number, value in values.items()}


def parameters_of(state: RunState, *, varied_only: bool = True) -> list[Parameter]:
    """Returns the dimensions in which the run's trials differ, or else could, in the order of the search file."""
    if not state.drivers:
        return []
    return _SpaceReader(state).parameters(varied_only=varied_only)
