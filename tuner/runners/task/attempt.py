"""One attempt at a `Task`, which joins a trainer to the reporter and to the run's files."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tuner.core.decisions import COMPLETED, Decision, Outcome
from tuner.core.files import MediaFile, SavedFile
from tuner.core.progress import Progress
from tuner.core.states import AttemptKind, Cause, Phase, TrialState
from tuner.core.usage import Activity
from tuner.errors import DamagedFile
from tuner.planning.attempts import Attempt
from tuner.record.events import (
    CheckpointSaved,
    EvaluatedBefore,
    FinalEvaluated,
    KeysProbed,
    Logged,
    ModelBuilt,
    SnapshotSaved,
)
from tuner.runners.failures import outcome_of
from tuner.runners.reporter import INCOMPLETE, Reporter, as_recorded
from tuner.runners.resume.forks import Retuning
from tuner.runners.resume.probe import Probe
from tuner.runners.task.artifacts import TrialArtifacts
from tuner.runners.task.context import TaskContext
from tuner.runners.task.forks import Setups, sighting_of, take_over
from tuner.runners.task.saving import StateSaver
from tuner.runners.task.verification.checks import AttemptChecks
from tuner.training.counters import Requests
from tuner.training.devices import describe
from tuner.training.evaluation.media import as_number, save_media
from tuner.training.interfaces import LogEntry, Metrics, TrainerCallback
from tuner.training.ranks import Ranks

CHECKPOINT_SECONDS = 60.0
CHECKPOINT_COST = 0.05  # of the time, at most, by default
BRIEF_SECONDS = 0.5


class SharedClock:
    """Rank 0's clock and rank 0's orders, so that all ranks take the same turns.

    Args:
        reporter: Has the planner's decision, on rank 0 alone.
        ranks: The trial's ranks.
    """

    def __init__(self, reporter: Reporter, ranks: Ranks) -> None:
        self.began = time.monotonic()
        self.elapsed = 0.0  # seconds since the attempt began, at the last `synchronize`
        self.decision: Decision | None = None  # the planner's, likewise
        self._reporter = reporter
        self._ranks = ranks

    def synchronize(self, requests: Requests, step_seconds: float = 0.0) -> float:
        """Updates `elapsed` and `decision`, and passes any rank's `trial.stop` on to all. Every rank has to call this.

        Returns:
            The `step_seconds` of rank 0.
        """
        self.decision = self._reporter.decision
        self.elapsed = time.monotonic() - self.began
        if self._ranks.size == 1:
            return step_seconds
        is_first = self._ranks.rank == 0
        has_news = bool(self.decision or requests.stop_reason)
        step_seconds, self.elapsed, news = self._ranks.sums(step_seconds * is_first, self.elapsed * is_first, has_news)
        if news:
            decisions, reasons = zip(*self._ranks.gather((self.decision, requests.stop_reason)), strict=True)
            self.decision = decisions[0]
            requests.stop_reason = next(filter(None, reasons), None)
        return step_seconds


class TaskAttempt(TrainerCallback):
    """Trains a task until it ends or is paused, and reports all that happens.

    Args:
        context: What all attempts on this worker share.
        attempt: What to train.
        reporter: Takes the results.
        is_debugging: Whether an error in the final evaluation is raised, where it would otherwise be recorded.
    """

    def __init__(
        self, context: TaskContext, attempt: Attempt, reporter: Reporter, *, is_debugging: bool = False
    ) -> None:
        self._clock = SharedClock(reporter, context.ranks)
        self.artifacts = TrialArtifacts(context.store, attempt)
        self._setups = Setups(context, self.artifacts)
        self._parents_setup = None
        if attempt.forked_from and attempt.kind is AttemptKind.TRAIN:  # first, since making a trainer seeds its setup
            self._parents_setup = self._setups.set_up(attempt.with_values(attempt.forked_from))
        self.trainer = context.trainer_for(attempt, self.artifacts, callback=self, usage=reporter.usage)
        self._checks = AttemptChecks(context, attempt, reporter, self.artifacts)
        self._saver = StateSaver(context, attempt, reporter)
        self._attempt = attempt
        self._loop = attempt.loop
        self._settings = context.settings
        self._ranks = context.ranks
        self._reporter = reporter
        self._is_debugging = is_debugging
        self._plateaued: Outcome | None = None
        self._weights_step: float | None = None  # at which this attempt has last saved its best weights
        self._saved_step: float = 0
        self._saved_elapsed = 0.0
        self._save_seconds = 0.0
        self._saved_generation = 0

    def run(self) -> Outcome:
        """Does what the attempt's kind asks for."""
        if self._attempt.kind is AttemptKind.CHECK:
            return self._checks.check_winner()
        if self._attempt.kind is AttemptKind.PROBE:
            self.artifacts.is_read_only = True
            self._reporter.record(KeysProbed, **Probe(self._attempt, self._setups).findings())
            return COMPLETED
        is_final = self._attempt.kind is AttemptKind.FINAL
        try:
            self.trainer.set_up(will_load=is_final or self._attempt.checkpoint is not None)
            if is_final:
                self._final_evaluation()
                return COMPLETED
            return self._start() or self._finish(self._train())
        except (Exception, SystemExit) as error:
            if isinstance(error, DamagedFile):
                self._saver.distrust_shared_files()
            self._reporter.wait_for_save()  # what the trial had achieved before the error still counts
            if self._checks.explains(error):
                return INCOMPLETE
            raise
        finally:
            self._saver.close()
            self.trainer.close()

    def on_step_timed(self, seconds: float) -> float:
        return self._synchronize(seconds)

    def on_step(self, at: Progress) -> None:
        self._reporter.advance(at)

    def on_log(self, entry: LogEntry) -> None:
        _, files = self._save_media(entry.media, f"step{entry.at.steps}")
        self._reporter.record(Logged, at=entry.at, metrics=entry.numbers, files=files, histograms=entry.histograms)

    def on_snapshot(self, number: int) -> None:
        if number > len(self.artifacts.snapshots):  # or else it was saved before the checkpoint's replay
            file = self._write_weights("snapshot", wait=True)  # any rank may read it at once
            self.artifacts.snapshots.append(file)
            self._reporter.record(SnapshotSaved, file=file)

    def on_evaluation(self, metrics: Metrics, score: float, at: Progress) -> float:
        reporter = self._reporter
        if reporter.is_replaying:
            metrics = {}
        numbers, files = self._save_media(metrics, f"step{at.steps}")
        numbers[self._settings.objective.metric] = score
        optimization = self.trainer.components.optimization
        decision = reporter.report(
            numbers,
            at,
            files=files,
            save_weights=self._write_best_weights,
            rate=optimization.rate(),
            phase=optimization.phase(),
        )
        if decision and decision.state is TrialState.PLATEAUED:
            self._plateaued = decision.outcome()
        self._synchronize()  # the planner's decisions reach rank 0 alone
        return reporter.latest_score

    def should_interrupt(self, before: Progress, at: Progress) -> bool:
        has_to_end = self._clock.decision is not None or self._is_out_of_time() or self._ends_a_stage(at)
        return has_to_end or self._is_checkpoint_due(before, at)

    def _start(self) -> Outcome | None:
        """Restores or introduces the trial. Returns an outcome if it cannot train."""
        trainer = self.trainer
        self._checks.note_setup(trainer.task)
        if checkpoint := self._attempt.checkpoint:
            # A resume may run `start_epoch` between two loads, and that could change the task's frozen weights.
            runs_hook = trainer.components.training_state.epoch_hook.is_overridden()
            saved = self.artifacts.read_weights(checkpoint, into=None if runs_hook else trainer.components.registry)
            if self._parents_setup:
                take_over(trainer, saved, Retuning(self._attempt, self._parents_setup, sighting_of(trainer)))
            else:
                trainer.load_state_dict(saved)
            if self._checks.has_lost_state(trainer, checkpoint, saved):
                return INCOMPLETE
            self._reporter.skip_to(trainer.components.counters.evaluations)
            self._saved_step = trainer.progress.steps
            self._saved_generation = self._generation()
        else:
            parameters = trainer.components.registry.parameters().values()
            trainable = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
            warm_starts = trainer.components.warm_starter.reports
            device = describe(trainer.device)
            optimization = trainer.components.optimization
            # A declared warm-up may be over by the first evaluation, which the rates alone would not show.
            rate = None if optimization.phase() is Phase.WARMUP else optimization.rate()
            self._reporter.record(ModelBuilt, parameters=trainable, warm_starts=warm_starts, device=device, rate=rate)
        self._saver.note_frozen(trainer)
        self._reporter.set_up(time.monotonic() - self._clock.began)
        if self._loop.evaluate_first and not checkpoint:
            results = trainer.evaluate()
            if not self._attempt.has_before:
                numbers, files = self._save_media(results, "before")
                self._reporter.record(EvaluatedBefore, metrics=as_recorded(numbers), files=files, at=trainer.progress)
        return None

    def _train(self) -> Outcome:
        trainer = self.trainer
        self._synchronize()
        while not trainer.is_finished:
            if self._clock.decision:
                return self._clock.decision.outcome()
            before = trainer.progress
            trainer.train_until_evaluation()
            if self._plateaued:
                return self._plateaued
            if trainer.is_finished:
                break
            if self._is_out_of_time():
                reason = f"it passed its time limit of {self._settings.search.trial_timeout} (search.trial_timeout)"
                return Outcome(TrialState.FAILED, reason, Cause.TIME_LIMIT)
            if self._ends_a_stage(trainer.progress):
                return Outcome(TrialState.PAUSED)
            may_be_forked = self._generation() > self._saved_generation
            if not self._clock.decision and (may_be_forked or self._is_checkpoint_due(before, trainer.progress)):
                self._checkpoint()
        if trainer.divergence:
            return Outcome(TrialState.DIVERGED, trainer.divergence)
        if trainer.stop_reason:
            return Outcome(TrialState.COMPLETED, trainer.stop_reason, Cause.STOPPED)
        return COMPLETED

    def _finish(self, outcome: Outcome) -> Outcome:
        outcome = replace(outcome, at=self.trainer.progress)
        self._reporter.wait_for_save()
        if outcome.state is TrialState.PAUSED:
            self._checkpoint(wait=True)
        self._saver.close()
        self._publish()
        if outcome.state is TrialState.PAUSED:
            if self._clock.decision and self._clock.decision.checks_resume:
                self._check_resume(outcome)
        elif not outcome.state.has_crashed and self._loop.final == "all" and self._ranks.size == 1:
            # Waiting for the planner takes milliseconds, which only the briefest trials would notice.
            is_brief = self._clock.elapsed <= BRIEF_SECONDS
            may_crash = self._attempt.follows_crash or self._attempt.seconds_left is not None
            self._reporter.trained(outcome, wait=may_crash or not is_brief)
            self._final_evaluation()
        return outcome

    def _check_resume(self, outcome: Outcome) -> None:
        self._reporter.trained(outcome, wait=True)
        checkpoint = self._ranks.from_first(lambda: self._reporter.latest_checkpoint)
        assert checkpoint
        with self._checks.checking_resume(self.trainer, checkpoint) as fresh:
            self.trainer = fresh  # which lets go of the original's memory

    def _final_evaluation(self) -> None:
        reporter = self._reporter
        if reporter.weights is None:
            return
        try:
            if self._weights_step != self.trainer.progress.steps:  # or else the task still is that model
                saved = self.artifacts.read_weights(reporter.weights, into=self.trainer.components.registry)
                self.trainer.load_weights(saved, reporter.scored_at)
            self.trainer.components.trial.is_final = True
            numbers, files = self._save_media(self.trainer.evaluate(), "final")
            reporter.record(FinalEvaluated, metrics=as_recorded(numbers), files=files)
        except Exception as error:
            outcome = outcome_of(error)
            # With several ranks the others may be waiting for this one, so the whole group has to stop. That is
            # why their final evaluation is an attempt of its own, whose failure leaves the trial's score alone.
            if self._is_debugging or self._ranks.size > 1 or outcome.cause in (Cause.STORAGE, Cause.TRANSIENT):
                raise
            reporter.record(FinalEvaluated, metrics=None, error=outcome.reason, traceback=outcome.traceback)
        self._publish()

    def _synchronize(self, step_seconds: float = 0.0) -> float:
        return self._clock.synchronize(self.trainer.components.requests, step_seconds)

    def _is_out_of_time(self) -> bool:
        return self._attempt.seconds_left is not None and self._clock.elapsed > self._attempt.seconds_left

    def _ends_a_stage(self, at: Progress) -> bool:
        return self._attempt.pauses_at is not None and at.steps >= self._attempt.pauses_at.steps

    def _generation(self) -> int:
        """Returns how many generations of population-based training the trial has finished."""
        search = self._settings.search
        if search.method != "pbt":
            return 0
        return search.generation(self.trainer.progress, self.trainer.components.counters.evaluations)

    def _is_checkpoint_due(self, before: Progress, at: Progress) -> bool:
        if self._loop.checkpoint_every:
            return self._loop.checkpoint_every.is_crossed(before, at)
        interval = max(CHECKPOINT_SECONDS, self._save_seconds / CHECKPOINT_COST)
        return self._clock.elapsed - self._saved_elapsed > interval

    def _checkpoint(self, *, wait: bool = False) -> None:
        at = self.trainer.progress
        if at.steps == self._saved_step:
            return
        began = self._clock.elapsed
        with self._reporter.usage.during(Activity.SAVING):
            state = self.trainer.state_dict()  # every rank takes part, since it holds the random state of each
            if self._ranks.rank == 0:
                state = self._checks.with_fingerprint(state, self.trainer.task)
                file = self._saver.save("checkpoint", int(at.steps), state, wait=wait)
                self.artifacts.publish()
                self._reporter.latest_checkpoint = file
                self._reporter.record(CheckpointSaved, file=file, at=at)
        self._synchronize()
        self._saved_step = at.steps
        self._saved_generation = self._generation()
        self._saved_elapsed = self._clock.elapsed
        self._save_seconds = self._clock.elapsed - began

    def _write_best_weights(self) -> SavedFile:
        self._weights_step = self.trainer.progress.steps
        return self._write_weights("weights")

    def _write_weights(self, kind: str, *, wait: bool = False) -> SavedFile:
        def write() -> SavedFile:
            weights = self._checks.with_fingerprint(self.trainer.weights(), self.trainer.task)
            return self._saver.save(kind, self.trainer.components.counters.steps, weights, wait=wait)

        return self._ranks.from_first(write)

    def _save_media(self, results: Mapping[str, Any], moment: str) -> tuple[dict[str, float], dict[str, MediaFile]]:
        """Returns the numbers among the results, and the files in which it has saved the rest."""
        if self._settings.repeats.count > 1:
            moment = f"repeat{self._attempt.repeat}-{moment}"
        numbers = {}
        files = {}
        for name, value in results.items():
            if (number := as_number(value)) is not None:
                numbers[name] = number
            elif self._ranks.rank == 0:
                kind, file = save_media(name, value, self.artifacts.folder, moment)
                files[name] = MediaFile(kind, self.artifacts.path_of(file))
        if files:
            self.artifacts.publish()
        return numbers, files

    def _publish(self) -> None:
        if self._ranks.rank == 0:
            self.artifacts.publish()
