"""Hears what a Hydra application's `main` returns, which `@hydra.main` gives to a sweeper and to nobody else."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from tuner_connection import HYDRA_MAIN, RETURN_VALUE, send

from .cells import numbers_in


def _metrics_in(returned: Any) -> dict[str, float]:
    """Names one returned number `return_value`, and several `return_value_0` and so on. A mapping has its own names."""
    if isinstance(returned, Mapping):
        return numbers_in(returned)
    if isinstance(returned, str):  # the Optuna sweeper takes whatever `float` does
        with suppress(ValueError):
            returned = float(returned)
    # An iterator is left alone, since reading it would run the application's code.
    is_sequence = isinstance(returned, Sequence) and not isinstance(returned, str)
    if is_sequence or (getattr(returned, "ndim", None) == 1 and len(returned) > 1):
        return numbers_in({f"{RETURN_VALUE}_{index}": value for index, value in enumerate(returned)})
    return numbers_in({RETURN_VALUE: returned})


def hook_run_job(module: Any) -> None:
    """Listens where Hydra stores what `main` returned. Wrapping the call would put this file in Hydra's warnings."""
    stored = module.JobReturn.return_value
    setter = getattr(stored, "fset", None)
    if setter is None:  # Hydra 1.0, whose applications still run and may print a score
        return

    def store(job: Any, returned: Any) -> None:
        setter(job, returned)
        if not isinstance(returned, BaseException):  # which is how Hydra stores a failure
            send(HYDRA_MAIN, _metrics_in(returned))

    module.JobReturn.return_value = stored.setter(store)
