"""Says which score each save of a script belongs to, and which of the files are its model.

A save falls between two scores, and a script either saves and then gives the score, or the other way round. Which it
does shows in the scores that its saves would go with, and in which of the two is nearer in time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from tuner.runners.command.models import kinds
from tuner.runners.command.models.placement import TOGETHER_SECONDS, Span, Timeline
from tuner.runners.command.models.versions import Version

MODEL_SHARE = 0.1  # a file that weighs less than this share of the heaviest only goes with a model


class Side(IntEnum):
    """Which of the two scores around a save is its own. It indexes a `Span`."""

    EARLIER = 0
    LATER = 1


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
    """Pairs the versions of a script's files with the scores on its timeline."""

    def __init__(self, versions: Sequence[Version], timeline: Timeline) -> None:
        self._versions = versions
        self._timeline = timeline
        self._count = len(timeline.scores)
        self._families: dict[str, list[Version]] = defaultdict(list)
        for version in versions:
            self._families[version.family].append(version)
        self._spans: dict[Version, Span] = {}
        self._guessed: set[Version] = set()
        for family in self._families.values():
            spans, guessed = timeline.place(family)
            self._spans |= spans
            self._guessed |= guessed

    def pairing(self, side: Side | None = None) -> Pairing:
        """Returns the likeliest pairing, or that in which every save belongs to the score on one side of it."""
        sides = self._likeliest_sides() if side is None else dict.fromkeys(self._families, side)
        last = self._count - 1 if self._timeline.has_ended else self._count
        owners = {version: min(self._spans[version][sides[version.family]], last) for version in self._versions}
        candidates = {name: files for name, family in self._families.items() if (files := _model_files(family))}
        along = {name: files for name, files in candidates.items() if self._is_saved_along(files)}
        early = {name: files for name, files in candidates.items() if not kinds.is_in_data_folder(name)}
        families = _heaviest(along or early or self._rewritten_notes())
        models = [version for files in families for version in files if version not in self._guessed]
        return Pairing(owners, models, is_observed=bool(along))

    def _is_saved_along(self, files: list[Version]) -> bool:
        """Returns whether files follow the training, unlike a download or a cache that the first epoch has filled."""
        latest = self._spans[files[-1]].earlier
        has_improved_since = any(index > 0 for index in self._timeline.improvements)
        return latest > 0 or (latest == 0 and (kinds.is_named_as_model(files[0].name) or not has_improved_since))

    def _rewritten_notes(self) -> dict[str, list[Version]]:
        """Returns the short texts that were written at each score, any of which may be a tiny model."""
        notes = {}
        for name, family in self._families.items():
            files = [version for version in family if version.is_file and version.size]
            gaps = {self._timeline.gap(file.began) for file in files}
            if not kinds.is_description(name) and len(gaps) >= max({2} | gaps):
                notes[name] = files
        return notes

    def _likeliest_sides(self) -> dict[str, Side]:
        """Returns the side of each family. Those that are always written between the same scores have the same."""
        groups: dict[frozenset[Span], list[Version]] = defaultdict(list)
        for family in self._families.values():
            groups[frozenset(self._spans[version] for version in family if version.status)] += family
        sides: dict[str, Side] = {}
        for spans, group in groups.items():
            sides |= dict.fromkeys((version.family for version in group), self._side_of(spans, group))
        return sides

    def _side_of(self, spans: frozenset[Span], versions: list[Version]) -> Side:
        """Returns the side that the evidence favours. Each piece of it is positive if it speaks for the later one."""
        has_ended = self._timeline.has_ended
        earlier = {span.earlier for span in spans}
        later = {span.later for span in spans if span.later < self._count or has_ended}
        if earlier <= {-1}:
            return Side.LATER
        has_first_save = -1 in earlier  # before any score, as of an untrained model
        has_final_save = Span(self._count - 1, self._count) in spans
        extras = {-1, self._count - 1} if has_final_save else {-1}
        by_habit = self._fit(later, extras={self._count}) - self._fit(earlier, extras)
        by_time = self._votes_for_later(versions)
        by_ends = has_first_save - (has_final_save and has_ended)
        by_period = self._is_periodic(later) - self._is_periodic(earlier)
        # Until its end, a script that also saves its untrained model looks like one that saves before each score.
        strongest = (by_habit, by_time) if has_ended else (by_time, by_habit)
        return Side.LATER if (*strongest, by_ends, by_period) > (0, 0, 0, 0) else Side.EARLIER

    def _fit(self, indexes: set[int], extras: set[int]) -> int:
        """Returns 2 if these are every score or every improvement, 1 if they are that with some extras, and else 0."""
        habits = (set(range(self._count)), set(self._timeline.improvements))
        return 2 if indexes in habits else int(any(habit <= indexes <= habit | extras for habit in habits))

    def _is_periodic(self, indexes: set[int]) -> bool:
        """Returns whether these are every Nth score, counted from 0 or from 1."""
        first = min((index for index in indexes if index > 0), default=0)
        return first > 0 and indexes in (set(range(0, self._count, first)), set(range(first, self._count, first + 1)))

    def _votes_for_later(self, versions: list[Version]) -> int:
        """Returns how many saves are clearly nearer to the next score, less those clearly nearer to the last."""
        by_gap = defaultdict(list)
        for version in versions:
            earlier, later = self._spans[version]
            if version.status and 0 <= earlier < later < self._count:
                by_gap[later].append(self._timeline.distances(version))
        votes = 0
        for distances in by_gap.values():
            since, until = map(min, zip(*distances, strict=True))
            votes += (since > 2 * until + TOGETHER_SECONDS) - (until > 2 * since + TOGETHER_SECONDS)
        return votes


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
