"""Python's, NumPy's and torch's global generators, as one."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]


def _uses_cuda() -> bool:
    return bool(torch.cuda.is_initialized())


def seed_everything(seed: int) -> None:
    """Seeds the global generators."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if _uses_cuda():
        torch.cuda.manual_seed(seed)


def seed_generator(generator: Any, seed: int) -> None:
    """Seeds one generator of Python, NumPy or torch in place."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


def random_state() -> RandomState:
    """Returns the state of the global generators, for `restore_random_state`."""
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if _uses_cuda():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def _quick_to_set(numpy_state: Any) -> Any:
    """Returns the state with its key as a list, which NumPy reads twenty times as fast as its own array."""
    if isinstance(numpy_state, dict):  # the task has set another bit generator
        return numpy_state
    kind, key, *rest = numpy_state
    return kind, key.tolist(), *rest


def restore_random_state(state: RandomState) -> None:
    """Sets the global generators to what `random_state` gave."""
    random.setstate(state["python"])
    np.random.set_state(_quick_to_set(state["numpy"]))
    torch.set_rng_state(state["torch"])
    if "cuda" in state and _uses_cuda():
        torch.cuda.set_rng_state(state["cuda"])


class RandomStream:
    """Code under `active()` draws from this stream, and the global generators go on as if it had not run."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._state: RandomState | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        outside = random_state()
        if self._state is None:
            seed_everything(self._seed)
        else:
            restore_random_state(self._state)
        try:
            yield
        finally:
            self._state = random_state()
            restore_random_state(outside)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Runs a block with freshly seeded generators. Afterwards they go on as if it had not run."""
    outside = random_state()
    seed_everything(seed)
    try:
        yield
    finally:
        restore_random_state(outside)
