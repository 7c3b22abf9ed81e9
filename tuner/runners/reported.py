"""An attempt whose code has its own training loop, and is known only by its reports: a function or a command."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tuner.core.decisions import Outcome
from tuner.core.files import SavedFile
from tuner.core.progress import START, Progress
from tuner.core.states import Cause, TrialState
from tuner.errors import ReportError, suggest
from tuner.runners.base import WorkerContext
from tuner.runners.checkpoints import store_checkpoint, unpack_checkpoint
from tuner.search.attempts import Attempt
from tuner.search.reporter import Reporter

ASSUMED_REPORTS = 40  # the length that the plateau rule assumes until a training has ended


class ReportedAttempt:
    """Counts reports as epochs, stores their checkpoints, and says when the attempt has to end.

    Args:
        context: The worker.
        attempt: What is being trained.
        reporter: Takes the results.

    Example:
        >>> with ReportedAttempt(context, attempt, reporter) as reported:
        ...     for metrics, checkpoint in train(resume_from=reported.resume()):
        ...         if outcome := reported.report(metrics, checkpoint):
        ...             return outcome
        ...     return reported.finish()
    """

    def __init__(self, context: WorkerContext, attempt: Attempt, reporter: Reporter) -> None:
        self._store = context.store
        self._settings = context.settings
        self._attempt = attempt
        self._reporter = reporter
        self._began = time.monotonic()
        self._start = START  # where this attempt began
        self._at = START
        self._latest_checkpoint: SavedFile | None = None  # of the latest report
        self._unpacked: tempfile.TemporaryDirectory[str] | None = None

    def __enter__(self) -> ReportedAttempt:
        return self

    def __exit__(self, *_: object) -> None:
        if self._unpacked:
            self._unpacked.cleanup()

    @property
    def has_scores(self) -> bool:
        """Whether the training has reported anything, in this attempt or before its checkpoint."""
        return self._at.steps > 0

    def resume(self) -> Path | None:
        """Returns a folder with the checkpoint to resume from, if there is one. Reports then count on from there.

        Until this is called, the search takes it that the code cannot resume. It then pauses no trial at a rung,
        and replays an interrupted one from its start.
        """
        self._reporter.can_resume()
        checkpoint = self._attempt.checkpoint
        if checkpoint and not self.has_scores:
            unpacked = tempfile.TemporaryDirectory(prefix="tuner-checkpoint-", ignore_cleanup_errors=True)
            unpack_checkpoint(self._store, checkpoint, Path(unpacked.name))
            self._unpacked = unpacked
            self._latest_checkpoint = checkpoint
            self._start = self._attempt.checkpoint_at
            self._at = self._start
            self._reporter.skip_to(self._start.steps)
        if self._unpacked:
            return Path(self._unpacked.name)
        return None

    def start_over(self, reason: str) -> Reporter:
        """Wipes the reports so far, so that the next one is the first. Returns the reporter that takes them."""
        self._attempt, self._reporter = self._reporter.start_over(reason)
        self._start = START
        self._at = START
        return self._reporter

    def report(
        self, metrics: Mapping[str, float], checkpoint: str | None = None, step: float | None = None
    ) -> Outcome | None:
        """Takes a report, and returns the outcome if the attempt has to end here.

        Args:
            metrics: Its numbers, the objective among them.
            checkpoint: The file or folder that came with it.
            step: Its source's own step, if that has one.

        Raises:
            ReportError: If the objective is missing, or the checkpoint does not exist.
        """
        self._check_has_objective(metrics)
        self._latest_checkpoint = None
        if checkpoint:
            self._latest_checkpoint = store_checkpoint(self._store, self._attempt, self._at.steps + 1, Path(checkpoint))
        self._at = self._position(self._at.steps + 1)
        self._reporter.advance(self._at)
        decision = self._reporter.report(
            metrics, self._at, save_weights=lambda: self._latest_checkpoint, checkpoint=self._latest_checkpoint
        )
        if decision:
            return decision.outcome(self._at)
        if self._at.is_complete:
            return Outcome(TrialState.COMPLETED, at=self._at)
        return self.outcome_if_out_of_time()

    def finish(self, metrics: Mapping[str, float] | None = None) -> Outcome:
        """Returns the outcome of code that has run to its end.

        Args:
            metrics: A last report. It shares the checkpoint of the report before it.
        """
        if metrics is None:
            return Outcome(TrialState.COMPLETED, at=replace(self._at, fraction=1.0))
        self._check_has_objective(metrics)
        self._at = replace(self._position(self._at.steps + 1), fraction=1.0)
        if decision := self._reporter.report(metrics, self._at, save_weights=lambda: self._latest_checkpoint):
            return decision.outcome(self._at)
        return Outcome(TrialState.COMPLETED, at=self._at)

    def outcome_if_out_of_time(self) -> Outcome | None:
        """Returns the failure of an attempt that has passed `search.trial_timeout`."""
        seconds_left = self._attempt.seconds_left
        if seconds_left is None or time.monotonic() - self._began <= seconds_left:
            return None
        reason = f"it passed its time limit of {self._settings.search.trial_timeout} (search.trial_timeout)"
        return Outcome(TrialState.FAILED, reason, Cause.TIME_LIMIT, at=self._at)

    def _check_has_objective(self, metrics: Mapping[str, float]) -> None:
        metric = self._settings.objective.metric
        if metric in metrics:
            return
        if not metrics:
            raise ReportError(f"The metric {metric!r} is missing: the report was empty. Put it in every report.")
        raise ReportError(
            f"The metric {metric!r} is missing: the report gave {', '.join(metrics)}. "
            f"Every report needs the objective. {suggest(metric, metrics)}"
        )

    def _position(self, reports: int) -> Progress:
        seconds = self._start.seconds + time.monotonic() - self._began
        at = Progress(steps=reports, epochs=reports, seconds=seconds)
        length = self._attempt.loop.length
        if length.is_unlimited:
            return at.with_estimated_length(self._attempt.expected_reports or ASSUMED_REPORTS)
        if length.has_passed(at):
            return replace(at, fraction=1.0)
        return replace(at, fraction=length.share(at))
