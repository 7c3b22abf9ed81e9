"""Says which score each save of a script belongs to.

A save falls between two scores, and a script either saves and then gives the score, or the other way round. Which it
does shows in the scores that its saves would go with, and in which of the two is nearer in time.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from tuner.core.objective import Objective
from tuner.runners.command.models import kinds
from tuner.runners.command.models.versions import Version

TOGETHER_SECONDS = 0.02  # scores that arrive within this time may have been given long apart
LAG_SECONDS = 0.5  # how late a score may be heard of a script that does not wait
PAUSE_SECONDS = 0.1  # the longest between two files of one save
MODEL_SHARE = 0.1  # a file that weighs less than this share of the heaviest only goes with a model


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


class Side(IntEnum):
    """Which of the two scores around a save is its own."""

    EARLIER = 0
    LATER = 1


Span = tuple[int, int]  # the index of a save's score, by its side; -1 is before the first


@dataclass(frozen=True)
class Pairing:
    """The versions of a script's files, each with the index of its score.

    Attributes:
        owners: The index of each version's score, in the order of their writing.
        models: The versions that are a model or a part of one, and known to be from that score.
        is_observed: Whether a model was saved along with scores. Otherwise the files have no say in the trial's score.
    """

    owners: dict[Version, int]
    models: list[Version]
    is_observed: bool

    def saves(self) -> dict[int, list[Version]]:
        """Returns the model's files by the index of their score, in that order."""
        saves = defaultdict(list)
        for version in self.models:
            saves[self.owners[version]].append(version)
        return {index: saves[index] for index in sorted(saves) if index >= 0}

    def files_at(self, index: int) -> list[Version]:
        """Returns the files and links as they were for the score of this index."""
        latest = {version.path: version for version, owner in self.owners.items() if owner <= index}
        return [version for version in latest.values() if version.status]


class Pairer:
    """Pairs saves with scores.

    Args:
        versions: The history of the files.
        scores: All that were heard.
        objective: Says which scores were improvements.
        has_ended: Whether the script has run to its end, so that no save is waiting for its score.
    """

    def __init__(
        self, versions: Iterable[Version], scores: Sequence[Score], objective: Objective, *, has_ended: bool
    ) -> None:
        self._versions = list(versions)
        self._scores = scores
        self._times = [score.heard_at for score in scores]
        self._has_ended = has_ended
        self._improvements: list[int] = []
        best = -float("inf")
        for index, score in enumerate(scores):
            if objective.signed(score.value) > best:
                best = objective.signed(score.value)
                self._improvements.append(index)
        self._families: dict[str, list[Version]] = defaultdict(list)
        for version in self._versions:
            self._families[version.family].append(version)
        self._periods = self._periods_of_saves()
        self._doubtful: set[Version] = set()
        self._spans: dict[Version, Span] = {}
        for family in self._families.values():
            self._place(family)

    def pairing(self, side: Side | None = None) -> Pairing:
        """Returns the likeliest pairing, or that in which every save belongs to the score on one side of it."""
        sides = self._likeliest_sides() if side is None else dict.fromkeys(self._families, side)
        last = len(self._scores) - 1 if self._has_ended else len(self._scores)
        owners = {version: min(self._spans[version][sides[version.family]], last) for version in self._versions}
        candidates = {name: files for name, family in self._families.items() if (files := _model_files(family))}
        along = {name: files for name, files in candidates.items() if self._is_saved_along(files)}
        early = {name: files for name, files in candidates.items() if not kinds.is_in_data_folder(name)}
        families = _heaviest(along or early or self._rewritten_notes())
        models = [version for files in families for version in files if version not in self._doubtful]
        return Pairing(owners, models, is_observed=bool(along))

    def _rewritten_notes(self) -> dict[str, list[Version]]:
        """Returns the short texts that were written at each score, any of which may be a tiny model."""
        notes = {}
        for name, family in self._families.items():
            files = [version for version in family if version.is_file and version.size]
            gaps = {self._gap(file.began) for file in files}
            if not kinds.is_description(name) and len(gaps) >= max({2} | gaps):
                notes[name] = files
        return notes

    def _is_saved_along(self, files: list[Version]) -> bool:
        """Returns whether files follow the training, unlike a download or a cache that the first epoch has filled."""
        latest = self._spans[files[-1]][Side.EARLIER]
        has_missed_improvements = self._improvements[-1:] > [0] and not kinds.is_named_as_model(files[0].name)
        return latest > 0 or (latest == 0 and not has_missed_improvements)

    def _gap(self, time: float) -> int:
        """Returns how many scores had come by a time."""
        return bisect_right(self._times, time)

    def _periods_of_saves(self) -> dict[Version, tuple[float, float]]:
        """Returns when each version's save began and ended. Files that are written one after another are one save."""
        saves: list[list[Version]] = []
        ended = 0.0
        for version in sorted(self._versions, key=lambda version: version.began):
            is_same_gap = bool(saves) and self._gap(version.began) == self._gap(saves[-1][0].began)
            if not is_same_gap or version.began - ended > PAUSE_SECONDS:
                saves.append([])
            saves[-1].append(version)
            ended = max(ended, version.ended)
        periods: dict[Version, tuple[float, float]] = {}
        for save in saves:
            periods |= dict.fromkeys(save, (save[0].began, max(version.ended for version in save)))
        return periods

    def _likeliest_sides(self) -> dict[str, Side]:
        """Returns the side of each family. Those that are always written between the same scores have the same."""
        groups: dict[frozenset[Span], list[Version]] = defaultdict(list)
        for family in self._families.values():
            groups[frozenset(self._spans[version] for version in family if version.status)] += family
        sides: dict[str, Side] = {}
        for group in groups.values():
            sides |= dict.fromkeys((version.family for version in group), self._side_of(group))
        return sides

    def _place(self, family: list[Version]) -> None:
        unordered = {}
        for version in family:
            self._spans[version] = self._span(version)
            if len(together := self._scores_together(version)) > 1:
                unordered[version] = together
        files = [version for version in family if version.is_file]
        is_best = kinds.is_named_as_best(family[0].name) and bool(self._improvements)
        if files and not self._place_by_count(files):
            self._place_unordered(unordered, files[-1], is_best=is_best)
        if is_best and self._has_ended and all(self._gap(file.began) == len(self._scores) for file in family):
            # It kept its best model in memory, and has written that at its end.
            self._spans |= dict.fromkeys(family, (self._improvements[-1], self._improvements[-1]))

    def _is_in_step(self, gap: int) -> bool:
        return bool(self._scores) and self._scores[min(gap, len(self._scores) - 1)].released_at is not None

    def _span(self, version: Version) -> Span:
        gap = self._gap(version.began)
        if gap < len(self._scores) and not self._is_in_step(gap):
            since, until = self._distances(version, gap)
            if until < min(since, LAG_SECONDS):  # it may as well have come just after that score
                return gap, gap
        return gap - 1, gap

    def _distances(self, version: Version, gap: int) -> tuple[float, float]:
        """Returns the seconds from the score before a save to its start, and from its end to the score after."""
        began, ended = self._periods[version]
        since = float("inf")
        if gap:
            earlier = self._scores[gap - 1]
            since = began - (earlier.released_at or earlier.heard_at)
        return max(0, since), max(0, self._times[gap] - ended)

    def _scores_together(self, version: Version) -> range:
        """Returns the scores among which the version has no known place, since they came too fast or too late."""
        gap = self._gap(version.began)
        if self._is_in_step(gap):
            return range(0)
        around = range(self._gap(version.unseen_at), self._gap(version.found_at + TOGETHER_SECONDS))
        if len(around) > 1 or gap == len(self._scores):
            return around
        end = gap + 1
        while end < len(self._times) and self._times[end] - self._times[end - 1] < TOGETHER_SECONDS:
            end += 1
        return range(gap, end)

    def _place_by_count(self, files: list[Version]) -> bool:
        """Places the saves of a script that did not wait by their number, and returns whether that fits their times.

        It does if there was one for each score, or one for each improvement.
        """
        if not self._has_ended or self._is_in_step(len(self._scores)):
            return False
        serials = [max(place, version.writes) for place, version in enumerate(files, start=1)]
        for habit in (range(len(self._scores)), self._improvements):
            if not max(serials) == len(habit) > 1:
                continue
            indexes = {version: habit[serial - 1] for version, serial in zip(files, serials, strict=True)}
            if all(self._may_belong_to(version, index) for version, index in indexes.items()):
                self._spans |= {version: (index, index) for version, index in indexes.items()}
                return True
        return False

    def _may_belong_to(self, version: Version, index: int) -> bool:
        together = self._scores_together(version)
        if len(together) > 1:
            return together[0] - 1 <= index <= together[-1] + 1
        return abs(self._gap(version.began) - index) <= 1

    def _place_unordered(self, unordered: dict[Version, range], last: Version, *, is_best: bool) -> None:
        """Places the saves among scores that came together. Only one that outlasts them is known, as their last's."""
        for version, together in unordered.items():
            index = together[-1]
            if is_best:
                index = self._improvements[max(0, bisect_right(self._improvements, index) - 1)]
            self._spans[version] = (index, index)
            is_final = self._has_ended and version.found_at >= last.unseen_at
            if not is_final and self._times[together[0]] <= version.found_at + TOGETHER_SECONDS:
                self._doubtful.add(version)

    def _side_of(self, family: list[Version]) -> Side:
        files = [version for version in family if version.status and self._spans[version][0] != self._spans[version][1]]
        count = len(self._scores)
        gaps = {self._spans[version][Side.LATER] for version in files}
        if gaps <= {0}:
            return Side.LATER
        pinned = {self._spans[version][0] for version in family if self._spans[version][0] == self._spans[version][1]}
        earlier = pinned | {gap - 1 for gap in gaps}
        later = pinned | {gap for gap in gaps if gap < count or self._has_ended}
        by_pattern = self._regularity(later, {count}) - self._regularity(
            earlier, {count - 1} if count in gaps else set()
        )
        by_time = self._nearer_side(files)
        by_period = self._is_periodic(later) - self._is_periodic(earlier)
        by_ends = (0 in gaps) - (count in gaps and self._has_ended)
        # Until its end, a script that also saves its untrained model looks like one that saves before each score.
        evidence = (by_pattern, by_time) if self._has_ended else (by_time, by_pattern)
        return Side.LATER if (*evidence, by_ends, by_period) > (0, 0, 0, 0) else Side.EARLIER

    def _regularity(self, indexes: set[int], final: set[int]) -> int:
        """Returns 2 if saves at these scores follow a common habit, or 1 if all but the first or the last do."""
        habits = (set(range(len(self._scores))), set(self._improvements))
        if indexes in habits or (
            self._has_ended and final & indexes and self._is_periodic(indexes) and len(indexes) > 1
        ):
            return 2
        return int(indexes - {-1} in habits or indexes - {-1} - final in habits)

    def _nearer_side(self, files: list[Version]) -> int:
        """Returns how many saves are clearly nearer to the next score, less those clearly nearer to the last."""
        by_gap = defaultdict(list)
        for version in files:
            if 0 < (gap := self._spans[version][Side.LATER]) < len(self._scores):
                by_gap[gap].append(self._distances(version, gap))
        votes = 0
        for distances in by_gap.values():
            since, until = map(min, zip(*distances, strict=True))
            votes += (since > 2 * until + TOGETHER_SECONDS) - (until > 2 * since + TOGETHER_SECONDS)
        return votes

    def _is_periodic(self, indexes: set[int]) -> bool:
        """Returns whether these are every Nth score, counted from 0 or from 1."""
        period = min(indexes - {0}, default=0)
        if 0 in indexes:
            return period > 0 and indexes == set(range(0, len(self._scores), period))
        return period > 0 and indexes == set(range(period, len(self._scores), period + 1))


def _model_files(family: list[Version]) -> list[Version]:
    if kinds.is_description(family[0].name):
        return []
    return [version for version in family if version.is_file and not kinds.is_note(version.name, version.size)]


def _heaviest(families: dict[str, list[Version]]) -> list[list[Version]]:
    """Returns the families that make up the model, by their sizes and names."""
    weights = {}
    for name, files in families.items():
        weights[name] = max(kinds.BLOCK_BYTES, *(file.size for file in files))
        if kinds.is_named_as_model(name):
            weights[name] *= 100
    least = MODEL_SHARE * max(weights.values(), default=0)
    return [files for name, files in families.items() if weights[name] >= least]
