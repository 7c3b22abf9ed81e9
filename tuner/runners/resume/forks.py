"""Gives a fork its own values after its parent's checkpoint has been loaded.

Where the variables of a fresh setup differ between two configs, the config has put a value there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from tuner.planning.attempts import Attempt
from tuner.runners.resume.plain_values import decode, encode
from tuner.runners.resume.schedules import keep_floor, shape_of
from tuner.runners.resume.variables import Snapshot, Variables
from tuner.training.optim.retuning import plain, retuned

PACE = "pace:"  # the path of what a framework takes to be the same as in its checkpoint, such as an epoch's steps
Look = Callable[[], Variables]  # takes a thorough look at some code's variables as they are now


@dataclass(frozen=True)
class Sighting:
    """The variables of some code as it is about to train. It keeps none of them alive.

    Attributes:
        snapshot: Their values.
        setup: The part of that on which any two setups of a trial should agree.
        layout: What each of torch's modules and optimizers among them is made of.
        schedules: The shape of each of torch's schedulers, if the code will not go on to train.
    """

    snapshot: Snapshot
    setup: Snapshot
    layout: dict[str, Any]
    schedules: dict[str, Any]

    @classmethod
    def of(cls, variables: Variables, *, will_train: bool = False) -> Sighting:
        schedules = {} if will_train else {path: shape_of(found) for path, found in variables.schedulers().items()}
        return cls(variables.snapshot, variables.setup(), variables.layout(), schedules)

    def differences(self, other: Sighting) -> set[str]:
        """Returns the paths at which the two differ."""
        return {*self.snapshot.differences(other.snapshot), *other.snapshot.differences(self.snapshot)}


def _replaced(value: Any, floats: dict[float, Any], *, in_lists: bool) -> Any:
    """Returns a plain value with these floats replaced. A list may be a log of values, which has to stay true."""
    if type(value) is dict:
        return {key: _replaced(item, floats, in_lists=in_lists) for key, item in value.items()}
    if type(value) is tuple or (in_lists and type(value) is list):
        return type(value)(_replaced(item, floats, in_lists=in_lists) for item in value)
    return floats.get(value, value) if type(value) is float else value


def _changed(variables: Variables, values: dict[str, Any]) -> Variables:
    """Sets the values that are new, and looks again. An old one may be at an alias, where it would undo a change."""
    now = variables.snapshot.values
    variables.restore(Snapshot({path: value for path, value in values.items() if value != now[path]}))
    return variables.again()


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
        merged = {}
        # By their holders, since a group's rate follows its `initial_lr`.
        holders: dict[str, dict[str, tuple[Any, ...]]] = defaultdict(dict)
        for path, value in now.items():
            holder, dot, name = path.rpartition(".")
            if path not in self._old:
                # A group or a scheduler that training has made is in no setup, so only an exact copy shows a key.
                if ".param_groups." in path or path in schedulers:
                    saved = decode(value)
                    holders[holder + dot][name] = saved, saved, _replaced(saved, self._copies, in_lists=True)
            elif path in self._new and path not in settled and path not in self._noisy_paths:
                old = self._old[path]
                new = self._new[path]
                if name == "initial_lr" or (path in trained and (old != new or name == "lr")):
                    holders[holder + dot][name] = decode(value), decode(old), decode(new)
                elif value == old != new:
                    merged[path] = new
        for prefix, members in holders.items():
            saved, old, new = ({name: values[index] for name, values in members.items()} for index in range(3))
            merged |= {prefix + name: encode(value) for name, value in retuned(saved, plain(old), plain(new)).items()}
        variables = _changed(variables, merged)
        # Training may have copied a value anywhere. Only one with a random draw's digits cannot be there by chance.
        drawn = {value: new for value, new in self._copies.items() if value != float(f"{value:.9g}")}
        copies = {}
        for path, value in variables.snapshot.values.items():
            if path in trained and isinstance(saved := decode(value), float | dict):
                copies[path] = encode(_replaced(saved, drawn, in_lists=False))
        _changed(variables, copies)
        for path in schedulers.keys() & self._old.keys():
            keep_floor(schedulers[path], decode(self._old[path]))


@dataclass(frozen=True)
class Takeover:
    """How a fork goes on from its parent's state, once its training has arrived there.

    Attributes:
        retuning: Gives it its own values.
        then: Is called after that, with a way to look at its variables. It may raise to end the call.
    """

    retuning: Retuning
    then: Callable[[Look], None] = lambda look: None
