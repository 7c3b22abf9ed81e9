"""The operators and functions of constraints, which ignore the rounding errors of binary floats.

In plain Python, `0.7 + 0.2 + 0.1 == 1` is false, `0.3 % 0.1` is almost 0.1, and `int(0.29 * 100)` is 28. Here each
gives what it would on paper. Whole numbers are still compared exactly.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import simpleeval

TOLERANCE = 1e-12  # relative; a float's own rounding is about 1e-16
_NUMBERS = (int, float)


def _is_inexact(left: Any, right: Any) -> bool:
    """Returns whether both values are numbers, and either has a fractional part."""
    return type(left) in _NUMBERS and type(right) in _NUMBERS and (left % 1 > 0 or right % 1 > 0)


def _equal(left: Any, right: Any) -> bool:
    return left == right or (_is_inexact(left, right) and math.isclose(left, right, rel_tol=TOLERANCE))


def _contains(item: Any, container: Any) -> bool:
    if isinstance(container, list | tuple):
        return any(_equal(item, other) for other in container)
    return item in container


def _add(left: Any, right: Any) -> Any:
    total = left + right
    # What is left when two terms cancel is all rounding error, and no relative tolerance would equate it with 0.
    if type(total) is float and abs(total) < TOLERANCE * abs(left) and not total.is_integer():
        return 0.0
    return total


def _subtract(left: Any, right: Any) -> Any:
    return _add(left, -right)


def _nearest_if_close(value: Any) -> Any:
    """Returns the whole number that a float only just misses, or else the value as it is."""
    if type(value) is float and math.isfinite(value) and _equal(value, round(value)):
        return float(round(value))
    return value


def _floor_divide(left: Any, right: Any) -> Any:
    if _is_inexact(left, right):
        return _nearest_if_close(left / right) // 1
    return left // right


def _modulo(left: Any, right: Any) -> Any:
    if _is_inexact(left, right):
        return _subtract(left, _floor_divide(left, right) * right)
    return left % right


def _sum(items: Iterable[Any], start: Any = 0) -> Any:
    return reduce(_add, items, start)


def _int(value: Any, *base: int) -> int:
    return int(_nearest_if_close(value), *base)


OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    **simpleeval.DEFAULT_OPERATORS,
    ast.Add: _add,
    ast.Sub: _subtract,
    ast.FloorDiv: _floor_divide,
    ast.Mod: _modulo,
    ast.Eq: _equal,
    ast.NotEq: lambda left, right: not _equal(left, right),
    ast.Lt: lambda left, right: left < right and not _equal(left, right),
    ast.Gt: lambda left, right: left > right and not _equal(left, right),
    ast.LtE: lambda left, right: left <= right or _equal(left, right),
    ast.GtE: lambda left, right: left >= right or _equal(left, right),
    ast.In: _contains,
    ast.NotIn: lambda item, container: not _contains(item, container),
}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "min": min,
    "max": max,
    "len": len,
    "sum": _sum,
    "round": round,
    "int": _int,
    "log": lambda *arguments: _nearest_if_close(math.log(*arguments)),
    "sqrt": math.sqrt,
}
