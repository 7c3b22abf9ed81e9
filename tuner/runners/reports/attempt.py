"""An attempt whose code has its own training loop, and is known only by its reports: a function or a command."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tuner.core.decisions import Outcome
from tuner.core.files import SavedFile
from tuner.core.progress import START, Progress
from tuner.core.states import Cause, CheckKind, CheckOutcome, TrialState
from tuner.core.steps import epoch_name, rate_name, step_name
from tuner.errors import ReportError, suggest
from tuner.planning.attempts import Attempt
from tuner.record.events import Checked
from tuner.record.lengths import with_fraction
from tuner.runners.base import WorkerContext
from tuner.runners.reporter import INCOMPLETE, Reporter
from tuner.runners.reports.checkpoint_keeper import CheckpointKeeper, is_same_score
from tuner.runners.reports.checkpoint_paths import CheckpointPath
from tuner.runners.reports.checkpoints import check_checkpoint, checkpoint_stem
from tuner.runners.resume.state import NOT_EXACT, ResumeState
from tuner.storage.store import checksum


def _finite(metrics: Mapping[str, float], name: str | None) -> float | None:
    value = metrics[name] if name else math.nan
    return value if math.isfinite(value) else None


class Evaluation(NamedTuple):
    """A report of this attempt."""

    score: float
    at: Progress
    heard_at: float  # by the wall clock
    place: int  # among the repeat's evaluations
    metrics: Mapping[str, float]
    step: float | None


class ReportedAttempt:
    """Counts reports as epochs, has their checkpoints stored, and says when the attempt has to end.

    Args:
        context: The worker.
        attempt: What is being trained.
        reporter: Takes the results.
        may_return: Whether the code may end by returning a score, as a function can.

    Attributes:
        evaluations: The reports so far.
        has_checkpoints: Whether any came with a checkpoint.
        on_wipe: Is called when scores on record are wiped because the code has not repeated them.

    Example:
        >>> with ReportedAttempt(context, attempt, reporter) as reported:
        ...     for metrics, checkpoint in train(resume_from=reported.resume()):
        ...         if outcome := reported.report(metrics, checkpoint):
        ...             return outcome
        ...     return reported.finish()
    """

    def __init__(
        self, context: WorkerContext, attempt: Attempt, reporter: Reporter, *, may_return: bool = True
    ) -> None:
        self.evaluations: list[Evaluation] = []
        self.has_checkpoints = attempt.checkpoint is not None
        self.on_wipe: Callable[[], None] = lambda: None
        self._store = context.store
        self._settings = context.settings
        self._attempt = attempt
        self._reporter = reporter
        self._began = time.monotonic()
        self._began_at = time.time()
        self._start = START  # where this attempt began
        self._at = START
        self._has_told_setup = False
        self._has_told_obstacle = False
        self._checkpoints = CheckpointKeeper(context, attempt, reporter, may_return=may_return)
        self._checkpoint_path = CheckpointPath(since=self._began_at)
        self._models_saved = 0
        self._model: tuple[SavedFile, Evaluation] | None = None  # the latest that `save_model` stored

    def __enter__(self) -> ReportedAttempt:
        return self

    def __exit__(self, *_: object) -> None:
        self._checkpoint_path.release()
        self._checkpoints.close()

    @property
    def has_scores(self) -> bool:
        """Whether the training has reported anything, in this attempt or before its checkpoint."""
        return self._at.epochs > 0

    def resume(self) -> Path | None:
        """Returns a folder with the checkpoint to resume from, if there is one. Reports then count on from there.

        Until this is called, the search takes it that the code cannot resume. It then pauses no trial at a rung,
        and replays an interrupted one from its start.
        """
        self._checkpoints.is_read = True
        self._reporter.can_resume()
        checkpoint = self._attempt.checkpoint
        if checkpoint and not self.has_scores:
            self._checkpoints.unpack(checkpoint)
            self._start = self._attempt.checkpoint_at
            self._at = self._start
            self._reporter.skip_to(int(self._start.epochs))
        return self._checkpoints.folder

    def start_over(self, reason: str) -> None:
        """Wipes the reports so far, so that the next one is the first."""
        self._attempt = self._reporter.start_over(reason)
        self._start = START
        self._at = START
        self.evaluations = []

    def report(
        self,
        metrics: Mapping[str, float],
        checkpoint: str | None = None,
        step: float | None = None,
        resume_state: ResumeState | None = None,
        heard_at: float | None = None,
    ) -> Outcome | None:
        """Takes a report, and returns the outcome if the attempt has to end here.

        Args:
            metrics: Its numbers, the objective among them.
            checkpoint: The file or folder that came with it.
            step: Its source's own step, if that has one.
            resume_state: What a resume from the checkpoint needs besides.
            heard_at: When it came, if that was not just now.

        Raises:
            ReportError: If the objective or `objective.step` is missing, or the checkpoint does not exist.
        """
        resume_state = resume_state or {}
        if outcome := self._check_resume(resume_state) or self.on_next_pass(NOT_EXACT):
            return outcome
        self._check_has_objective(metrics)
        self._check_has_step(metrics)
        source = Path(checkpoint) if checkpoint else None
        if source:
            check_checkpoint(self._store, source)
            if clash := self._checkpoint_path.claim(str(source)):
                return Outcome(TrialState.FAILED, clash, Cause.BAD_SETUP, at=self._at)
        heard_at = heard_at or time.time()
        score = metrics[self._settings.objective.metric]
        if (
            self._reporter.is_replaying
            and not self._checkpoints.folder
            and (outcome := self._leave_replay(metrics, step))
        ):
            return outcome
        self._at = self._position(metrics, step)
        self.evaluations.append(Evaluation(score, self._at, heard_at, self._reporter.evaluations, metrics, step))
        self._tell_setup()

        checkpoints = self._checkpoints
        checkpoints.on_report(source, self._at, resume_state)
        self.has_checkpoints |= source is not None
        self._reporter.advance(self._at)
        decision = self._reporter.report(
            metrics,
            self._at,
            save_weights=partial(checkpoints.stored, source, self._at) if source else None,
            checkpoint=None if checkpoints.is_pending else checkpoints.latest,
            asks_later=checkpoints.is_pending,
            rate=_finite(metrics, rate_name(metrics)),
        )
        if decision:
            return decision.outcome(self._at)
        if self._at.is_complete:
            return Outcome(TrialState.COMPLETED, at=self._at)
        if source:
            checkpoints.add_spare(score, source)
        return self.outcome_if_out_of_time()

    def on_next_pass(self, resume_state: ResumeState) -> Outcome | None:
        """Makes the latest report's checkpoint a place to resume, and returns the outcome if the attempt ends there."""
        if not self._checkpoints.is_pending:
            return None
        self._checkpoints.on_next_pass(self._at, resume_state)
        decision = self._reporter.ask()
        return decision.outcome(self._at) if decision else None

    def has_model_of(self, place: int) -> bool:
        """Returns whether the result is what `save_model` stored for the evaluation at this place in `evaluations`."""
        return self._model == (self._reporter.weights, self.evaluations[place])

    def save_model(self, place: int, write: Callable[[Path], None]) -> None:
        """Makes the files that a script saved by itself the result, unless an earlier attempt has left a better one.

        Args:
            place: That of their score in `evaluations`.
            write: Writes their archive.
        """
        evaluation = self.evaluations[place]
        reporter = self._reporter
        is_revision = self._model is not None and self._model[0] == reporter.weights
        if not (is_revision or evaluation.score == reporter.weights_score or reporter.beats_weights(evaluation.score)):
            return
        self._models_saved += 1
        path = f"{checkpoint_stem(self._attempt, evaluation.place + 1, self._models_saved)}.tar"
        with self._store.writing(path) as file:
            write(file)
            saved = SavedFile(path, file.stat().st_size, checksum(file))
        reporter.record_model(saved, evaluation.place, evaluation.score)
        self._model = saved, evaluation

    def finish(self, metrics: Mapping[str, float] | None = None) -> Outcome:
        """Returns the outcome of code that has run to its end.

        Args:
            metrics: What a function has returned. Its score stands, whatever was reported before.
        """
        self._checkpoints.on_end(self._at)
        if metrics is None:
            return Outcome(TrialState.COMPLETED, at=replace(self._at, fraction=1.0))
        self._check_has_objective(metrics)
        returned = metrics[self._settings.objective.metric]
        latest_score = self.evaluations[-1].score if self.evaluations else self._score_at_checkpoint()
        weights, weights_score = self._checkpoints.for_returned(returned, latest_score, self._at)
        if weights is None or is_same_score(returned, weights_score) or not math.isfinite(weights_score or 0):
            weights_score = None
        self._at = replace(self._position(metrics, None), fraction=1.0)
        decision = self._reporter.report(
            metrics, self._at, save_weights=lambda: weights, is_returned=True, weights_score=weights_score
        )
        if decision:
            return decision.outcome(self._at)
        return Outcome(TrialState.COMPLETED, at=self._at)

    def outcome_if_out_of_time(self) -> Outcome | None:
        """Returns the failure of an attempt that has passed `search.trial_timeout`."""
        seconds_left = self._attempt.seconds_left
        if seconds_left is None or time.monotonic() - self._began <= seconds_left:
            return None
        reason = f"it passed its time limit of {self._settings.search.trial_timeout} (search.trial_timeout)"
        return Outcome(TrialState.FAILED, reason, Cause.TIME_LIMIT, at=self._at)

    def _check_resume(self, resume_state: ResumeState) -> Outcome | None:
        """Records why a resume differs or would differ, and ends an attempt that has resumed wrongly."""
        failed = partial(self._reporter.record, Checked, kind=CheckKind.RESUME, outcome=CheckOutcome.FAILED)
        checkpoint = self._attempt.checkpoint
        if "difference" in resume_state and checkpoint and self._attempt.checks_restore:
            failed(of=checkpoint.path, message=resume_state["difference"])
            return INCOMPLETE
        if "obstacle" in resume_state and self._settings.search.verify and not self._has_told_obstacle:
            self._has_told_obstacle = True
            failed(of=None, message=resume_state["obstacle"])
        return None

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

    def _leave_replay(self, metrics: Mapping[str, float], step: float | None) -> Outcome | None:
        """Makes way for a score that is not the one on record, so that no model gets another training's score.

        The code was started again without its checkpoint. It has resumed by itself, or it does not repeat exactly.
        """
        recorded = self._attempt.recorded
        score = _finite(metrics, self._settings.objective.metric)
        next_step = self._step(metrics, step)
        if not self.evaluations and recorded[0].at.steps < next_step and next_step != self._at.steps + 1:
            done = [earlier for earlier in recorded if earlier.at.steps < next_step]
            self._start = done[-1].at
            self._at = self._start
            self._reporter.skip_to(len(done))
        if not self._reporter.is_replaying or score == recorded[self._reporter.evaluations].score:
            return None
        if self.has_checkpoints and self.evaluations:
            return None  # the scores on record stand, with their own checkpoints
        repeated = self.evaluations
        self.start_over("it gave other scores when it was started again")
        self.on_wipe()
        for earlier in repeated:
            if outcome := self.report(earlier.metrics, step=earlier.step, heard_at=earlier.heard_at):
                return outcome
        return None

    def _tell_setup(self) -> None:
        """Tells the planner what a pause costs: the time to the first report, beyond that from one to the next."""
        if len(self.evaluations) != 2 or self._has_told_setup:
            return
        self._has_told_setup = True
        first, second = self.evaluations
        interval = second.heard_at - first.heard_at if first.at.steps else 0
        self._reporter.set_up(max(0, first.heard_at - self._began_at - interval))

    def _score_at_checkpoint(self) -> float | None:
        done = self._attempt.recorded[: int(self._start.epochs)]
        return done[-1].score if done else None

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
