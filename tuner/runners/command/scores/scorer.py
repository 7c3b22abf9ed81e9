"""Scores one attempt by one of its command's series, and says when that calls for the attempt's end.

Until a run's series is settled, a trial follows the best series so far. A better one may come at any time, as the
first validation does after an epoch of training losses. So the choice is settled only when the trial has to end.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tuner.core.decisions import Outcome
from tuner.core.series import Series
from tuner.core.states import Cause, TrialState
from tuner.planning.attempts import Attempt
from tuner.record.text import counted
from tuner.runners.command.scores.candidate import Candidate
from tuner.runners.command.scores.choice import selected
from tuner.runners.command.scores.chooser import Chooser
from tuner.runners.command.scores.curve import Curve
from tuner.runners.command.scores.readings import MAX_SHOWN_LINE, SHOWN_VALUES, Kind, Phase
from tuner.runners.command.startup.tuner_connection import REPORT
from tuner.runners.reporter import Reporter
from tuner.runners.reports.attempt import ReportedAttempt
from tuner.runners.resume.state import ResumeState
from tuner.spec.settings.blocks import Objective, Settings

# Before an unlabelled series ends a first trial, the command runs on for this many times as long, to show any better.
WATCH_FACTOR = 5
MIN_WATCH_SECONDS = 2.0
MAX_WATCH_SECONDS = 600.0
MAX_LINES_IN_EPOCH = 1000
SHOWN_CANDIDATES = 12


@dataclass(frozen=True)
class _Watch:
    """An ending that waits until the series that called for it is settled. A score on target has no outcome yet."""

    outcome: Outcome | None
    since: float


class Scorer:
    """Puts an attempt's scores on record.

    Attributes:
        curve: The scores on record, and those that have come since.
        outcome: How the attempt ends, once the search has decided that and not the command.
    """

    def __init__(
        self, settings: Settings, attempt: Attempt, chooser: Chooser, reported: ReportedAttempt, reporter: Reporter
    ) -> None:
        self._settings = settings
        self._attempt = attempt
        self._chooser = chooser
        self._reported = reported
        self._reporter = reporter
        self.curve = Curve(attempt, reported, reporter)
        self._began = time.monotonic()
        self._watch: _Watch | None = None
        self._has_concluded = False
        # Only a report can have left a checkpoint.
        self._is_reporting = bool(attempt.checkpoint or (attempt.series and attempt.series.source == REPORT))
        self.outcome: Outcome | None = None

    @property
    def calls_for_a_stop(self) -> bool:
        """Whether to stop the command now. One that has just reached `loop.length` may still save its model."""
        if self.outcome is None or self._is_reporting:
            return False
        return self.outcome.state is not TrialState.COMPLETED or self.curve.has_unrecorded_points

    def on_report(self, metrics: Mapping[str, float], checkpoint: str | None, resume_state: ResumeState | None) -> None:
        """Takes a call of `tuner.report`, which says what the score is, unless the run already has another series."""
        if not self.outcome and not self.curve.is_settled and (self._is_reporting or not self._attempt.series):
            sample = ", ".join(f"{name}={value:g}" for name, value in metrics.items())[:MAX_SHOWN_LINE]
            self._switch(Series(REPORT, REPORT, "reported", sample), is_settled=True)
            self._is_reporting = True
        if not self.outcome and self._is_reporting:
            self.outcome = self._reported.report(metrics, checkpoint, resume_state=resume_state)

    def on_next_pass(self, resume_state: ResumeState) -> None:
        """Takes the news that a script which reports has begun its loop's next pass."""
        if not self.outcome and self._is_reporting:
            self.outcome = self._reported.on_next_pass(resume_state)

    def update(self) -> None:
        """Records the scores that the chooser has gained."""
        if self.outcome or self._is_reporting:
            return
        self._chooser.candidates.release(has_ended=False)
        if not self._has_concluded and self._chooser.has_news():
            self._follow_the_leader()
        self._record_points()
        if self._watch and self._is_watch_over(self._watch):
            self._settle()

    def on_order(self, ending: Outcome) -> bool:
        """Takes the planner's order or the trial's time limit, and returns whether to stop the command for it."""
        waiting = self._watch.outcome if self._watch else None
        if waiting and waiting.cause is ending.cause is Cause.LIMIT:
            return False  # it is the very order that is being watched
        if waiting:
            self._settle()  # the training had already ended, and is not to be lost
        if not self.outcome:
            self._end(ending)
        return True

    def finish(self, *, has_failed: bool) -> None:
        """Records the last scores of a command whose processes are gone."""
        if has_failed:  # the series that would still have come are unknown, so this alone settles nothing
            self.update()
        if self._has_concluded and not self.outcome:  # at a score on target, which did not end it
            self._chooser.candidates.release(has_ended=True)
            self._record_points()
        elif not self.outcome and not self._is_reporting and (self._watch or not has_failed):
            self._settle()
        if self.outcome:
            self.curve.record_rest(self.outcome)

    def _follow_the_leader(self) -> None:
        candidates = self._chooser.candidates
        followed = self.curve.followed
        is_awaited = self.curve.name and not self._attempt.series and self.curve.name not in candidates.names
        if not followed and is_awaited:
            return  # an earlier attempt has shown what is still to come
        leader = self._chooser.leader(followed)
        if self._chooser.is_undecidable():
            self._settle()
        elif leader and leader is not followed:
            series = leader.as_series(rivals=candidates.names if leader is not candidates.pinned else ())
            overtakes = self._attempt.series is not None and not series.stands_for(self._attempt.series)
            self._switch(series, leader, is_settled=overtakes or leader is candidates.pinned)
        elif followed and not leader:
            self._switch(None)

    def _switch(self, series: Series | None, candidate: Candidate | None = None, *, is_settled: bool = False) -> None:
        """Takes the scores from this series from now on, or from none."""
        if self.curve.followed not in (None, candidate):
            self._watch = None
            decision = self._reporter.decision
            if decision and decision.cause in (Cause.RUNG, Cause.LIMIT):
                # The order was given for scores that are about to be wiped, and an attempt gets only one.
                self.outcome = Outcome(TrialState.PAUSED, "it was judged by the wrong series", Cause.RESTART)
        if series is None:
            self.curve.wipe("no series stands for the whole training")
            return
        self.curve.follow(series, candidate, is_settled=is_settled)
        if is_settled and self._watch:
            self.outcome = self._watch.outcome
            self._watch = None

    def _record_points(self) -> None:
        while self.curve.has_unrecorded_points and not self.outcome and not self._watch:
            outcome = self.curve.record_next()
            if not self.curve.is_settled and self._rests_on_the_series(outcome):
                self._watch = _Watch(outcome, since=time.monotonic())
            elif outcome:
                self._end(outcome)

    def _rests_on_the_series(self, outcome: Outcome | None) -> bool:
        """Returns whether the latest score calls for an ending that another series might not call for."""
        search = self._settings.search
        if outcome is None:
            objective = self._settings.objective.primary
            return search.target is not None and objective.reaches(self.curve.latest_score, search.target)
        if outcome.state is TrialState.COMPLETED:
            return self._attempt.loop.length.unit != "seconds"
        if outcome.cause is Cause.LIMIT:
            return search.budget is not None and search.budget.unit != "seconds" and search.timeout is None
        return outcome.state in (TrialState.PLATEAUED, TrialState.DIVERGED)

    def _is_watch_over(self, watch: _Watch) -> bool:
        followed = self.curve.followed
        assert followed
        if self._chooser.is_trusted(followed):
            return True
        seconds = time.monotonic() - watch.since
        if seconds > MAX_WATCH_SECONDS:
            return True
        if not followed.is_curve and self._reporter.decision is None:  # it may be a banner
            return False
        # Each value counts as an epoch, so steps within the first epoch would reach a length or a budget at once.
        is_counted = watch.outcome is None or watch.outcome.state not in (TrialState.PLATEAUED, TrialState.DIVERGED)
        is_by_step = followed.has_steps and not followed.is_by_epoch and self._attempt.loop.length.unit != "steps"
        if is_counted and is_by_step and len(followed.values) < MAX_LINES_IN_EPOCH:
            return False
        return seconds >= max(MIN_WATCH_SECONDS, WATCH_FACTOR * (watch.since - self._began))

    def _settle(self) -> None:
        """Makes the choice final, or fails the trial with the series between which the user has to choose."""
        candidates = self._chooser.candidates
        field = self._chooser.conclude()
        self._has_concluded = True
        if len(field) == 1:
            self._switch(field[0].as_series(rivals=candidates.names), field[0], is_settled=True)
            self._record_points()
        elif field or candidates.pinned or (any(candidates) and not self._attempt.series):
            self._give_up(field)
        else:
            self._switch(None)

    def _end(self, outcome: Outcome) -> None:
        """A trial that is cut short keeps its provisional scores, unless they were one of several equal choices."""
        self.outcome = outcome
        keeps_scores = outcome.cause in (Cause.RUNG, Cause.LIMIT, Cause.STEERED)
        if keeps_scores and not self.curve.is_settled and len(field := self._chooser.conclude()) > 1:
            self._give_up(field)

    def _give_up(self, field: list[Candidate]) -> None:
        self._switch(None)
        self.outcome = _undecided(self._settings.objective, field, self._chooser.candidates.with_wholes)


def _what_it_is(candidate: Candidate) -> str:
    numbers = [f"{value.number:g}" for value in candidate.values[:SHOWN_VALUES]]
    notes = [f"{counted(len(candidate.values), 'value')}, from {' '.join(numbers)}"]
    if candidate.phase is Phase.TRAINING:
        notes.append("labelled as training")
    if candidate.varied:
        notes.append("several of the above together")
    elif candidate.kind is Kind.PART:
        notes.append("for a part of the data, or from several passes")
    return ", ".join(notes)


def _undecided(objective: Objective, finalists: Sequence[Candidate], candidates: Sequence[Candidate]) -> Outcome:
    """Returns the outcome of a command that gave the objective's name, but no series that is clearly the score."""
    reason = f"no rule says which series of {objective.metric!r} is the score"
    if objective.series and not selected(list(candidates), objective.series):
        reason = f"the command gave no series of {objective.metric!r} that objective.series names"
    listed = [*finalists, *(candidate for candidate in candidates if candidate not in finalists)]
    lines = ["The candidates are:", ""]
    for candidate in listed[:SHOWN_CANDIDATES]:
        lines.append(f'  objective.series="{candidate.name}"    ({_what_it_is(candidate)})')
        lines.append(f"      {candidate.as_series().sample}")
    if len(listed) > SHOWN_CANDIDATES:
        lines.append(f"  and {len(listed) - SHOWN_CANDIDATES} more")
    fix = "Add one of these settings to the command line, or put it under `objective` in the file."
    lines += ["", f"{fix} If the score is on only some of a series' lines, or on several kinds, set objective.pattern."]
    return Outcome(TrialState.FAILED, reason, Cause.BAD_SETUP, "\n".join(lines))
