"""Learns how a card's throughput depends on the number of trials on it, and chooses the number to run."""

from __future__ import annotations

import math
import statistics
from bisect import bisect
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

LEVELS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # the numbers of trials that are tried
_BORDERS = [math.sqrt(lower * higher) for lower, higher in pairwise(LEVELS)]
MIN_GAIN = 0.05  # that twice the trials have to bring, since each of them then takes longer
MIN_SECONDS = 1.0  # for which a level is watched before it is judged
MAX_UNFITTED_SECONDS = 5  # a fit takes a millisecond, and a driver may have hundreds of cards
KEPT = 32  # trials at a level, and paces of a trial there
# Standard deviations of the logarithm of a pace. The first two are only assumed until the data show them.
BETWEEN_CONFIGS = 0.3
BETWEEN_MOMENTS = 0.1
DRIFT = 0.02  # which no averaging removes


def level_of(trials: float) -> int:
    """Returns the level that is nearest to a number of trials."""
    return LEVELS[bisect(_BORDERS, trials)]


class Choice(NamedTuple):
    """A number of trials for a card, with the reason for people to read."""

    trials: int
    reason: str
    gains: dict[int, float]  # the throughput at each level that has been judged, relative to the lowest


_FIRST_CHOICE = Choice(1, "a card starts with one trial", {})


@dataclass
class _Visit:
    """What one trial has shown at one level: the card's log throughput, if all its trials were like this one."""

    values: deque[float] = field(default_factory=lambda: deque(maxlen=KEPT))
    seconds: float = 0.0
    seen_at: float = 0.0

    def is_stale(self, now: float) -> bool:
        """A visit lasts longer the later it was made, so a search tries its levels again ever more rarely."""
        return now > 4 * self.seen_at + 60


def _pooled_variance(groups: list[list[float]], assumed_deviation: float) -> float:
    """Returns the variance within the groups. The assumed deviation counts as one more observation."""
    squares = assumed_deviation**2
    for values in groups:
        mean = statistics.fmean(values)
        squares += sum((value - mean) ** 2 for value in values)
    return squares / (1 + sum(len(values) - 1 for values in groups))


class ThroughputCurve:
    """A card's throughput at each level, from the paces of its trials. Times are in seconds since the card's start.

    Configs differ in their pace, so a faster trial does not show a better level. The logarithm of a pace is therefore
    fitted as the sum of a term for the level and a random term for the trial. A trial that is seen at two levels
    compares them exactly, and different trials compare them as far as configs have proved alike.
    """

    def __init__(self) -> None:
        self._visits: dict[int, dict[int, _Visit]] = {}  # by level and trial
        self._setups: deque[float] = deque(maxlen=KEPT)
        self._means: dict[int, float] = {}  # of the log throughput while training, at the levels that can be judged
        self._covariances: dict[tuple[int, int], float] = {}
        self._choice = _FIRST_CHOICE
        self._held_until = 0.0
        self._fit_at = 0.0

    def add_pace(self, trial: int, work: float, seconds: float, trials: float, now: float) -> None:
        """Takes the work that a trial did in some seconds, during which the card held this many trials on average."""
        level = level_of(trials)
        visits = {number: visit for number, visit in self._visits.get(level, {}).items() if not visit.is_stale(now)}
        visit = visits[trial] = visits.pop(trial, _Visit())
        visit.values.append(math.log(trials * work / seconds))
        visit.seconds += seconds
        visit.seen_at = now
        self._visits[level] = dict(list(visits.items())[-KEPT:])

    def add_setup(self, ratio: float) -> None:
        """Takes the ratio of a trial's setup to the time that its training would have taken alone."""
        self._setups.append(ratio)

    def speed(self, trials: float, saturation: float = 0) -> float:
        """Returns a trial's pace among this many, as a share of its pace alone.

        Trials beyond a level that has been judged slow no other, up to the `saturation` that would keep the card busy.
        """
        level, throughput = 1, 1.0
        if 1 in self._means:
            level = max(known for known in self._means if known <= level_of(trials))
            throughput = math.exp(self._means[level] - self._means[1])
        return min(1.0, max(throughput, min(saturation, throughput * trials / level)) / trials)

    def is_growing(self) -> bool:
        """Returns whether no level as high as the chosen one has been judged yet."""
        return all(level < self._choice.trials for level in self._means)

    def choose(self, now: float, most: int, usefulness: Callable[[int], float], saturation: float) -> Choice:
        """Returns the level to run now: the best one so far, or one beside it that could be better.

        Args:
            now: The time.
            most: The most trials that the card may hold. The level may be the next above that.
            usefulness: Gives what a trial is worth to the search among this many, where one alone is worth 1.
            saturation: The number of trials that would keep the card busy, or 0 if that is not known.
        """
        levels = [level for level in LEVELS if level <= level_of(most)]
        if now < self._fit_at and self._choice.trials in levels:
            return self._choice
        self._fit_at = now + min(now / 50, MAX_UNFITTED_SECONDS)
        self._fit(now)
        judged = [level for level in levels if level in self._means]
        if not judged:
            self._choice = _FIRST_CHOICE
        elif now >= self._held_until or self._choice.trials not in levels:
            choice = self._best_or_rival(levels, judged, usefulness, saturation)
            if choice.trials != self._choice.trials and choice.trials in judged:
                self._held_until = 1.1 * now  # so that two levels that are alike do not take turns all the time
            self._choice = choice
        return self._choice

    def _best_or_rival(
        self, levels: list[int], judged: list[int], usefulness: Callable[[int], float], saturation: float
    ) -> Choice:
        def merit(level: int, log_throughput: float) -> float:
            return log_throughput + math.log(usefulness(level)) - MIN_GAIN * math.log2(level)

        def doubt(level: int) -> float:
            """Returns two standard deviations of the difference between a judged level and the best."""
            own, other = self._covariances[level, level], self._covariances[best, best]
            return 2 * math.sqrt(own + other - 2 * self._covariances[level, best])

        def has_proved_itself() -> bool:
            """Returns whether the best level beats half as many trials beyond doubt, or leaves the card idle."""
            half = max((level for level in judged if 2 * level <= best), default=None)
            if half is None or level_of(saturation) > best:
                return True
            return self._log_throughput(best) - doubt(half) > self._log_throughput(half)

        def could_reach(level: int) -> float:
            if level in judged:
                if self._covariances[level, level] < self._covariances[best, best]:
                    return -math.inf  # the doubt is about the best level, which only running it can remove
                return self._log_throughput(level) + doubt(level)
            below = max((known for known in judged if known < level), default=None)
            if below is None:
                return math.inf
            return self._log_throughput(below) + math.log(level / below)  # if the added trials slowed none

        best = max(judged, key=lambda level: merit(level, self._log_throughput(level)))
        higher = [level for level in levels if level > best and has_proved_itself()]
        if self._choice.trials > best and self._choice.trials not in judged:  # a level on the way to it proves little
            higher = [level for level in higher if level <= self._choice.trials]
        lower = [level for level in levels if level < best]
        rivals = higher[:1] + lower[-1:]
        is_busy = saturation > 0 and level_of(saturation) <= best  # then it grows by one level at a time
        if higher and best == judged[-1] and not is_busy:
            rivals.insert(0, min(2 * best, higher[-1]))
        reference = self._log_throughput(judged[0])
        gains = {level: round(math.exp(self._log_throughput(level) - reference), 2) for level in judged}
        for rival in rivals:
            if merit(rival, could_reach(rival)) > merit(best, self._log_throughput(best)) + MIN_GAIN:
                return Choice(rival, f"it may be faster than {best}", gains)
        return Choice(best, "more are no faster, and fewer are slower", gains)

    def _log_throughput(self, level: int) -> float:
        """Returns the throughput of whole trials. Setups leave the card to the others, and are not slowed by them."""
        setup = statistics.median(self._setups or [0.0])
        return self._means[level] - math.log(1 + setup * self.speed(level))

    def _fit(self, now: float) -> None:
        """Estimates each level's term by generalised least squares, in a model with a random effect for each trial."""
        visits = {}
        for level, by_trial in sorted(self._visits.items()):
            # Level 1 is what all speeds are relative to, so it stays until it is visited again.
            fresh = {trial: visit for trial, visit in by_trial.items() if level == 1 or not visit.is_stale(now)}
            if len(fresh) == KEPT or sum(visit.seconds for visit in fresh.values()) >= level * MIN_SECONDS:
                visits[level] = fresh
        levels = list(visits)
        trials = {trial: row for row, trial in enumerate({trial for fresh in visits.values() for trial in fresh})}
        paces = [list(visit.values) for fresh in visits.values() for visit in fresh.values()]
        noise = _pooled_variance(paces, BETWEEN_MOMENTS)
        medians = np.zeros((len(trials), len(levels)))  # which a rare evaluation or save does not move
        weights = np.zeros_like(medians)
        for column, level in enumerate(levels):
            for trial, visit in visits[level].items():
                medians[trials[trial], column] = statistics.median(visit.values)
                weights[trials[trial], column] = 1 / (noise / len(visit.values) + DRIFT**2)
        by_level = [list(medians[weights[:, column] > 0, column]) for column in range(len(levels))]
        between_configs = _pooled_variance(by_level, BETWEEN_CONFIGS)

        # Integrating a trial's term out takes a matrix of rank one from the precision of its visits.
        shrunk = weights / (weights.sum(axis=1, keepdims=True) + 1 / between_configs)
        covariance = np.linalg.inv(np.diag(weights.sum(axis=0)) - shrunk.T @ weights)
        weighted = weights * medians
        means = covariance @ (weighted.sum(axis=0) - shrunk.T @ weighted.sum(axis=1))
        self._means = dict(zip(levels, means.tolist(), strict=True))
        self._covariances = {(levels[i], levels[j]): float(value) for (i, j), value in np.ndenumerate(covariance)}
