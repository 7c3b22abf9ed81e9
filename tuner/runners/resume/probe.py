"""Finds the keys that a fork may change, by trying other values on a real checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from tuner.planning.attempts import Attempt
from tuner.runners.resume.forks import PACE, Retuning, Sighting, is_drawn, is_rate
from tuner.runners.resume.plain_values import decode
from tuner.runners.resume.variables import named

Trained = tuple[Sighting, float]  # the variables at an evaluation, and its score


class Setups(Protocol):
    """Runs the user's code on the side, and records nothing of it."""

    def set_up(self, attempt: Attempt) -> Sighting:
        """Returns the variables of a fresh start."""

    def load(self, attempt: Attempt, retuning: Retuning) -> Sighting:
        """Returns those of a fork that has loaded the checkpoint, and has been given its own values."""

    def train(self, attempt: Attempt, retuning: Retuning) -> Trained | None:
        """Trains such a fork to its next evaluation. Returns None if that cannot be done."""


class _Verdict(NamedTuple):
    why_fixed: str | None = None
    is_temporary: bool = False  # the key has an effect now, which it may lose later


class _Fork(NamedTuple):
    """A variant whose values have survived the load."""

    attempt: Attempt
    retuning: Retuning
    changed: set[str]  # the leaves in which its loaded variables differ from the trial's own


def _flattened(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened(f"{path}.{key}", item)
    else:
        yield path, value


def _leaves(sighting: Sighting) -> dict[str, Any]:
    """Returns the plain values by their paths, with dicts taken apart, since one may hold both settings and state."""
    values = sighting.snapshot.values
    return dict(leaf for path, encoded in values.items() for leaf in _flattened(path, decode(encoded)))


def _changed_leaves(one: Sighting, other: Sighting) -> set[str]:
    ours, theirs = (_leaves(sighting) | sighting.snapshot.digests for sighting in (one, other))
    return {path for path in ours.keys() | theirs.keys() if repr(ours.get(path)) != repr(theirs.get(path))}


class Probe:
    """Tries each of an attempt's variants as a fork of its checkpoint.

    Args:
        attempt: The probe.
        setups: Runs the code.
    """

    def __init__(self, attempt: Attempt, setups: Setups) -> None:
        self._setups = setups
        self._fresh = setups.set_up(attempt)
        self._noise = self._fresh.differences(setups.set_up(attempt))
        self._attempt = replace(attempt, noisy_paths=frozenset(self._noise & self._fresh.snapshot.values.keys()))
        self._unchanged = Retuning(self._attempt, self._fresh, self._fresh)
        self._loaded = setups.load(self._attempt, self._unchanged)

    def findings(self) -> dict[str, Any]:
        """Returns the fields of `KeysProbed`."""
        verdicts = {name: self._verdict(name) for name in self._attempt.variants}
        return {
            "why_fixed": {name: verdict.why_fixed for name, verdict in verdicts.items()},
            "temporary": [name for name, verdict in verdicts.items() if verdict.is_temporary],
            "noisy_paths": sorted(self._attempt.noisy_paths),
        }

    def _verdict(self, name: str) -> _Verdict:
        forks = []
        for variant in self._attempt.variants[name]:
            try:
                fork = self._fork_or_reason(self._attempt.with_values(variant))
            except Exception as error:  # the trial's own values have just worked
                raised = f"{type(error).__name__}: {str(error).strip():.150}".rstrip(".")
                return _Verdict(f"a fork with another value raises {raised}")
            if isinstance(fork, str):
                return _Verdict(fork)
            forks.append(fork)
        if not forks:
            return _Verdict("a fork could have no other value of it")
        verdicts = [self._verdict_of_late_groups(forks[0]), self._verdict_of_training(forks)]
        why_fixed = next((verdict.why_fixed for verdict in verdicts if verdict.why_fixed), None)
        return _Verdict(why_fixed, not why_fixed and any(verdict.is_temporary for verdict in verdicts))

    def _verdict_of_late_groups(self, fork: _Fork) -> _Verdict:
        """Fixes an optimizer's key if a group that training has added may hold a multiple of it, or else a constant.

        Only a drawn value's digits tell those apart, so this concerns a round one, such as an option of a choice.
        """
        fresh = self._fresh.snapshot.values
        tuned = [path for path in fork.changed & fresh.keys() if ".param_groups." in path]
        values = [value for key, value in self._attempt.params.items() if value != fork.attempt.params.get(key)]
        if not tuned or any(map(is_drawn, values)):
            return _Verdict()
        names = {path.rpartition(".")[2] for path in tuned}
        for path, value in self._loaded.snapshot.values.items():
            is_late = ".param_groups." in path and path not in fresh and path.rpartition(".")[2] in names
            if is_late and value and path not in fork.changed:
                why = f"training has added a group to {named([path])}, whose value may follow from it"
                return _Verdict(f"{why}. Draw it from a continuous range")
        return _Verdict(is_temporary=self._loaded.has_idle_parameters)

    def _fork_or_reason(self, attempt: Attempt) -> _Fork | str:
        """Returns the fork if all that its value changes in a fresh setup can go on from the checkpoint."""
        fresh = self._fresh
        other = self._setups.set_up(attempt)
        if any(other.layout.get(path, part) != part for path, part in fresh.layout.items()):
            return "it shapes the model or its optimizer"
        if other.snapshot.values.get(PACE) != fresh.snapshot.values.get(PACE):
            return "it changes the count of steps, by which the framework finds its place after a checkpoint"
        if reshaped := [path for path, shape in fresh.schedules.items() if other.schedules.get(path, shape) != shape]:
            return f"it changes the length or the shape of the schedule in {named(reshaped)}, which is under way"
        retuning = Retuning(attempt, fresh, other)
        loaded = self._setups.load(attempt, retuning)
        # A rate that its schedule has at zero just now is the same under any factor.
        at_zero = {path for path, value in self._loaded.snapshot.values.items() if path.endswith(".lr") and value == 0}
        # A path that only one has may hold an id, as a hook's does. A missing layer shows in its container's length.
        changed = fresh.differences(other).intersection(fresh.snapshot.paths, other.snapshot.paths)
        if lost := sorted(changed - self._noise - at_zero - self._loaded.differences(loaded)):
            return f"a checkpoint would overwrite what it sets in {named(lost)}"
        return _Fork(attempt, retuning, _changed_leaves(self._loaded, loaded))

    def _verdict_of_training(self, forks: list[_Fork]) -> _Verdict:
        """Trains under a key whose effect the setup does not show, or which may be a batch size."""
        own = self._attempt.params
        is_count = any(type(value) is int and value != own.get(key) for key, value in forks[0].attempt.params.items())
        is_plain_to_see = any(map(self._reaches_state, forks))
        if (is_plain_to_see and not is_count) or not self._control:
            return _Verdict()
        (control, score), noise = self._control
        leaves = _leaves(control)
        for fork in forks:
            trained = self._train(fork.attempt, fork.retuning)
            if trained is None:
                return _Verdict()
            differing = _changed_leaves(control, trained[0]) - noise
            effects = differing - fork.changed
            counters = sorted(path for path in effects if type(leaves.get(path)) is int)
            if is_count and counters and any(map(is_rate, effects)):
                counter = named([min(counters, key=lambda path: path.count("."))])
                return _Verdict(f"it changes the pace of {counter}, and with that the learning rate's schedule")
            if is_plain_to_see:
                return _Verdict()
            if effects or trained[1] != score:
                # Training may keep a float that it has made of the key, and stop reading the key itself.
                kept = _leaves(self._fresh).keys() | _changed_leaves(self._loaded, control)
                made = (differing & kept) - _changed_leaves(self._fresh, fork.retuning.new)
                floats = [leaves[path] for path in made if isinstance(leaves.get(path), float)]
                return _Verdict(is_temporary=any(value != score for value in floats))  # a best score is only a result
        at = self._attempt.checkpoint_at
        place = f"epoch {at.epochs:g}" if at.epochs else f"step {at.steps}"
        return _Verdict(f"after {place}, training is exactly the same under another value. Read it in each pass")

    def _reaches_state(self, fork: _Fork) -> bool:
        """Returns whether the value has gone into an array, a model, an optimizer, or a number that training moves."""
        changed = fork.changed & _changed_leaves(self._fresh, fork.retuning.new)
        changed -= self._noise
        owners = tuple(f"{path}." for path in self._fresh.layout)
        state = _changed_leaves(self._fresh, self._loaded) | self._fresh.snapshot.digests.keys()
        return any(path in state or path.startswith(owners) for path in changed)

    @cached_property
    def _control(self) -> tuple[Trained, set[str]] | None:
        """Training under the trial's own values, and where two such differ. None if it does not repeat exactly."""
        first = self._train(self._attempt, self._unchanged)
        second = first and self._train(self._attempt, self._unchanged)
        if not first or not second or first[1] != second[1]:
            return None
        noise = _changed_leaves(first[0], second[0])
        arrays = first[0].setup.digests.keys() & first[0].snapshot.digests.keys()
        return None if noise & arrays else (first, noise)

    def _train(self, attempt: Attempt, retuning: Retuning) -> Trained | None:
        try:
            return self._setups.train(attempt, retuning)
        except Exception:  # as a far value may well cause. It costs a fork no more than it would any trial
            return None
