"""Parses the `KEY=VALUE` arguments with which `tuner add` and `tuner train` change one config of a run."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tuner.errors import Fault, InputError, suggest
from tuner.record.state import RunState
from tuner.record.values import dotted, fingerprint
from tuner.spec.command_line.overrides import COMMAND_LINE, parse_overrides
from tuner.spec.files.document import Document
from tuner.spec.files.scalars import is_number
from tuner.spec.settings.blocks import Loop
from tuner.spec.settings.validation import validated
from tuner.spec.space.dimensions import ALLOCATE
from tuner.spec.space.distribution_syntax import names_a_distribution
from tuner.spec.space.injection import LOOP, Assignment, InjectionTarget, TargetIndex


def parse_values(texts: Iterable[str]) -> dict[str, Any]:
    """Returns the value of each key. Values are YAML.

    Raises:
        InputError: If any cannot be parsed.
    """
    values = {}
    for key, value in parse_overrides(texts):
        if isinstance(value, Document) and value.faults:
            raise InputError(*value.faults)
        values[key.removeprefix(ALLOCATE)] = value.data if isinstance(value, Document) else value
    return values


def _target(key: str, state: RunState, index: TargetIndex) -> InjectionTarget:
    driver = state.drivers[-1]
    if not driver.written_base and not key.startswith(f"{LOOP}."):  # then the tuned keys are the whole config
        key = key.removeprefix("base.")
        known = [dimension["label"] for dimension in state.space.values() if "branches" not in dimension]
        known += [name for trial in state.trials.values() for name in trial.params]
        if key not in known:
            raise ValueError(f"{key!r} is not a key of the space. {suggest(key, known)}")
    if key.startswith("base.") and "base" not in driver.written_base:
        key = "/" + key.removeprefix("base.")
    return index.find(key)


def _check_value(target: InjectionTarget, value: Any, state: RunState) -> None:
    if target.paths[0][0] == LOOP:
        _, faults = validated(Loop, {"length": "1 step", str(target.paths[0][1]): value})
        if faults:
            raise ValueError(faults[0][1])
        return
    own = [dimension for dimension in state.space.values() if dimension["label"] == target.key]
    if any(fingerprint(value) == fingerprint(option) for dimension in own for option in dimension.get("options", ())):
        return
    if names_a_distribution(value) or (isinstance(value, list) and target.reaches_scalar):
        raise ValueError("a trial has one value, not a range. Give one.")
    takes_numbers = target.reaches_number or any("low" in dimension for dimension in own)
    if takes_numbers and not is_number(value) and "${" not in str(value):
        raise ValueError(f"expected a number, got {value!r:.60}.")


def parse_assignments(values: dict[str, Any], state: RunState) -> list[Assignment]:
    """Returns what the values set in a config of this run.

    Args:
        values: By a key as in `allocate|KEY`, or by a path that starts with `base.` or `loop.`.
        state: The run.

    Raises:
        InputError: With a fault for each key or value that is wrong.
    """
    index = TargetIndex(state.drivers[-1].written_base)
    assignments = []
    faults = []
    for key, value in values.items():
        try:
            target = _target(key, state, index)
            _check_value(target, value, state)
            assignments.append(Assignment(target, value))
        except ValueError as error:
            faults.append(Fault(COMMAND_LINE, key, str(error).removesuffix(" Or add the key to the base.")))
    if faults:
        raise InputError(*faults)
    return assignments


def parse_added(texts: Iterable[str], state: RunState) -> tuple[str | None, list[Assignment]]:
    """Returns the name and the values of a trial for `tuner add`. `name` names it, unless the space tunes that key."""
    values = parse_values(texts)
    name = None
    if not any(dimension["label"] == "name" for dimension in state.space.values()):
        name = values.pop("name", None)
    return name, parse_assignments(values, state)


def check_loop(written_loop: dict[str, Any]) -> Loop:
    """Returns the loop settings that a command line has led to, or raises InputError."""
    loop, faults = validated(Loop, written_loop)
    if loop is None:
        raise InputError(*(Fault(COMMAND_LINE, dotted((LOOP, *path)), message) for path, message in faults))
    return loop
