"""Translates one parameter of a Hydra sweep into a distribution of ours."""

from __future__ import annotations

from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, Override, RangeSweep
from hydra.errors import HydraException

from tuner.spec.files.scalars import is_number, without_quotes
from tuner.spec.importers.sweeps.parameters import MAX_GRID_VALUES

_OLD_KEYS = {"type", "choices", "low", "high", "log", "step"}


def parse(text: str) -> Override:
    """Returns what Hydra reads in `key=value`. Raises ValueError if it cannot."""
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException as error:
        problem = " ".join(str(error).partition("See https:")[0].split()).removesuffix(".")
        fix = "Write a value, or a sweep like choice(a, b), range(1, 9, 2) or tag(log, interval(1e-4, 0.1))."
        raise ValueError(f"Hydra cannot read this: {problem:.300}. {fix}") from None


def _choice(values: Any) -> dict[str, Any]:
    options = list(islice(values, MAX_GRID_VALUES + 1))
    if not 0 < len(options) <= MAX_GRID_VALUES:
        raise ValueError(f"this gives no value, or more than {MAX_GRID_VALUES:,}. Change its bounds or its step.")
    return {"choice": options}


def _stepped(low: float, high: float, step: float) -> dict[str, Any]:
    """Returns Optuna's range with a step, which counts from `low` and includes `high`."""
    if step <= 0 or low > high:
        raise ValueError(f"this runs from {low} to {high} in steps of {step}. Make it run upwards.")
    kind = int if all(isinstance(number, int) for number in (low, high, step)) else float
    first, last, size = (Decimal(repr(number)) for number in (low, high, step))
    if kind is int and step == 1:
        return {"int": [low, high]}
    # `quniform` counts from 0, and gives integers if its step is whole.
    if first % size == 0 and (kind is int or step % 1):
        return {"quniform": [low, high, step]}
    return _choice(kind(first + index * size) for index in range(int((last - first) / size) + 1))


def _interval(low: Any, high: Any, *, is_log: bool) -> dict[str, Any]:
    kind = "int" if isinstance(low, int) and isinstance(high, int) else "uniform"
    return {f"log{kind}" if is_log else kind: [low, high]}


def _matching_options(override: Override, glob: Glob, folder: Path | None) -> dict[str, Any]:
    if folder is None:
        raise ValueError("glob needs the config folder, which the program's @hydra.main does not show. Use choice().")
    group = folder / override.key_or_group
    options = glob.filter(sorted(file.stem for file in group.glob("*.yaml")))
    if not options:
        raise ValueError(f"no file in {group} matches. List the options with choice().")
    return {"choice": options}


def translate_sweep(override: Override, folder: Path | None, *, is_grid: bool) -> dict[str, Any]:
    """Returns the value of the `allocate|` entry that stands for a sweep.

    Args:
        override: A key and its sweep.
        folder: The config folder.
        is_grid: Whether every value is tried, in which case a range leaves out its end.

    Raises:
        ValueError: With what is wrong and how to fix it.

    Example:
        >>> translate_sweep(parse("width=tag(log, int(interval(8, 64)))"), None, is_grid=False)
        {'logint': [8, 64]}
    """
    sweep: Any = override.value()
    if isinstance(sweep, Glob):
        return _matching_options(override, sweep, folder)
    if isinstance(sweep, IntervalSweep):
        return _interval(sweep.start, sweep.end, is_log="log" in sweep.tags)
    if isinstance(sweep, RangeSweep):
        start: Any = sweep.start
        stop: Any = sweep.stop
        if not all(map(is_number, (start, stop, sweep.step))) or not sweep.step:
            raise ValueError("a range needs finite bounds, and a step other than 0. Change them.")
        return _choice(sweep.range()) if is_grid or sweep.shuffle else _stepped(start, stop, sweep.step)
    sweep.shuffle = False  # so that a file always converts to the same search
    return _choice(parse(f"key={text}").value() for text in override.sweep_string_iterator())


def translate_old_form(written: Any) -> dict[str, Any]:
    """Returns the value of the `allocate|` entry that stands for an entry of `search_space`.

    Raises:
        ValueError: With what is wrong and how to fix it.
    """
    if not isinstance(written, dict) or written.get("type") not in ("int", "float", "categorical"):
        raise ValueError("expected a mapping whose `type` is int, float or categorical. Add that.")
    if unknown := sorted(map(str, written.keys() - _OLD_KEYS)):
        raise ValueError(f"{unknown[0]!r} is not one of {', '.join(sorted(_OLD_KEYS))}. Remove it.")
    if written["type"] == "categorical":
        if not isinstance(written.get("choices"), list):
            raise ValueError("a categorical parameter needs a list of `choices`. Add it.")
        # The sweeper passes text as it is, so "[64, 64]" becomes a list.
        return _choice(parse(f"key={item}").value() if isinstance(item, str) else item for item in written["choices"])
    numbers = [without_quotes(written.get(key)) for key in ("low", "high", "step")]
    if numbers[2] is None or written.get("log"):
        del numbers[2]
    if not all(map(is_number, numbers)):
        raise ValueError("`low`, `high` and any `step` must be numbers. Add or correct them.")
    low, high, *step = map(int if written["type"] == "int" else float, numbers)
    return _stepped(low, high, step[0]) if step else _interval(low, high, is_log=bool(written.get("log")))
