"""`search.learn_from` under `auto`: which trials pass a rung without being judged there.

Early scores tell good configs from bad ones, but hardly one good config from another. An earlier search has made
the first of these cuts already, and it knows how its best configs ended.
"""

from __future__ import annotations

from itertools import islice

from tuner.record.trials import TrialRecord
from tuner.search.history import PAST_SOURCE, History
from tuner.search.limits import Limits
from tuner.search.surrogate.past import Past

OPENERS = 4  # the first trials from the past
OPENER_PROGRESS = 1 / 3  # of the length, before which an opener is not judged
MAX_SHARE_USED = 0.35  # of a budget or a timeout, after which openers are judged like the rest
EARLY_PROGRESS = 1 / 25  # of the length, before which no trial is judged while the past holds up
MIN_TRUST = 0.5


class HeadStarts:
    """Says which trials train on at a rung, whatever their place there.

    Args:
        past: The earlier searches.
        history: This search's trials, by which the past is trusted or not.
        limits: What is left of the search's limits.
    """

    def __init__(self, past: Past, history: History, limits: Limits) -> None:
        self._past = past
        self._history = history
        self._limits = limits

    def __call__(self, trial: TrialRecord) -> bool:
        """Returns whether the trial has a head start at the point that it has reached."""
        progress = trial.repeats[0].at.fraction
        if not progress:
            return False  # the length is not known yet
        if progress < OPENER_PROGRESS and self._is_an_opener(trial) and self._is_affordable():
            return True
        halving = self._limits.search.halving
        if halving is None or halving.first:
            return False  # the user has said where judging starts
        return progress < EARLY_PROGRESS and self._past.trust(self._history) >= MIN_TRUST

    def _is_an_opener(self, trial: TrialRecord) -> bool:
        if trial.origin.source != PAST_SOURCE:
            return False
        numbers = (each.number for each in self._limits.state.trials.values() if each.origin.source == PAST_SOURCE)
        return trial.number in islice(numbers, OPENERS)

    def _is_affordable(self) -> bool:
        shares = self._limits.shares_used()
        return max(shares.get("budget", 0), shares.get("timeout", 0)) < MAX_SHARE_USED
