"""What the record keeps so that an Optuna study can be rebuilt. This module does not import Optuna."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

from tuner.record.events import DriverStarted, StudyAttributesSet, StudyTrialAdded
from tuner.secrets.redaction import redact

CONSTRAINTS = "constraints"  # the system attribute under which Optuna keeps them, or the start of its name


def recordable(value: Any) -> Any:
    """Returns a value that the ledger can hold. Any other object becomes a text that is the same in every process."""
    if isinstance(value, Mapping):
        return {recordable(key): recordable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = list(map(recordable, value))
        return items if isinstance(value, list) else tuple(items)
    if value is None or type(value) in (bool, int, float):
        return value
    if hasattr(type(value), "tolist"):  # NumPy's scalars and arrays, and tensors
        return recordable(value.tolist())
    if isinstance(value, str):
        return redact(str(value))
    return redact(getattr(value, "__qualname__", None) or re.sub(r" at 0x\w+", "", repr(value)))


def option_key(option: Any) -> str:
    """Returns a text by which an option is still known after JSON or YAML has made lists of its tuples."""
    return json.dumps(json.loads(json.dumps(option)), sort_keys=True)


def _as_option(choice: Any) -> Any:
    option = recordable(choice)
    try:
        json.dumps(option)
    except TypeError:  # a mapping whose keys are tuples
        return repr(option)
    return option


def recordable_options(choices: Sequence[Any]) -> list[Any]:
    """Returns an option for each choice, which JSON can hold. Objects that would look alike get their index too."""
    options = list(map(_as_option, choices))
    counts = Counter(map(option_key, options))
    for index, (choice, option) in enumerate(zip(choices, options, strict=True)):
        is_literal = isinstance(choice, Number | None) or (isinstance(choice, str) and choice == option)
        if counts[option_key(option)] > 1 and not is_literal:
            options[index] = f"{option} #{index}"
    return options


def constraints_in(system_attrs: dict[str, Any]) -> dict[str, float]:
    """Returns, as metrics, the values from `set_constraint` or a sampler's `constraints_func`. Above 0 is broken."""
    values = {str(index): value for index, value in enumerate(system_attrs.get(CONSTRAINTS) or ())}
    for key, value in system_attrs.items():
        if key.startswith(f"{CONSTRAINTS}:"):
            values[key.partition(":")[2]] = value
    return {f"constraint {name}": float(value) for name, value in values.items()}


def widened(known: dict[str, Any] | None, name: str, dimension: dict[str, Any]) -> dict[str, Any]:
    """Returns a parameter of an Optuna objective as a dimension, with a range that holds every trial's."""
    widest = {"label": name, "under": {}, **dimension}
    if known and "low" in known and "low" in dimension and known["log"] == dimension["log"]:
        widest["low"] = min(known["low"], dimension["low"])
        widest["high"] = max(known["high"], dimension["high"])
    return widest


@dataclass
class StudyRecord:
    """The study of a run's Optuna sampler, apart from what each trial's own record holds.

    Attributes:
        trials: Each of the study's trials by its number there, with the driver that added it.
        space: The dimensions that an Optuna objective has asked for, described as in `DriverStarted`.
        stopped_under: The latest driver under which `study.stop` was called.
    """

    trials: dict[int, tuple[StudyTrialAdded, DriverStarted]] = field(default_factory=dict)
    user_attrs: dict[str, Any] = field(default_factory=dict)
    system_attrs: dict[str, Any] = field(default_factory=dict)
    space: dict[str, dict[str, Any]] = field(default_factory=dict)
    stopped_under: DriverStarted | None = None

    def apply(self, event: StudyTrialAdded | StudyAttributesSet, driver: DriverStarted) -> None:
        """Brings it up to date with an event that this driver wrote."""
        if isinstance(event, StudyTrialAdded):
            self.trials[event.number] = event, driver
            return
        self.user_attrs |= event.user_attrs
        self.system_attrs |= event.system_attrs
        if event.stops:
            self.stopped_under = driver
