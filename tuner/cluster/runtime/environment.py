"""Temporary changes to this process's environment and output, which are the only way to configure parts of Ray."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

# Ray reads these when it is imported.
RAY_DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
    "RAY_DEDUP_LOGS": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
SCRATCH = "TUNER_SCRATCH"  # in each process of a Ray that tuner started: the folder that is deleted with it
STARTED_BY_TUNER = "TUNER_STARTED_RAY"  # set for a driver that joins such a Ray by its address


def token_authentication() -> dict[str, str]:
    """Returns the variable that makes Ray ask for a token, unless the user has chosen. Older versions ask for none."""
    return {"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token")}


@contextmanager
def changed_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets these environment variables within the block."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector. Collections find nothing in a large import, and take a fifth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def suppressed_stderr() -> Iterator[None]:
    """Discards standard error within the block. Ray's C++ logs there what the exception that follows says anyway."""
    original = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)
