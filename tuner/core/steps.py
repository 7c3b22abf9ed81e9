"""Which of the numbers beside a score say how far training is, and at what learning rate."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

EPOCHS = ("epoch", "epochs", "current_epoch")
# The first that is there counts. A count over the whole training goes before one that may start again in each epoch.
STEPS = (
    *("global_step", "global_steps", "total_timesteps", "total_steps", "num_timesteps", "timesteps", "timestep"),
    *("env_steps", "env_step", "num_updates", "step", "steps", "iter", "iters", "iteration", "iterations", "iter_num"),
    *EPOCHS,
    *("episode", "episodes", "round"),
)
RATES = ("lr", "learning_rate")


@lru_cache(maxsize=256)
def _find(names: tuple[str, ...], wanted: Sequence[str]) -> str | None:
    by_word: dict[str, str] = {}
    for name in sorted(names, key=len):  # a name without a prefix goes first
        last_part = re.split(r"[/.]", name)[-1]
        by_word.setdefault(re.sub(r"[ -]", "_", last_part.strip().lower()), name)
    return next((by_word[word] for word in wanted if word in by_word), None)


def step_name(metrics: Iterable[str]) -> str | None:
    """Returns the name of the number that is a score's step, or None if there is none.

    Example:
        >>> step_name({"loss": 0.3, "Epoch": 2, "trainer/global_step": 500})
        'trainer/global_step'
    """
    return _find(tuple(metrics), STEPS)


def epoch_name(metrics: Iterable[str]) -> str | None:
    """Returns the name of the number that is the code's own count of epochs, or None if there is none."""
    return _find(tuple(metrics), EPOCHS)


def rate_name(metrics: Iterable[str]) -> str | None:
    """Returns the name of the number that is the learning rate, or None if there is none."""
    return _find(tuple(metrics), RATES)
