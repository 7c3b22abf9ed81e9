"""Gives a fork its own values after its parent's checkpoint has been loaded.

Where the variables of a fresh setup differ between two configs, the config has put a value there.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from typing import Any

from tuner.planning.attempts import Attempt
from tuner.runners.resume.plain_values import decode, encode
from tuner.runners.resume.schedules import keep_floor, shape_of
from tuner.runners.resume.variables import Snapshot, Variables
from tuner.training.optim.retuning import plain, retuned

PACE = "pace:"  # the path of what a framework takes to be the same as in its checkpoint, such as an epoch's steps
Look = Callable[[], Variables]  # takes a thorough look at some code's variables as they are now
_Holders = dict[str, dict[str, tuple[Any, Any, Any]]]  # a saved, an old and a new value, by path prefix and name


@dataclass(frozen=True)
class Sighting:
    """The variables of some code as it is about to train. It keeps none of them alive.

    Attributes:
        snapshot: Their values.
        setup: The part of that on which any two setups of a trial should agree.
        layout: What each of torch's modules and optimizers among them is made of.
        schedules: The shape of each of torch's schedulers, if the code will not go on to train.
        has_idle_parameters: Whether a module has parameters that no optimizer holds, for which one may come later.
    """

    snapshot: Snapshot
    setup: Snapshot
    layout: dict[str, Any]
    schedules: dict[str, Any]
    has_idle_parameters: bool

    @classmethod
    def of(cls, variables: Variables, *, will_train: bool = False) -> Sighting:
        schedules = {} if will_train else {path: shape_of(found) for path, found in variables.schedulers().items()}
        has_idle_parameters = variables.has_idle_parameters()
        return cls(variables.snapshot, variables.setup(), variables.layout(), schedules, has_idle_parameters)

    def differences(self, other: Sighting) -> set[str]:
        """Returns the paths at which the two differ."""
        return {*self.snapshot.differences(other.snapshot), *other.snapshot.differences(self.snapshot)}


def is_rate(path: str) -> bool:
    """Returns whether this is the path of a parameter group's learning rate."""
    return ".param_groups." in path and path.endswith(".lr")


def is_drawn(value: Any) -> bool:
    """Returns whether this is a float with a random draw's digits, which nobody has written into the code."""
    return type(value) is float and math.isfinite(value) and value != float(f"{value:.9g}")


def _is_round(factor: float) -> bool:
    """Returns whether code might multiply or divide by this number. A random one passes once in 100 million."""
    return any(math.isclose(number, float(f"{number:.4g}"), rel_tol=1e-13) for number in (factor, 1 / factor))


def _copied(value: float, floats: dict[float, Any]) -> Any:
    return floats.get(value, value)


def _derived(value: float, floats: dict[float, Any]) -> Any:
    """Returns the new value of a copy of one of these floats, or of a round multiple such as `lr / 10`."""
    if value not in floats and is_drawn(value):
        for old, new in floats.items():
            if is_drawn(old) and (factor := value / old) and _is_round(factor):
                return factor * new
    return _copied(value, floats)


def _replaced(value: Any, new_float: Callable[[float], Any], *, in_lists: bool) -> Any:
    """Returns a plain value with its floats replaced. A list may be a log of values, which has to stay true."""
    if type(value) is dict:
        return {key: _replaced(item, new_float, in_lists=in_lists) for key, item in value.items()}
    if type(value) is tuple or (in_lists and type(value) is list):
        return type(value)(_replaced(item, new_float, in_lists=in_lists) for item in value)
    return new_float(value) if type(value) is float else value


def _merged(holders: _Holders) -> dict[str, Any]:
    """Returns the new values by their paths. Each holder's are merged together, since a rate follows `initial_lr`."""
    merged: dict[str, Any] = {}
    for prefix, members in holders.items():
        saved, old, new = ({name: values[index] for name, values in members.items()} for index in range(3))
        merged |= {prefix + name: encode(value) for name, value in retuned(saved, plain(old), plain(new)).items()}
    return merged


def _changed(variables: Variables, values: dict[str, Any]) -> Variables:
    """Sets the values that are new, and looks again. An old one may be at an alias, where it would undo a change."""
    now = variables.snapshot.values
    return variables.restore(Snapshot({path: value for path, value in values.items() if value != now[path]}))


class Retuning:
    """The change from a parent's values to its fork's.

    Args:
        attempt: The fork's first.
        old: A fresh setup with the parent's config.
        new: One with the fork's.
    """

    def __init__(self, attempt: Attempt, old: Sighting, new: Sighting) -> None:
        assert attempt.forked_from
        self.new = new
        self._old = old.snapshot.values
        self._new = new.snapshot.values
        self._noisy_paths = attempt.noisy_paths
        before = attempt.forked_from.params
        self._copies = {
            value: attempt.params[key]
            for key, value in before.items()
            if type(value) is float and key in attempt.params and list(before.values()).count(value) == 1
        }

    def apply(self, variables: Variables, trained: Container[str], settled: Container[str] = ()) -> None:
        """Replaces the parent's values among these variables.

        Args:
            variables: As they are with the parent's checkpoint loaded.
            trained: The paths whose values are the parent's, and may have moved since its setup.
            settled: Those of a setup's paths that have their new values already.
        """
        now = variables.snapshot.values
        schedulers = variables.schedulers()
        merged = self._of_the_setup(now, trained, settled)
        sources = self._rates(now | merged) | self._copies
        merged |= self._of_late_optimizers(now, schedulers, sources)
        variables = _changed(variables, merged)
        _changed(variables, self._made_by_training(variables.snapshot.values, trained))
        for path in schedulers.keys() & self._old.keys():
            keep_floor(schedulers[path], decode(self._old[path]))

    def _of_the_setup(self, now: dict[str, Any], trained: Container[str], settled: Container[str]) -> dict[str, Any]:
        """Returns the new values of what both setups have."""
        merged = {}
        holders: _Holders = defaultdict(dict)
        for path, value in now.items():
            if path not in self._old or path not in self._new or path in settled or path in self._noisy_paths:
                continue
            holder, dot, name = path.rpartition(".")
            old = self._old[path]
            new = self._new[path]
            if name == "initial_lr" or (path in trained and (old != new or name == "lr")):
                holders[holder + dot][name] = decode(value), decode(old), decode(new)
            elif value == old != new:
                merged[path] = new
        return merged | _merged(holders)

    def _rates(self, retuned_values: dict[str, Any]) -> dict[float, Any]:
        """Returns the fork's present rates by its parent's. A late group often starts at a share of one."""
        rates = {}
        for path in filter(is_rate, retuned_values.keys() & self._old.keys() & self._new.keys()):
            first = path.removesuffix("lr") + "initial_lr"
            old, new = (values.get(first, values[path]) for values in (self._old, self._new))
            rate = retuned_values[path]
            if is_drawn(old) and type(rate) is float and new and new != old:
                rates[rate / new * old] = rate
        return rates

    def _of_late_optimizers(
        self, now: dict[str, Any], schedulers: Container[str], sources: dict[float, Any]
    ) -> dict[str, Any]:
        """Returns the new values of the groups and schedulers that training has made, which are in no setup."""
        holders: _Holders = defaultdict(dict)
        for path in now.keys() - self._old.keys():
            if ".param_groups." in path or path in schedulers:
                holder, dot, name = path.rpartition(".")
                saved = decode(now[path])
                new = _replaced(saved, partial(_derived, floats=sources), in_lists=True)
                holders[holder + dot][name] = saved, saved, new
        return _merged(holders)

    def _made_by_training(self, now: dict[str, Any], trained: Container[str]) -> dict[str, Any]:
        """Returns the new values of what training has made of a drawn value, which cannot be there by chance."""
        drawn = {value: new for value, new in self._copies.items() if is_drawn(value)}
        values = {}
        for path, value in now.items():
            if path in trained and isinstance(saved := decode(value), float | dict):
                # What the setup has given a number may be a sum, which passes through multiples of its terms.
                rule = _derived if self._old.get(path) is None else _copied
                values[path] = encode(_replaced(saved, partial(rule, floats=drawn), in_lists=False))
        return values


@dataclass(frozen=True)
class Takeover:
    """How a fork goes on from its parent's state, once its training has arrived there.

    Attributes:
        retuning: Gives it its own values.
        then: Is called after that, with a way to look at its variables. It may raise to end the call.
    """

    retuning: Retuning
    then: Callable[[Look], None] = lambda look: None
