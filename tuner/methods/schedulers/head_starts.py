"""`search.learn_from` under `auto`: which trials pass a rung without being judged there.

Early scores tell good configs from bad ones, but hardly one good config from another. An earlier search has made
the first of these cuts already, and it knows how its best configs ended.
"""

from __future__ import annotations

from itertools import islice

from tuner.methods.history import PAST_SOURCE, History
from tuner.methods.limits import Limits
from tuner.methods.surrogate.past import Past
from tuner.record.trials import TrialRecord

OPENERS = 4  # the first trials from the past
MIN_TRIALS = 16  # that test the past before its openers are trained on
OPENER_PROGRESS = 1 / 3  # of the length, before which an opener is not judged
MAX_SHARE_USED = 0.35  # of a budget or a timeout, after which openers are judged like the rest
EARLY_PROGRESS = 1 / 25  # of the length, before which no trial is judged
MIN_TRUST = 0.5


class HeadStarts:
    """Says which trials train on at a rung, whatever their place there, for as long as the past holds up.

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
        is_due = self._is_early(progress) or (progress < OPENER_PROGRESS and self._is_an_opener(trial))
        return is_due and self._past.trust(self._history) >= MIN_TRUST

    def _is_early(self, progress: float) -> bool:
        halving = self._limits.search.halving
        assert halving
        return progress < EARLY_PROGRESS and not halving.first  # which says where judging starts

    def _is_an_opener(self, trial: TrialRecord) -> bool:
        if trial.origin.source != PAST_SOURCE or self._history.trial_count < MIN_TRIALS or not self._is_affordable():
            return False
        numbers = (each.number for each in self._limits.state.trials.values() if each.origin.source == PAST_SOURCE)
        return trial.number in islice(numbers, OPENERS)

    def _is_affordable(self) -> bool:
        shares = self._limits.shares_used()
        return max(shares.get("budget", 0), shares.get("timeout", 0)) < MAX_SHARE_USED
