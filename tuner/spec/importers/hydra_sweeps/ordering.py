"""Keeps Hydra's order of overrides, in which the last one wins, although one macro passes all the swept ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from hydra.core.override_parser.types import Override

from tuner.spec.files.references import MISSING, look_up, overlaps


class Parameter(NamedTuple):
    """An override and, if it is swept, the value of its `allocate|` entry."""

    override: Override
    distribution: dict[str, Any] | None = None


def _order_matters(first: Override, second: Override, is_group: Callable[[str], bool]) -> bool:
    keys = first.key_or_group, second.key_or_group
    if any(map(is_group, keys)):  # groups are merged before any value is set, and added ones in their order
        return all(map(is_group, keys)) and first.is_add() and second.is_add()
    return overlaps(*keys)


def _is_set_again(inner: Parameter, outer: Parameter) -> bool:
    """Returns whether a swept mapping has a swept key. In a search, the key wins wherever it stands."""
    key, prefix = inner.override.get_key_element(), f"{outer.override.get_key_element()}."
    if not inner.distribution or not outer.distribution or not key.startswith(prefix):
        return False
    options = outer.distribution.get("choice", [])
    return any(look_up(option, key.removeprefix(prefix)) is not MISSING for option in options)


def fixed_words(parameters: Sequence[Parameter], is_group: Callable[[str], bool]) -> tuple[list[str], list[str]]:
    """Returns the fixed overrides that go before the swept ones and those that go after, so that each keeps its effect.

    Raises:
        ValueError: If no such order exists.
    """
    fixed = [parameter for parameter in parameters if not parameter.distribution]
    earliest, latest = 0, len(fixed)
    clashing = []
    for first, second in combinations(parameters, 2):
        keys = [first.override.get_key_element(), second.override.get_key_element()]
        if _is_set_again(first, second):
            raise ValueError(f"the values of {keys[1]} replace those of {keys[0]}. Swap the two, or remove one.")
        is_mixed = bool(first.distribution) != bool(second.distribution)
        if is_mixed and _order_matters(first.override, second.override, is_group):
            clashing += keys
            if first.distribution:
                latest = min(latest, fixed.index(second))
            else:
                earliest = max(earliest, fixed.index(first) + 1)
    if earliest > latest:
        fix = "Write the swept keys next to each other."
        raise ValueError(f"the order of {', '.join(dict.fromkeys(clashing))} matters, and cannot be kept. {fix}")
    words = [str(parameter.override.input_line) for parameter in fixed]
    return words[:latest], words[latest:]
