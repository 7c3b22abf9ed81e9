"""Finds the two scores between which each save of a script fell.

That is plain for a script that waits at its scores, as a Python script does. Any other is heard late, and may give
several scores and saves between two looks at its files.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from tuner.core.objective import Objective
from tuner.runners.command.models import kinds
from tuner.runners.command.models.versions import Version

TOGETHER_SECONDS = 0.02  # scores that arrive within this time may have been given long apart
LAG_SECONDS = 0.5  # how late a score may be heard of a script that does not wait
PAUSE_SECONDS = 0.1  # the longest between two files of one save


class Score(NamedTuple):
    """A score, and when it came.

    Attributes:
        value: It may be NaN.
        heard_at: When it was read.
        released_at: When the script was let go on, if it waited there while its files were looked at.
    """

    value: float
    heard_at: float
    released_at: float | None = None


class Span(NamedTuple):
    """The indexes of the two scores that a save may belong to. They are equal where that is known."""

    earlier: int  # -1 is before the first score
    later: int


class Timeline:
    """Places saves among a script's scores.

    Args:
        versions: The history of its files.
        scores: All that were heard.
        objective: Says which scores were improvements.
        has_ended: Whether the script has run to its end, so that no save is waiting for its score.

    Attributes:
        improvements: The indexes of the scores that beat all before them.
    """

    def __init__(
        self, versions: Sequence[Version], scores: Sequence[Score], objective: Objective, *, has_ended: bool
    ) -> None:
        self.scores = scores
        self.has_ended = has_ended
        self.improvements: list[int] = []
        best = -math.inf
        for index, score in enumerate(scores):
            if objective.signed(score.value) > best:
                best = objective.signed(score.value)
                self.improvements.append(index)
        self._times = [score.heard_at for score in scores]
        self._periods = self._periods_of_saves(versions)

    def gap(self, time: float) -> int:
        """Returns how many scores had come by a time."""
        return bisect_right(self._times, time)

    def distances(self, version: Version) -> tuple[float, float]:
        """Returns the seconds from the score before a save to its start, and from its end to the score after."""
        gap = self.gap(version.began)
        began, ended = self._periods[version]
        since = math.inf
        if gap:
            earlier = self.scores[gap - 1]
            since = began - (earlier.released_at or earlier.heard_at)
        return max(0, since), max(0, self._times[gap] - ended)

    def place(self, family: list[Version]) -> tuple[dict[Version, Span], set[Version]]:
        """Returns the span of each version of one family of files, and the versions whose span is only a guess."""
        is_best = kinds.is_named_as_best(family[0].name) and bool(self.improvements)
        if is_best and self.has_ended and all(self.gap(version.began) == len(self.scores) for version in family):
            # It kept its best model in memory, and has written that at its end.
            return dict.fromkeys(family, Span(self.improvements[-1], self.improvements[-1])), set()

        spans = {version: self._span(version) for version in family}
        files = [version for version in family if version.is_file]
        if not files:
            return spans, set()
        if counted := self._spans_by_count(files):
            return spans | counted, set()

        # Among scores that came together, only a save that outlasts them is known, as that of the last.
        guessed = set()
        for version in family:
            if len(together := self._scores_together(version)) > 1:
                index = together[-1]
                if is_best:
                    index = self.improvements[max(0, bisect_right(self.improvements, index) - 1)]
                spans[version] = Span(index, index)
                is_final = self.has_ended and version.found_at >= files[-1].unseen_at
                if not is_final and self._times[together[0]] <= version.found_at + TOGETHER_SECONDS:
                    guessed.add(version)
        return spans, guessed

    def _periods_of_saves(self, versions: Sequence[Version]) -> dict[Version, tuple[float, float]]:
        """Returns when each version's save began and ended. Files that are written one after another are one save."""
        saves: list[list[Version]] = []
        ended = 0.0
        for version in sorted(versions, key=lambda version: version.began):
            is_same_gap = bool(saves) and self.gap(version.began) == self.gap(saves[-1][0].began)
            if not is_same_gap or version.began - ended > PAUSE_SECONDS:
                saves.append([])
            saves[-1].append(version)
            ended = max(ended, version.ended)
        periods: dict[Version, tuple[float, float]] = {}
        for save in saves:
            periods |= dict.fromkeys(save, (save[0].began, max(version.ended for version in save)))
        return periods

    def _has_waited(self, gap: int) -> bool:
        """Returns whether the script waited at the score that ends a gap, or else at its last."""
        return bool(self.scores) and self.scores[min(gap, len(self.scores) - 1)].released_at is not None

    def _span(self, version: Version) -> Span:
        gap = self.gap(version.began)
        if gap < len(self.scores) and not self._has_waited(gap):
            since, until = self.distances(version)
            if until < min(since, LAG_SECONDS):  # it may as well have come just after that score
                return Span(gap, gap)
        return Span(gap - 1, gap)

    def _scores_together(self, version: Version) -> range:
        """Returns the scores among which the version has no known place, since they came too fast or too late."""
        gap = self.gap(version.began)
        if self._has_waited(gap):
            return range(0)
        around = range(self.gap(version.unseen_at), self.gap(version.found_at + TOGETHER_SECONDS))
        if len(around) > 1 or gap == len(self.scores):
            return around
        end = gap + 1
        while end < len(self._times) and self._times[end] - self._times[end - 1] < TOGETHER_SECONDS:
            end += 1
        return range(gap, end)

    def _spans_by_count(self, files: list[Version]) -> dict[Version, Span]:
        """Places the saves of a script that did not wait by their number, if that fits their times.

        It does if there was one for each score, or one for each improvement.
        """
        if not self.has_ended or self._has_waited(len(self.scores)):
            return {}
        serials = [max(place, version.writes) for place, version in enumerate(files, start=1)]
        for habit in (range(len(self.scores)), self.improvements):
            if max(serials) == len(habit) > 1:
                indexes = {version: habit[serial - 1] for version, serial in zip(files, serials, strict=True)}
                if all(self._may_belong_to(version, index) for version, index in indexes.items()):
                    return {version: Span(index, index) for version, index in indexes.items()}
        return {}

    def _may_belong_to(self, version: Version, index: int) -> bool:
        together = self._scores_together(version)
        if len(together) > 1:
            return together[0] - 1 <= index <= together[-1] + 1
        return abs(self.gap(version.began) - index) <= 1
