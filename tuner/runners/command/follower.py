"""Follows a running command: passes its scores on, and stops it when its attempt has to end.

Until a run's series is settled, a trial follows the best series so far. A better one may come at any time, as the
first validation does after an epoch of training losses. So the choice is settled only when the trial has to end.
"""

from __future__ import annotations

import faulthandler
import math
import os
import time
from dataclasses import dataclass

from tuner.core.decisions import Outcome
from tuner.core.series import Series
from tuner.core.states import Cause, TrialState
from tuner.runners.base import WorkerContext
from tuner.runners.command import endings
from tuner.runners.command.curve import Curve
from tuner.runners.command.execution import Execution, Launch, Output
from tuner.runners.command.inbox import Message
from tuner.runners.command.listener import Listener
from tuner.runners.command.scores.candidates import Candidate
from tuner.runners.command.startup.tuner_connection import GET_CHECKPOINT, REPORT
from tuner.runners.reported import ReportedAttempt
from tuner.search.attempts import Attempt
from tuner.search.reporter import Reporter
from tuner.spec.settings import Settings

UNWINDING_SECONDS = 3.0  # for a script's `finally` blocks after `tuner.report` has made it exit, before SIGTERM
SEARCHED_LINES = 200  # for the cause of a failure
STANDARD_OUTPUT = 1  # which the worker has pointed at the trial's log
# Before an unlabelled series ends a first trial, the command runs on for this many times as long, to show any better.
WATCH_FACTOR = 5
MIN_WATCH_SECONDS = 2.0
MAX_WATCH_SECONDS = 600.0


@dataclass(frozen=True)
class _Watch:
    """An ending that waits until the series that called for it is settled. A score on target has no outcome yet."""

    outcome: Outcome | None
    until: float


def _write_to_log(output: bytes) -> None:
    while output:
        output = output[os.write(STANDARD_OUTPUT, output) :]


class _Follower:
    """Passes a running command's evaluations on, and stops the command once its attempt has to end."""

    def __init__(
        self, settings: Settings, attempt: Attempt, execution: Execution, reported: ReportedAttempt, reporter: Reporter
    ) -> None:
        self._settings = settings
        self._attempt = attempt
        self._execution = execution
        self._reported = reported
        self._reporter = reporter
        self._listener = Listener(settings.objective, attempt)
        self._chooser = self._listener.chooser
        self._curve = Curve(attempt, reported, reporter)
        # Only a report can have left a checkpoint.
        self._is_reporting = bool(attempt.checkpoint or (attempt.series and attempt.series.source == REPORT))
        self._began = time.monotonic()
        self._watch: _Watch | None = None
        self._outcome: Outcome | None = None  # if the search has decided it, and not the command
        self._stop_at = math.inf

    def follow(self) -> Outcome:
        """Returns how the attempt has ended, once all of the command's processes are gone."""
        for event in self._execution.events():
            if event is None:
                self._record_scores()
                self._check_for_orders()
            elif isinstance(event, Output):
                _write_to_log(event.data)
                self._listener.on_output(event)
            elif event.source == GET_CHECKPOINT:
                event.answer(str(self._reported.resume() or ""))
            elif event.source == REPORT and event.metrics is not None:
                self._on_report(event)
            else:
                self._listener.on_message(event)
        self._listener.finish()
        try:
            exit_code = self._execution.exit_code()
        except OSError as error:
            return endings.cannot_start(error)
        return self._ending(exit_code)

    def _ending(self, exit_code: int) -> Outcome:
        if not self._outcome and not self._is_reporting:
            if exit_code:  # the series that would have come are unknown, so nothing is settled on that
                self._record_scores()
            if self._watch or not exit_code:
                self._settle()
        if self._outcome:
            self._curve.record_rest(self._outcome)
            return self._outcome
        last_lines = self._listener.transcript.last_lines(SEARCHED_LINES)
        if exit_code:
            return endings.failure(exit_code, last_lines)
        if not self._reported.has_scores:
            names = [*self._listener.names, *self._execution.log_files.names]
            return endings.no_score(self._settings.objective, self._attempt.series, names, last_lines)
        return self._reported.finish()

    def _on_report(self, message: Message) -> None:
        """Takes a call of `tuner.report`, which says what the score is, unless the run already has another series."""
        metrics = message.metrics or {}
        if not self._outcome and not self._curve.is_settled and (self._is_reporting or not self._attempt.series):
            sample = ", ".join(f"{name}={value:g}" for name, value in metrics.items())[:200]
            self._switch(Series(REPORT, REPORT, "reported", sample), is_settled=True)
            self._is_reporting = True
        if not self._outcome and self._is_reporting:
            self._outcome = self._reported.report(metrics, message.checkpoint)
        message.answer(self._outcome is None)
        if self._outcome:
            self._stop_in(UNWINDING_SECONDS)

    def _record_scores(self) -> None:
        if self._is_reporting:
            return
        if not self._outcome and not self._curve.is_settled:
            self._follow_the_leader()
        self._record_points()
        if self._watch and not self._outcome and self._is_watch_over(self._watch):
            self._settle()
        # A script that has just reached `loop.length` may be about to save its model. It runs on until its next score.
        if self._outcome and (self._outcome.state is not TrialState.COMPLETED or self._curve.has_unrecorded_points):
            self._stop_in(0)

    def _follow_the_leader(self) -> None:
        if exact := self._chooser.exact():
            self._switch(exact.as_series(), exact, is_settled=True)
            return
        if not self._chooser.has_news():
            return
        followed = self._curve.followed
        if not followed and self._curve.name and not self._chooser.candidates.named(self._curve.name):
            return  # an earlier attempt has shown what is still to come
        leader = self._chooser.leader(followed)
        if self._chooser.is_undecidable():
            self._settle()
        elif leader and leader is not followed:
            self._switch(leader.as_series(), leader, is_settled=False)
        elif followed and not leader:
            self._switch(None)

    def _switch(self, series: Series | None, candidate: Candidate | None = None, *, is_settled: bool = False) -> None:
        """Takes the scores from this series from now on, or from none."""
        if candidate is None or candidate is not self._curve.followed:
            self._watch = None
            decision = self._reporter.decision
            if self._curve.followed and decision and decision.cause in (Cause.RUNG, Cause.LIMIT):
                # The order was given for scores that are about to be wiped, and an attempt gets only one.
                self._outcome = Outcome(TrialState.PAUSED, "it was judged by the wrong series", Cause.RESTART)
        if series is None:
            self._curve.wipe("no series stands for the whole training")
            return
        self._curve.follow(series, candidate, is_settled=is_settled)
        if is_settled and candidate:
            self._chooser.candidates.keep_only(candidate)
            if self._watch:
                self._outcome = self._watch.outcome
                self._watch = None

    def _record_points(self) -> None:
        while self._curve.has_unrecorded_points and not self._outcome and not self._watch:
            outcome = self._curve.record_next()
            if self._curve.is_settled or not self._rests_on_the_series(outcome):
                self._outcome = outcome
                if outcome:
                    self._check_before_leaving_unsettled(outcome)
            else:
                now = time.monotonic()
                seconds = min(max(MIN_WATCH_SECONDS, WATCH_FACTOR * (now - self._began)), MAX_WATCH_SECONDS)
                self._watch = _Watch(outcome, now + seconds)

    def _rests_on_the_series(self, outcome: Outcome | None) -> bool:
        """Returns whether the latest score calls for an ending that another series might not call for."""
        search = self._settings.search
        if outcome is None:
            objective = self._settings.objective.primary
            return search.target is not None and objective.reaches(self._curve.latest_score, search.target)
        if outcome.state is TrialState.COMPLETED:
            return self._attempt.loop.length.unit != "seconds"
        if outcome.cause is Cause.LIMIT:
            return search.budget is not None and search.budget.unit != "seconds" and search.timeout is None
        return outcome.state in (TrialState.PLATEAUED, TrialState.DIVERGED)

    def _is_watch_over(self, watch: _Watch) -> bool:
        followed = self._curve.followed
        assert followed
        if self._chooser.is_trusted(followed):
            return True
        is_a_lone_value = not followed.is_curve and not followed.has_steps  # as a banner is
        return time.monotonic() >= watch.until and not (is_a_lone_value and self._reporter.decision is None)

    def _settle(self) -> None:
        """Makes the choice final, or fails the trial with the series between which the user has to choose."""
        field = self._chooser.conclude()
        if len(field) == 1:
            self._switch(field[0].as_series(rivals=list(self._chooser.candidates)), field[0], is_settled=True)
            self._record_points()
        elif field or (any(self._chooser.candidates) and not self._attempt.series):
            self._give_up(field)
        else:
            self._curve.wipe("it did not give the run's series")

    def _give_up(self, field: list[Candidate]) -> None:
        self._curve.wipe("no rule says which series is the score")
        self._watch = None
        self._outcome = endings.undecided(self._settings.objective, field, list(self._chooser.candidates))

    def _check_before_leaving_unsettled(self, outcome: Outcome) -> None:
        """A trial that a limit or a rung cuts short keeps its scores, unless they were one of several equal choices."""
        keeps_scores = outcome.cause in (Cause.RUNG, Cause.LIMIT, Cause.STEERED)
        if keeps_scores and not self._curve.is_settled and len(field := self._chooser.conclude()) > 1:
            self._give_up(field)

    def _check_for_orders(self) -> None:
        if self._stop_at == math.inf:
            ending = self._reported.outcome_if_out_of_time()
            is_being_watched = self._watch and self._watch.outcome and self._watch.outcome.cause is Cause.LIMIT
            if (decision := self._reporter.decision) and not is_being_watched:
                ending = decision.outcome()
            if ending and self._watch and self._watch.outcome:
                self._settle()  # the trial had already ended, so it is not to be lost
            if ending and not self._outcome:
                self._outcome = ending
                self._check_before_leaving_unsettled(ending)
            if ending:
                self._stop_in(0)
        elif time.monotonic() >= self._stop_at:
            self._execution.stop()

    def _stop_in(self, seconds: float) -> None:
        if self._stop_at == math.inf:
            self._stop_at = time.monotonic() + seconds
            faulthandler.cancel_dump_traceback_later()  # or the worker would count as hung during the grace period
            self._check_for_orders()


def run_command(context: WorkerContext, attempt: Attempt, reporter: Reporter, launch: Launch) -> Outcome:
    """Runs a command until it ends or has to, and returns how its attempt has ended."""
    with (
        ReportedAttempt(context, attempt, reporter) as reported,
        Execution(launch, context.settings.objective.metric) as execution,
    ):
        return _Follower(context.settings, attempt, execution, reported, reporter).follow()
