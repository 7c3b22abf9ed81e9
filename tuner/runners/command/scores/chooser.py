"""Says, while a command runs and when it has ended, which of its series the trial follows."""

from __future__ import annotations

import math
from collections.abc import Collection

from tuner.core.series import Series
from tuner.runners.command.scores import choice
from tuner.runners.command.scores.candidates import Candidate, Candidates
from tuner.runners.command.scores.readings import INDEX, PRINTED, Kind, Others, Phase, Reading
from tuner.runners.command.startup.tuner_connection import WANDB_SUMMARY

REVIEW_GROWTH = 1.05  # so that reviews of long series take linear time in all
CONVINCING_VALUES = 3  # two validation curves this long that differ will not turn out to be one


class Chooser:
    """Collects one trial's series, and picks among them.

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
        self.candidates = Candidates(metric, required)
        self.announced: set[str] = set()
        self._setting = setting
        self._chosen = chosen
        self._readings_reviewed = 0
        self._shapes_reviewed: list[int] = []

    def add(self, item: Reading | Others) -> None:
        """Takes the next thing that the command has printed or logged."""
        if self._chosen is None or item.source == self._chosen.source:
            self.candidates.add(item)

    def exact(self) -> Candidate | None:
        """Returns the run's series, once this trial has begun to give it."""
        if self._chosen is None or self._chosen.source == WANDB_SUMMARY:
            return None
        return self.candidates.named(self._chosen.name)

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
        field = [candidate for candidate in self._finalists(has_ended=False) if self._is_ready(candidate)]
        if followed in field:
            return followed
        return field[0] if field else None

    def conclude(self) -> list[Candidate]:
        """Returns the series that could be the score, now that no more will come. There has to be exactly one."""
        self.candidates.finish()
        if self._chosen and (exact := self.candidates.named(self._chosen.name)):
            return [exact]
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
        if self._setting and candidate.name == self._setting:
            return True
        is_labelled = candidate.phase is Phase.VALIDATION or candidate.is_by_epoch or candidate.source != PRINTED
        is_whole = candidate.kind is not Kind.BATCH and not candidate.first.splits.get(INDEX)
        return is_labelled and is_whole and candidate.is_curve

    def _finalists(self, *, has_ended: bool) -> list[Candidate]:
        field = list(self.candidates)
        if self._chosen:
            field = [candidate for candidate in field if candidate.as_series().stands_for(self._chosen)]
        elif self._setting:
            field = choice.selected(field, self._setting)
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
        return math.isfinite(candidate.values[0][0]) and not self._awaits_better_source(candidate)

    def _awaits_better_source(self, candidate: Candidate) -> bool:
        """Scripts often print a score and then log it."""
        return not self.announced.isdisjoint(choice.SOURCES[: choice.source_rank(candidate)])
