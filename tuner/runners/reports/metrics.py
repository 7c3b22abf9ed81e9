"""Turns what a function or a script reports into plain numbers. It imports neither NumPy nor torch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Number
from typing import Any

from tuner.errors import ReportError


def as_number(value: Any) -> float | None:
    """Returns a number, or a tensor or an array that holds just one, as a float. Anything else gives None."""
    if hasattr(value, "shape") and hasattr(value, "item"):
        if math.prod(value.shape) != 1:
            return None
        value = value.item()
    elif hasattr(value, "numpy"):  # TensorFlow's tensors
        return as_number(value.numpy())
    if isinstance(value, complex) or not isinstance(value, Number):
        return None
    return float(value)  # type: ignore[arg-type]


def as_metrics(reported: Any, prefix: str = "") -> dict[str, float]:
    """Returns the numbers of a report. Nested names are joined with slashes, and None values are left out.

    Raises:
        ReportError: If the report is not a mapping, or holds something that is not a number.
    """
    if not isinstance(reported, Mapping):
        raise ReportError(f'A report is a dict of numbers, like {{"accuracy": 0.9}}; got {reported!r:.80}.')
    metrics: dict[str, float] = {}
    for key, value in reported.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            metrics |= as_metrics(value, f"{name}/")
        elif (number := as_number(value)) is not None:
            metrics[name] = number
        elif value is not None:
            raise ReportError(
                f"The metric {name!r} is not a number, but the {type(value).__name__} {value!r:.80}. "
                "Report one number for each name, or leave this one out."
            )
    return metrics


def numbers_among(values: Mapping[str, Any]) -> dict[str, float]:
    """Returns the values that are numbers, for a library's logs, which may also hold other things."""
    return {name: number for name, value in values.items() if (number := as_number(value)) is not None}
