"""Says, while a command runs and when it has ended, which of its series the trial follows."""

from __future__ import annotations

import math
from collections.abc import Collection

from tuner.core.series import Series
from tuner.runners.command.scores import choice
from tuner.runners.command.scores.candidate import Candidate
from tuner.runners.command.scores.candidates import Candidates
from tuner.runners.command.scores.readings import INDEX, PRINTED, REDRAWN, Kind, Others, Phase, Reading
from tuner.runners.command.startup.tuner_connection import WANDB_SUMMARY

REVIEW_GROWTH = 1.05  # so that reviews of long series take linear time in all
CONVINCING_VALUES = 3  # two validation curves this long that differ will not turn out to be one


class Chooser:
    """Collects one trial's series, and picks among them.

    A later trial keeps to the run's series. It still checks that choice against its own output, since the first trial
    may have ended before it validated, or given two series the same values.

    Args:
        metric: The objective's name.
        required: The other metrics that an evaluation needs.
        setting: `objective.series`.
        chosen: The run's series, if an earlier trial has settled it.

    Attributes:
        announced: The sources that the command has set up, whether or not they have given anything.
    """

    def __init__(
        self, metric: str, required: Collection[str] = (), setting: str | None = None, chosen: Series | None = None
    ) -> None:
        self.candidates = Candidates(metric, required, chosen.name if chosen else None)
        self.announced: set[str] = set()
        self._setting = setting
        self._chosen = chosen
        self._readings_reviewed = 0
        self._shapes_reviewed: list[int] = []

    def add(self, item: Reading | Others) -> None:
        """Takes the next thing that the command has printed or logged."""
        chosen = self._chosen
        if chosen is None or self._may_be_overtaken or item.source == chosen.source:
            self.candidates.add(item)

    def has_news(self) -> bool:
        """Returns whether enough has arrived since the last time to look for a leader again."""
        readings = self.candidates.readings
        shapes = [min(len(candidate.values), CONVINCING_VALUES) for candidate in self.candidates]
        if readings <= self._readings_reviewed * REVIEW_GROWTH and shapes == self._shapes_reviewed:
            return False
        self._readings_reviewed = readings
        self._shapes_reviewed = shapes
        return True

    def leader(self, followed: Candidate | None) -> Candidate | None:
        """Returns the series to follow for now. It stays the same for as long as no rule puts another ahead."""
        field = self._overtakers(has_ended=False)
        if not field and (pinned := self.candidates.pinned) and pinned.source != WANDB_SUMMARY:
            return pinned
        field = [candidate for candidate in field or self._finalists(has_ended=False) if self._is_ready(candidate)]
        if followed in field:
            return followed
        return field[0] if field else None

    def conclude(self) -> list[Candidate]:
        """Returns the series that could be the score, now that no more will come. There has to be exactly one."""
        self.candidates.release(has_ended=True)
        if overtakers := self._overtakers(has_ended=True):
            return choice.without_echoes(overtakers)
        if pinned := self.candidates.pinned:
            return self._checked(pinned)
        if self.candidates.is_incomplete and not self._setting:
            return []
        return choice.without_echoes(self._finalists(has_ended=True))

    def is_undecidable(self) -> bool:
        """Returns whether it is already plain that no rule will decide, so that training on would be wasted."""
        field = [
            candidate
            for candidate in self._finalists(has_ended=False)
            if candidate.phase is Phase.VALIDATION and len(candidate.values) >= CONVINCING_VALUES
        ]
        # A structured source that has been set up may still give the score.
        return len(field) > 1 and not self._awaits_better_source(field[0]) and len(choice.without_echoes(field)) > 1

    def is_trusted(self, candidate: Candidate) -> bool:
        """Returns whether a series is unlikely to be overtaken, so that a trial can be stopped for its values."""
        if candidate.name == self._setting:
            return True
        is_labelled = candidate.phase is Phase.VALIDATION or candidate.is_by_epoch or candidate.source != PRINTED
        may_be_a_part = (
            candidate.kind is Kind.BATCH or candidate.first.splits.get(INDEX) or REDRAWN in candidate.first.words
        )
        return is_labelled and candidate.is_curve and not may_be_a_part

    @property
    def _may_be_overtaken(self) -> bool:
        return self._chosen is not None and not self._chosen.is_validation and not self._setting

    def _overtakers(self, *, has_ended: bool) -> list[Candidate]:
        """Returns the validation series that the trial which settled the run's series never got to."""
        if self._chosen is None or not self._may_be_overtaken:
            return []
        return [
            candidate
            for candidate in choice.finalists(list(self.candidates), has_ended=has_ended)
            if candidate.as_series().overtakes(self._chosen)
            if candidate.kind is not Kind.BEST and (has_ended or candidate.is_curve)
        ]

    def _checked(self, pinned: Candidate) -> list[Candidate]:
        """Returns the run's series, unless this trial shows that it is not one, or that another has an equal claim."""
        assert self._chosen
        if self._setting:
            return [pinned]
        if pinned.varied or pinned.kind is Kind.PART:
            parts = [candidate for candidate in self.candidates if candidate.whole is (pinned.whole or pinned)]
            return [
                part for part in choice.finalists(parts, has_ended=True) if part.as_series().stands_for(self._chosen)
            ]
        same_source = [candidate for candidate in self.candidates if candidate.source == pinned.source]
        field = choice.finalists(same_source, has_ended=True)
        if pinned not in field:  # as when the trial diverged, and so gave less than usual
            return [pinned]
        rivals = [other for other in field if other is not pinned and other.is_curve]
        differing = [other for other in choice.without_echoes([pinned, *rivals]) if other is not pinned]
        return [pinned, *(other for other in differing if not choice.is_a_copy(other, pinned))]

    def _finalists(self, *, has_ended: bool) -> list[Candidate]:
        field = list(self.candidates)
        if self._chosen:
            field = [candidate for candidate in field if candidate.as_series().stands_for(self._chosen)]
        elif self._setting:
            field = choice.selected(self.candidates.with_wholes, self._setting)
        if (self._chosen or self._setting) and len(field) == 1:
            return field
        return choice.finalists(field, has_ended=has_ended)

    def _is_ready(self, candidate: Candidate) -> bool:
        """Returns whether a series is worth following before the command has ended."""
        if candidate.source == WANDB_SUMMARY:  # only its last value means anything
            return False
        if candidate.phase is Phase.TRAINING and not (self._setting or self._chosen):
            return False
        if candidate.is_curve:
            return True
        return math.isfinite(candidate.values[0].number) and not self._awaits_better_source(candidate)

    def _awaits_better_source(self, candidate: Candidate) -> bool:
        """Scripts often print a score and then log it."""
        return not self.announced.isdisjoint(choice.SOURCES[: choice.SOURCES.index(candidate.source)])
