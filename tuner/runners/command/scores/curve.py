"""Records one of a command's series as its trial's curve, and takes it back if a better one appears."""

from __future__ import annotations

from functools import partial

from tuner.core.decisions import Outcome
from tuner.core.series import Series
from tuner.core.states import Cause
from tuner.errors import ReportError
from tuner.planning.attempts import Attempt
from tuner.record.events import SeriesChosen
from tuner.runners.command.scores.candidate import Candidate
from tuner.runners.command.scores.choice import FILE_SOURCES
from tuner.runners.command.scores.readings import MAX_SHOWN_LINE
from tuner.runners.command.startup.tuner_connection import WANDB_SUMMARY
from tuner.runners.reporter import Reporter
from tuner.runners.reports.attempt import ReportedAttempt


class Curve:
    """The scores that an attempt has put on record.

    Attributes:
        followed: The series that they come from, unless that is `tuner.report`.
        is_settled: Whether no other can take its place.
        name: The name of the series whose scores are on record, which may be those of an earlier attempt.
    """

    def __init__(self, attempt: Attempt, reported: ReportedAttempt, reporter: Reporter) -> None:
        self._reported = reported
        self._reporter = reporter
        self._recorded = 0  # of the followed series' points
        self.followed: Candidate | None = None
        self.is_settled = False
        self.name = attempt.source.series.name if attempt.source else None

    @property
    def latest_score(self) -> float:
        return self._reporter.latest_score

    @property
    def has_unrecorded_points(self) -> bool:
        return self.followed is not None and self._recorded < len(self.followed.readings)

    @property
    def is_from_a_file(self) -> bool:
        """Whether its scores arrive in batches, long after they were earned."""
        return self.followed is not None and self.followed.source in FILE_SOURCES

    def unrecorded(self) -> list[tuple[float, float]]:
        """Returns each score that has come and is not on record, with the time at which it was heard."""
        if self.followed is None:
            return []
        points = zip(self.followed.values[self._recorded :], self.followed.readings[self._recorded :], strict=True)
        return [(value.number, reading.heard_at) for value, reading in points]

    def follow(self, series: Series, candidate: Candidate | None = None, *, is_settled: bool) -> None:
        """Makes a series the trial's curve. Scores from any other are wiped."""
        if self.name not in (None, series.name) or self.followed not in (None, candidate):
            self.wipe(f"its scores now come from `{series.name}`")
        is_new = self.name is None or is_settled != self.is_settled or self.followed is not candidate
        if candidate is not self.followed:
            self._recorded = 0
        self.followed = candidate
        self.is_settled = is_settled
        self.name = series.name
        announce = partial(self._reporter.record, SeriesChosen, series=series, is_settled=is_settled)
        self._reported.on_wipe = announce
        if is_new:
            announce()

    def wipe(self, reason: str) -> None:
        """Takes the recorded scores back, if there are any."""
        if self.name is not None:
            self._reported.start_over(reason)
        self.followed = None
        self.name = None
        self.is_settled = False

    def record_next(self) -> Outcome | None:
        """Records the followed series' next point, and returns the outcome if the attempt has to end there."""
        assert self.followed
        if self.followed.source == WANDB_SUMMARY:  # only its last value means anything
            self._recorded = len(self.followed.readings) - 1
        reading = self.followed.readings[self._recorded]
        if reading.ambiguous:
            raise ReportError(
                f"The score {reading.ambiguous} has a comma, which may be a decimal one or set thousands apart, in: "
                f"{reading.sample[:MAX_SHOWN_LINE]}\nHave the script print a plain number, such as 1234.5. "
                "If its locale adds the comma, set LC_ALL: C under environment.variables."
            )
        self._recorded += 1
        self._reporter.counts_to_an_end |= reading.counts_to_an_end
        return self._reported.report(reading.joined | reading.metrics, step=reading.step, heard_at=reading.heard_at)

    def record_rest(self, outcome: Outcome) -> None:
        """Records what a log file shows of the training that a pruned trial had already had."""
        while self.is_from_a_file and self.has_unrecorded_points and outcome.cause in (Cause.RUNG, Cause.LIMIT):
            self.record_next()
