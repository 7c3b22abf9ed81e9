"""Gives a fork its own values after its parent's checkpoint has been loaded, and finds the keys for which that works.

Both compare setups. Where the variables of a fresh setup differ between two configs, the config has put a value there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any

from tuner.planning.attempts import Attempt
from tuner.runners.resume.plain_values import decode, encode
from tuner.runners.resume.variables import Snapshot, Variables, named
from tuner.training.optim.retuning import plain, retuned


@dataclass(frozen=True)
class Sighting:
    """The variables of some code as it is about to train. It keeps none of them alive.

    Attributes:
        snapshot: Their values.
        setup: The part of that on which any two setups of a trial should agree.
        layout: What each of torch's modules and optimizers among them is made of.
    """

    snapshot: Snapshot
    setup: Snapshot
    layout: dict[str, Any]

    @classmethod
    def of(cls, variables: Variables) -> Sighting:
        return cls(variables.snapshot, variables.setup(), variables.layout())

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
        merged = {}
        # By their holders, since a group's rate follows its `initial_lr`.
        holders: dict[str, dict[str, tuple[Any, ...]]] = defaultdict(dict)
        for path, value in now.items():
            holder, dot, name = path.rpartition(".")
            if path not in self._old:
                # A group or a scheduler that training has made is in no setup, so only an exact copy shows a key.
                if ".param_groups." in path or variables.is_scheduler(path):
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
        # Training may have copied a value anywhere. Only one with a random draw's digits cannot be there by chance.
        drawn = {value: new for value, new in self._copies.items() if value != float(f"{value:.9g}")}
        for path in filter(trained.__contains__, now):
            saved = decode(merged.get(path, now[path]))
            if isinstance(saved, float | dict):
                merged[path] = encode(_replaced(saved, drawn, in_lists=False))
        variables.restore(Snapshot(merged))


def probe_keys(
    attempt: Attempt, set_up: Callable[[Attempt], Sighting], load: Callable[[Attempt, Retuning], Sighting]
) -> dict[str, Any]:
    """Tries each of a probe's variants as a fork, without training, and returns the fields of `KeysProbed`.

    A fork may change a key if all that this changes in a fresh setup is still changed once the checkpoint is loaded.

    Args:
        attempt: The probe.
        set_up: Sets an attempt up afresh.
        load: Sets an attempt up as a fork, from the probe's checkpoint.
    """
    fresh = set_up(attempt)
    noise = fresh.differences(set_up(attempt))
    noisy_paths = noise & fresh.snapshot.values.keys()
    attempt = replace(attempt, noisy_paths=frozenset(noisy_paths))
    loaded = load(attempt, Retuning(attempt, fresh, fresh))
    # A rate that its schedule has at zero just now is the same under any factor.
    at_zero = {path for path, value in loaded.snapshot.values.items() if path.endswith(".lr") and value == 0}

    def why_fixed(fork: Attempt) -> str | None:
        try:
            other = set_up(fork)
            if any(other.layout.get(path, part) != part for path, part in fresh.layout.items()):
                return "it shapes the model or its optimizer"
            kept = loaded.differences(load(fork, Retuning(fork, fresh, other)))
        except Exception as error:  # the trial's own values have just worked
            return f"a fork with another value raises {type(error).__name__}: {str(error).strip():.150}".rstrip(".")
        # A path that only one has may hold an id, as a hook's does. A missing layer shows in its container's length.
        changed = fresh.differences(other).intersection(fresh.snapshot.paths, other.snapshot.paths)
        if lost := sorted(changed - noise - at_zero - kept):
            return f"a checkpoint would overwrite what it sets in {named(lost)}"
        return None

    reasons = {}
    for name, variants in attempt.variants.items():
        found = filter(None, (why_fixed(attempt.with_values(variant)) for variant in variants))
        reasons[name] = next(found, None) if variants else "a fork could have no other value of it"
    return {"why_fixed": reasons, "noisy_paths": sorted(noisy_paths)}
