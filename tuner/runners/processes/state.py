"""Puts back what a trial has changed in its process. It touches torch only if the user's code has imported it."""

from __future__ import annotations

import gc
import logging
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from typing import Any

import numpy as np


def seed_everything(seed: int) -> None:
    """Seeds the global generators of Python, NumPy and torch."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


@contextmanager
def process_state_kept() -> Iterator[None]:
    """Puts back the working directory, the environment, the streams and the warning filters, and closes figures."""
    environment = dict(os.environb)  # as bytes, which saves decoding all of it twice
    try:
        with chdir("."), redirect_stdout(sys.stdout), redirect_stderr(sys.stderr), warnings.catch_warnings():
            yield
    finally:
        if os.environb != environment:
            os.environb.clear()
            os.environb.update(environment)
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close("all")


def _log_handlers() -> set[tuple[logging.Logger, logging.Handler]]:
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    in_use = [logger for logger in loggers if isinstance(logger, logging.Logger) and logger.handlers]
    return {(logger, handler) for logger in in_use for handler in logger.handlers}


@contextmanager
def log_handlers_kept() -> Iterator[None]:
    """Removes and closes the handlers that a call adds. Enter it after the code's import, whose handlers are to stay.

    An installed package sets up its own logger only once, so that one loses only its files.
    """
    before = _log_handlers()
    try:
        yield
    finally:
        for logger, handler in _log_handlers() - before:
            package = sys.modules.get(logger.name.partition(".")[0])
            if isinstance(handler, logging.FileHandler) or "-packages" not in str(getattr(package, "__file__", "")):
                logger.removeHandler(handler)
                if all(handler is not earlier for _, earlier in before):
                    handler.close()


def _torch_settings() -> dict[str, tuple[Callable[[], Any], Callable[[Any], object], Any]]:
    """Returns the getter, the setter and the default of each of torch's global settings, if it is imported."""
    torch = sys.modules.get("torch")
    if torch is None:
        return {}
    cudnn = torch.backends.cudnn
    return {
        "gradients": (torch.is_grad_enabled, torch.set_grad_enabled, True),
        "dtype": (torch.get_default_dtype, torch.set_default_dtype, torch.float32),
        "device": (torch.get_default_device, torch.set_default_device, torch.device("cpu")),
        "precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
        "determinism": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, False),
        "anomalies": (torch.is_anomaly_enabled, torch.set_anomaly_enabled, False),
        "cudnn benchmark": (lambda: cudnn.benchmark, partial(setattr, cudnn, "benchmark"), False),
        "cudnn determinism": (lambda: cudnn.deterministic, partial(setattr, cudnn, "deterministic"), False),
    }


@contextmanager
def numeric_settings_kept() -> Iterator[None]:
    """Undoes what a call sets in NumPy and torch. Enter it after the code's import, whose settings are to stay."""
    before = {}
    for name, (get, _, _) in _torch_settings().items():
        with suppress(RuntimeError):  # torch refuses to state a precision that was set through both of its interfaces
            before[name] = get()
    try:
        with np.errstate(**np.geterr()):
            yield
    finally:
        for name, (get, put, default) in _torch_settings().items():
            with suppress(RuntimeError):
                if get() != before.get(name, default):
                    put(before.get(name, default))


def free_memory() -> None:
    """Releases the models that reference cycles still hold, as that between a task and its trial."""
    gc.collect()
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
