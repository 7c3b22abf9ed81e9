"""The command that resumes a run with one of its ranges widened."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tuner.core.files import DICT
from tuner.record.events import DriverStarted
from tuner.record.state import RunState
from tuner.record.values import KeyPath, dotted
from tuner.spec.files.scalars import without_quotes
from tuner.spec.files.writer import as_flow_yaml
from tuner.spec.settings.amounts import parse_amount
from tuner.spec.space.dimensions import ALLOCATE, NESTED

RANGES = ("uniform", "loguniform", "int", "logint", "quniform", "qloguniform")
MAX_FACTOR = 10  # by which a logarithmic range grows
LIMIT_GROWTH = 1.5  # of the search's limits, so that it has something left to spend on the new values
MIN_NEW_TRIALS = 10


def _entries(written: Any, path: KeyPath, prefix: str = "") -> Iterator[tuple[str, KeyPath, Any]]:
    """Yields the id, the path and the value of each `allocate|` entry in a space as it was written."""
    for key, value in (written or {}).items():
        label = key.partition("|")[2].strip()
        if key.startswith(ALLOCATE):
            yield prefix + label, (*path, key), value
        elif "choice" in (value or {}):
            for index, branch in enumerate(value["choice"]):
                yield from _entries(branch, (*path, key, "choice", index), f"{prefix}{NESTED}{label}/{index}/")
        else:
            yield from _entries(value, (*path, key), f"{prefix}{NESTED}{label}/")


def _beyond(end: float, other: float, *, is_log: bool, step: float | None) -> float | None:
    """Returns a bound that lies past `end` as seen from `other`, or None if nothing sensible is there.

    A positive parameter stays positive, and one below 1 stays below 1, since it may be a probability.
    """
    if end == 0:
        return None
    if is_log:
        bound = end * min(max(end / other, 1 / MAX_FACTOR), MAX_FACTOR)
    else:
        bound = end + (end - other)
        if 0 < end < other:
            bound = max(bound, end / 4)
        elif 0 <= other < end < 1:
            bound = min(bound, (end + 1) / 2)
    if step:
        steps = round(bound / step)
        if end > 0:
            steps = max(1, steps)
        bound = round(steps * step, 12)
    else:
        digits = 2 + max(0, math.ceil(math.log10(abs(end / (bound - end)))))
        bound = float(f"{bound:.{digits}g}")
    return bound if (bound - end) * (end - other) > 0 else None


def _widened_choice(options: list[Any], *, is_upper: bool) -> list[Any] | None:
    end, neighbour, *_ = sorted(options, reverse=is_upper)
    is_log = min(options) > 0 and max(options) >= 4 * min(options)
    step = 1 if all(isinstance(option, int) for option in options) else None
    bound = _beyond(end, neighbour, is_log=is_log, step=step)
    if bound is None:
        return None
    return sorted([*options, bound], reverse=options[0] > options[-1])


def _widened(written: Any, *, is_upper: bool) -> Any:
    """Returns a distribution with one end moved outwards, or None for a prior, whose ends are no edges."""
    if isinstance(written, list):
        return _widened_choice(written, is_upper=is_upper)
    if written.keys() == {"choice"}:
        options = _widened_choice(list(written["choice"]), is_upper=is_upper)
        return options and {"choice": options}
    kind = next((kind for kind in RANGES if kind in written), None)
    if kind is None:
        return None
    low, high, *quantum = map(without_quotes, written[kind])
    step = 1 if kind.endswith("int") else next(iter(quantum), None)
    if is_upper:
        high = _beyond(high, low, is_log="log" in kind, step=step)
    else:
        low = _beyond(low, high, is_log="log" in kind, step=step)
    if low is None or high is None:
        return None
    return {kind: [low, high, *quantum]}


def _raised_limits(state: RunState) -> dict[str, Any]:
    search = state.drivers[-1].settings["search"]
    limits: dict[str, Any] = {}
    if trials := search["trials"]:
        limits["search.trials"] = max(math.ceil(trials * LIMIT_GROWTH), trials + MIN_NEW_TRIALS)
    for key in ("budget", "timeout"):
        if search[key]:
            amount = parse_amount(search[key])
            limits[f"search.{key}"] = str(replace(amount, value=math.ceil(amount.value * LIMIT_GROWTH)))
    return limits


def _command(driver: DriverStarted, changes: dict[str, Any]) -> str:
    kept = {key: value for key, value in driver.overrides.items() if key not in changes}
    arguments = []
    for key, value in (kept | changes).items():
        text = value if key in ("name", "storage") else as_flow_yaml(value)
        arguments.append(f"{key}={text}")
    if driver.search_file == DICT:
        return f"tuner.run(search, {', '.join(map(repr, arguments))})"
    file = os.path.join(driver.folder, driver.search_file).removeprefix(os.path.join(os.getcwd(), ""))
    return shlex.join(["tune-run", file or "FILE", *arguments])


def widening_command(state: RunState, dimension: str, *, is_upper: bool) -> str | None:
    """Returns the `tune-run` command that widens a range, or None if it cannot be widened on that side.

    The command repeats the overrides that the run was started with, and raises the search's limits. For a search
    that was given as a dict, it is a call in Python.

    Args:
        state: The run's record.
        dimension: The id of a range, or of a choice among numbers.
        is_upper: Which end to move.
    """
    driver = state.drivers[-1]
    for name, path, written in _entries(driver.written_space, ("space",)):
        if name == dimension and (widened := _widened(written, is_upper=is_upper)):
            return _command(driver, {dotted(path): widened, **_raised_limits(state)})
    return None
