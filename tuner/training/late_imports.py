"""Keeps a package's first import from changing a trial's random numbers. This module needs no torch.

A worker imports a package only once, and some draw as they load, as scikit-learn does. A trial that imports one in its
setup would otherwise split its data in one way on a new worker, and in another on one that has run a trial before.
"""

from __future__ import annotations

import importlib.util
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

import numpy as np


class _Finder:
    """An entry of `sys.meta_path` that puts the global generators back after each import of an installed package."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._thread = threading.get_ident()  # another thread's import must not take back the trial's own draws
        self._is_busy = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self._is_busy or target or threading.get_ident() != self._thread:
            return None
        with self._busy():  # so that the other finders are asked
            spec = importlib.util.find_spec(name)
        if spec and isinstance(spec.loader, SourceFileLoader) and "-packages" in str(spec.origin):
            vars(spec.loader)["exec_module"] = partial(self._execute, spec.loader.exec_module)
        return spec

    @contextmanager
    def _busy(self) -> Iterator[None]:
        was_busy, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = was_busy

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        vars(module.__loader__).pop("exec_module", None)
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        has_torch = "torch" in sys.modules and module.__name__ != "torch"
        torch_state = sys.modules["torch"].get_rng_state() if has_torch else None
        with self._busy():
            execute(module)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if has_torch:
            sys.modules["torch"].set_rng_state(torch_state)
        elif torch := sys.modules.get("torch"):
            torch.manual_seed(self._seed)


@contextmanager
def imports_without_draws(seed: int) -> Iterator[None]:
    """Runs a block in which imports leave the global generators alone. If torch is imported, it gets this seed."""
    finder = _Finder(seed)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)
