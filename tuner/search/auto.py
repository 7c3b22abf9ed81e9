"""`method: auto`: which config to start, and which paused trial deserves more training."""

from __future__ import annotations

import random
from collections.abc import Collection

import numpy as np
from scipy.special import ndtr

from tuner.record.state import RunState
from tuner.record.trials import TrialRecord
from tuner.search.forecast import Forecast
from tuner.search.rungs import Ladder
from tuner.search.samplers import IsUsable
from tuner.spec.space import Point

STARTUP = 8
FAR_CANDIDATES, NEAR_CANDIDATES = 300, 150
LOCAL_SHARE, LOCAL_CANDIDATES = 0.25, 6
LEADERS = 4
# The chance of ending as the best that a trial needs to train on: in the top of its rung, and outside it.
HOPELESS, RESCUED = 0.03, 0.3


class AutoSampler:
    def __init__(self, state: RunState, forecast: Forecast, trials: int | None) -> None:
        self.state, self.forecast, self.encoding = state, forecast, forecast.encoding
        self.startup = min(STARTUP, max(4, (trials or 100) // 2))

    def propose(self, rng: random.Random, is_usable: IsUsable) -> Point | None:
        if len(self.state.trials) < self.startup or self.forecast.reported < 3 or not self.encoding.dimensions:
            return None
        encoding, generator = self.encoding, np.random.default_rng(rng.getrandbits(32))
        outlook = self.forecast.outlook()
        leaders = sorted(outlook, key=outlook.__getitem__, reverse=True)[:LEADERS]
        centres = [encoding.row(self.state.trials[number].origin["point"]) for number in leaders]
        if rng.random() < LOCAL_SHARE:  # on noisy curves, staying near the leaders pays even where the model disagrees
            rows = encoding.near(centres, LOCAL_CANDIDATES, generator)
            promise = self.forecast.promise(rows)
        else:
            rows = np.vstack(
                [encoding.anywhere(FAR_CANDIDATES, generator), encoding.near(centres, NEAR_CANDIDATES, generator)]
            )
            promise = self.forecast.promise(rows)
            # A second round climbs from the most promising of the first.
            closer = encoding.near(rows[np.argsort(-promise)[:4]], NEAR_CANDIDATES, generator)
            rows, promise = np.vstack([rows, closer]), np.concatenate([promise, self.forecast.promise(closer)])
        return next(filter(is_usable, map(encoding.point, rows[np.argsort(-promise)])), None)


class Promoter:
    def __init__(self, state: RunState, ladder: Ladder, forecast: Forecast) -> None:
        self.state, self.ladder, self.forecast = state, ladder, forecast

    def _chance_to_lead(self, trial: TrialRecord) -> float | None:
        outlook = self.forecast.outlook()
        if trial.number not in outlook or len(outlook) < STARTUP:
            return None
        mean, sd = outlook[trial.number]
        return float(ndtr((mean - self.forecast.best) / sd))

    def deserves_more(self, trial: TrialRecord) -> bool:
        better, tied, count = self.ladder.place(trial)
        is_near_top = better + tied / 2 < count // self.ladder.halving.factor
        if (chance := self._chance_to_lead(trial)) is None:
            return is_near_top
        return chance > (HOPELESS if is_near_top else RESCUED)

    def ranked(self, trials: Collection[TrialRecord]) -> list[TrialRecord]:
        """The most promising first."""
        outlook = self.forecast.outlook()

        def key(trial: TrialRecord) -> tuple[float, ...]:
            if trial.number in outlook:
                return 1, -outlook[trial.number][0], trial.number
            # An entry of `runs` outside the space is unknown to the model, so its place at its rung decides.
            return 0 if self.ladder.makes_the_cut(trial) and trial.scores else 2, 0, trial.number

        return sorted(trials, key=key)
