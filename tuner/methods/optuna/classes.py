"""Builds the sampler and the pruner that a search file names."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import pkgutil
import random
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import optuna
from optuna.exceptions import ExperimentalWarning
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler

from tuner.errors import suggest
from tuner.methods.optuna.brute_force import BruteForceSampler
from tuner.spec.files.reader import missing_file_fix, resolve_path
from tuner.spec.search_file import SearchFile
from tuner.spec.settings.types import CLASS

T = TypeVar("T")


class _Unusable(Exception):
    """The search file names something that is not there, or does not fit."""


def _run_file(file: Path) -> Any:
    """Imports a file under a name of its own, since a trial in this process may import the run's copy of it."""
    if not file.is_file():
        raise _Unusable(f"{file} does not exist. {missing_file_fix(file)}")
    spec = importlib.util.spec_from_file_location(f"_tuner_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with contextlib.chdir(file.parent):
        spec.loader.exec_module(module)
    return module


def _find(written: str, folder: Path) -> Any:
    """Returns what `file.py:Name`, `package.module:Name` or `package.module.Name` stands for."""
    entry, _, name = written.rpartition(":" if ":" in written else ".")
    if not entry:
        raise _Unusable(f"cannot read {written!r}. Write it like optuna.samplers.TPESampler or mine.py:MySampler.")
    file = resolve_path(folder, entry) if entry.endswith(".py") else None
    home = str(file.parent if file else folder)
    sys.path.insert(0, home)
    try:
        module = _run_file(file) if file else pkgutil.resolve_name(entry)
    finally:
        sys.path.remove(home)
    if not hasattr(module, name):
        public = [defined for defined in dir(module) if not defined.startswith("_")]
        raise _Unusable(f"{entry} has no {name!r}. {suggest(name, public)}")
    return getattr(module, name)


def _argument(written: Any, folder: Path, seed: int, trials_so_far: int) -> Any:
    """Returns an argument's value. It may name a class in its turn, or a function as `file.py:name`."""
    if isinstance(written, dict) and CLASS in written:
        return _build(written, folder, seed, trials_so_far)
    if isinstance(written, str) and written.rpartition(":")[0].endswith(".py"):
        return _find(written, folder)
    return written


def _build(written: dict[str, Any], folder: Path, seed: int, trials_so_far: int) -> Any:
    build = _find(str(written[CLASS]), folder)
    if build is optuna.samplers.BruteForceSampler:
        build = BruteForceSampler
    arguments = {key: _argument(value, folder, seed, trials_so_far) for key, value in written.items() if key != CLASS}
    signature = inspect.signature(build)
    if "seed" in signature.parameters:
        arguments.setdefault("seed", seed)
        # Without `reseed_rng`, a generator whose state is not on record would repeat its first draws.
        if getattr(build, "reseed_rng", None) is BaseSampler.reseed_rng and isinstance(arguments["seed"], int):
            arguments["seed"] += trials_so_far
    try:
        signature.bind(**arguments)
    except TypeError as error:
        taken = ", ".join(signature.parameters) or "no arguments"
        raise _Unusable(f"{written[CLASS]} {error}. It takes {taken}.".replace(" missing", " is missing")) from None
    return build(**arguments)


def _built(spec: SearchFile, key: str, kind: type[T], trials_so_far: int = 0) -> T | None:
    written = getattr(spec.settings.search, key)
    if written is None:
        return None
    try:
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            built = _build(written, spec.folder, spec.settings.search.seed, trials_so_far)
    except _Unusable as error:
        raise spec.error(str(error), "search", key) from None
    except Exception as error:
        details = traceback.format_exc().rstrip()
        message = f"{written[CLASS]} cannot be built. Fix it, or install what it needs:\n{details}"
        raise spec.error(message, "search", key) from error
    if not isinstance(built, kind):
        base = f"optuna.{key}s.{kind.__name__}"
        raise spec.error(f"{written[CLASS]} is not an Optuna {key}. Derive it from {base}.", "search", key)
    return built


def named_sampler(spec: SearchFile, trials_so_far: int = 0) -> BaseSampler | None:
    """Returns a new instance of `search.sampler`, if the file has one. Raises InputError if it cannot be built."""
    sampler = _built(spec, "sampler", BaseSampler, trials_so_far)  # type: ignore[type-abstract]
    if sampler and trials_so_far and not type(sampler).__module__.startswith(("optuna.", "tuner.")):
        # Its file may have seeded the global generators, as it did for the first trials.
        random.seed()
        np.random.seed()
    return sampler


def named_pruner(spec: SearchFile) -> BasePruner | None:
    """Returns a new instance of `search.pruner`, if the file has one. Raises InputError if it cannot be built."""
    return _built(spec, "pruner", BasePruner)  # type: ignore[type-abstract]
