"""An attempt whose code has its own training loop, and is known only by its reports: a function or a command."""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tuner.core.decisions import Outcome
from tuner.core.files import SavedFile
from tuner.core.progress import START, Progress
from tuner.core.states import Cause, TrialState
from tuner.core.steps import epoch_name, rate_name, step_name
from tuner.errors import ReportError, suggest
from tuner.record.lengths import with_fraction
from tuner.runners.base import WorkerContext
from tuner.runners.checkpoints import store_checkpoint, unpack_checkpoint
from tuner.runners.resume_state import ResumeState, is_exact, store_resume_state, unpack_resume_state
from tuner.search.attempts import Attempt
from tuner.search.reporter import Reporter


def _finite(metrics: Mapping[str, float], name: str | None) -> float | None:
    value = metrics[name] if name else math.nan
    return value if math.isfinite(value) else None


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
        return self._at.epochs > 0

    def resume(self) -> Path | None:
        """Returns a folder with the checkpoint to resume from, if there is one. Reports then count on from there.

        Until this is called, the search takes it that the code cannot resume. It then pauses no trial at a rung,
        and replays an interrupted one from its start.
        """
        self._reporter.can_resume()
        checkpoint = self._attempt.checkpoint
        if checkpoint and not self.has_scores:
            unpacked = tempfile.TemporaryDirectory(prefix="tuner-checkpoint-", ignore_cleanup_errors=True)
            unpack_checkpoint(self._store, checkpoint, Path(unpacked.name, "checkpoint"))
            unpack_resume_state(self._store, checkpoint, Path(unpacked.name, "checkpoint"))
            self._unpacked = unpacked
            self._latest_checkpoint = checkpoint
            self._start = self._attempt.checkpoint_at
            self._at = self._start
            self._reporter.skip_to(int(self._start.epochs))
        if self._unpacked:
            return Path(self._unpacked.name, "checkpoint")
        return None

    def start_over(self, reason: str) -> Reporter:
        """Wipes the reports so far, so that the next one is the first. Returns the reporter that takes them."""
        self._attempt, self._reporter = self._reporter.start_over(reason)
        self._start = START
        self._at = START
        return self._reporter

    def report(
        self,
        metrics: Mapping[str, float],
        checkpoint: str | None = None,
        step: float | None = None,
        resume_state: ResumeState | None = None,
    ) -> Outcome | None:
        """Takes a report, and returns the outcome if the attempt has to end here.

        Args:
            metrics: Its numbers, the objective among them.
            checkpoint: The file or folder that came with it.
            step: Its source's own step, if that has one.
            resume_state: What a resume from the checkpoint needs besides.

        Raises:
            ReportError: If the objective or `objective.step` is missing, or the checkpoint does not exist.
        """
        self._check_has_objective(metrics)
        self._check_has_step(metrics)
        at = self._position(metrics, step)
        self._latest_checkpoint = None
        if checkpoint and is_exact(resume_state):
            self._latest_checkpoint = store_checkpoint(self._store, self._attempt, int(at.epochs), Path(checkpoint))
            store_resume_state(self._store, self._latest_checkpoint, resume_state)

        def save_weights() -> SavedFile | None:
            if checkpoint and not self._latest_checkpoint:  # it is the report's model, though no place to resume from
                return store_checkpoint(self._store, self._attempt, int(at.epochs), Path(checkpoint))
            return self._latest_checkpoint

        self._at = at
        self._reporter.advance(self._at)
        decision = self._reporter.report(
            metrics,
            self._at,
            save_weights=save_weights if checkpoint else None,
            checkpoint=self._latest_checkpoint,
            rate=_finite(metrics, rate_name(metrics)),
        )
        if decision:
            return decision.outcome(self._at)
        if self._at.is_complete:
            return Outcome(TrialState.COMPLETED, at=self._at)
        return self.outcome_if_out_of_time()

    def finish(self, metrics: Mapping[str, float] | None = None) -> Outcome:
        """Returns the outcome of code that has run to its end.

        Args:
            metrics: What a function has returned. Its score stands, whatever was reported before.
        """
        if metrics is None:
            return Outcome(TrialState.COMPLETED, at=replace(self._at, fraction=1.0))
        self._check_has_objective(metrics)
        weights = self._checkpoint_for(metrics[self._settings.objective.metric])
        self._at = replace(self._position(metrics, None), fraction=1.0)
        if decision := self._reporter.report(metrics, self._at, save_weights=lambda: weights, is_returned=True):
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

    def _check_has_step(self, metrics: Mapping[str, float]) -> None:
        name = self._settings.objective.step
        if name and name not in metrics:
            raise ReportError(
                f"objective.step names {name!r}, but a score came with only {', '.join(metrics)}. "
                f"Give that number beside every score, or remove objective.step. {suggest(name, metrics)}"
            )

    def _checkpoint_for(self, returned: float) -> SavedFile | None:
        """Returns the checkpoint that goes with a returned score: the last if it scored that, or else the best."""
        if self._latest_checkpoint and math.isclose(returned, self._reporter.latest_score):
            return self._latest_checkpoint
        return self._reporter.weights or self._latest_checkpoint

    def _step(self, metrics: Mapping[str, float], own: float | None) -> float:
        """Returns the step of the next report. One that comes without any follows on from the report before."""
        objective = self._settings.objective
        beside = {name: value for name, value in metrics.items() if name != objective.metric}
        named = _finite(metrics, objective.step if objective.step in metrics else None)
        for step in (named, own, _finite(beside, step_name(beside))):
            if step is not None and math.isfinite(step):
                return int(step) if step == int(step) else step
        return self._at.steps + 1

    def _position(self, metrics: Mapping[str, float], step: float | None) -> Progress:
        """Returns where training is at its next report."""
        at = Progress(
            steps=self._step(metrics, step),
            epochs=self._at.epochs + 1,
            seconds=self._start.seconds + time.monotonic() - self._began,
            own_epochs=_finite(metrics, epoch_name(metrics)) or self._at.own_epochs,
        )
        length = self._attempt.loop.length
        if length.is_unlimited:
            return with_fraction(at, self._attempt.length)
        if length.has_passed(at):
            return replace(at, fraction=1.0)
        return replace(at, fraction=max(0.0, length.share(at)))
