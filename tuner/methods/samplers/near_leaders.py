"""A quick suggestion for a worker that would otherwise wait for a slow sampler."""

from __future__ import annotations

import random

import numpy as np

from tuner.methods.history import History
from tuner.methods.samplers.base import IsUsable
from tuner.methods.surrogate.encoding import Encoding
from tuner.spec.space.dimensions import Point, Space

LEADERS = 3
DRAWS = 30


def near_a_leader(space: Space, history: History, rng: random.Random, is_usable: IsUsable) -> Point | None:
    """Returns a usable point that is one step from one of the best trials, or None if it finds none."""
    scored = [trial for trial in history if trial.value is not None and trial.is_finished]
    leaders = sorted(scored, key=lambda trial: -(trial.value or 0))[:LEADERS]
    if not leaders:
        return None
    encoding = Encoding(space)
    centres = np.array([encoding.row(leader.point) for leader in leaders])
    rows = encoding.near(centres, DRAWS, np.random.default_rng(rng.getrandbits(32)))
    return next(filter(is_usable, map(encoding.point, rows)), None)
