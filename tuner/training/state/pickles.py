"""Saves other libraries' objects that only pickle can describe, such as a fitted estimator or a date.

A pickle is held as bytes, so only a task that is being restored ever loads it.
"""

from __future__ import annotations

import pickle
from typing import Any

import cloudpickle
import numpy as np
from torch.quasirandom import SobolEngine

from tuner.training.introspection.kinds import is_estimator
from tuner.training.state.graph import StateGraph

_VALUE_PACKAGES = ("datetime", "decimal", "fractions", "uuid", "array", "re", "pandas", "scipy")


def _learns_in_place(value: Any) -> bool:
    return is_estimator(type(value)) or isinstance(value, SobolEngine)


def is_pickled(value: Any) -> bool:
    """Returns whether a copy can take the value's place. That is not so for a file, a window or a connection."""
    if _learns_in_place(value) or type(value) is np.ndarray or isinstance(value, range | slice | bytearray | np.dtype):
        return True
    return type(value).__module__.partition(".")[0] in _VALUE_PACKAGES


def pickled(value: Any) -> bytes | None:
    """Returns the value's pickle, or None if it has none."""
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception:  # each library refuses in its own way
        return None


def unpickled(data: bytes) -> Any:
    """Returns the value of a pickle. Raises LookupError if the code that it names has changed too much."""
    try:
        return pickle.loads(data)
    except Exception as error:
        raise LookupError(str(error)) from error


class SetupEstimators:
    """The estimators that setup made, which training may fit in place."""

    def __init__(self, baseline: StateGraph) -> None:
        self._estimators = {
            node.name: node.value
            for node in baseline
            if _learns_in_place(node.value) and not node.scope.is_transient and not hasattr(node.value, "state_dict")
        }
        self._after_setup = {name: hash(pickled(estimator)) for name, estimator in self._estimators.items()}

    def save(self) -> dict[str, bytes]:
        """Returns the pickles of those that have changed."""
        pickles = {name: pickled(estimator) for name, estimator in self._estimators.items()}
        return {name: data for name, data in pickles.items() if data and hash(data) != self._after_setup[name]}

    def restore(self, saved: dict[str, bytes]) -> None:
        """Gives the estimators the saved state in place, so that whatever refers to them stays right."""
        for name in saved.keys() & self._estimators.keys():
            # The copy lets go of its attributes, or its finaliser could free what they point to, as XGBoost's does.
            estimator = self._estimators[name]
            copy = unpickled(saved[name])
            estimator.__dict__, copy.__dict__ = copy.__dict__, estimator.__dict__
