"""The rules that apply to each evaluation of a trial, whatever trains it: best so far, replay, plateau and rungs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from tuner.core.decisions import Decision, Outcome
from tuner.core.files import MediaFile, SavedFile, SharedFile
from tuner.core.objective import RunningScore
from tuner.core.progress import Progress
from tuner.core.states import Cause, Phase, TrialState
from tuner.core.usage import Activity, UsageMeter
from tuner.errors import missing_metric
from tuner.methods.curves import has_stalled
from tuner.methods.plateau import ASSUMED_REPORTS, PlateauDetector
from tuner.methods.schedulers.rungs import rungs_passed
from tuner.planning.attempts import Attempt
from tuner.planning.messages import Answer, CanResume, Claim, Flat, Link, Message, Question, SetUp, Trained
from tuner.record.events import CheckpointSaved, Evaluated, ModelSaved, Numbers, RepeatEvent, Restarted
from tuner.record.lengths import MAX_ESTIMATED_FRACTION
from tuner.runners.outbox import Outbox
from tuner.spec.settings.blocks import Settings

FLAT_SPACING = 1.02  # a long flat curve is looked at again each time that it has grown by this factor
INTERRUPTED = Outcome(TrialState.PAUSED, "interrupted", Cause.INTERRUPTED)
INCOMPLETE = Outcome(TrialState.PAUSED, "its checkpoint is incomplete", Cause.INCOMPLETE_CHECKPOINT)


def as_recorded(metrics: Mapping[str, float]) -> Numbers:
    """Returns the metrics with None for each that is not finite, which JSON cannot hold."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


class Reporter:
    """Takes the results of one attempt, tells the planner of them, and says when the attempt has to end.

    Real and simulated trials share it, so a benchmark cannot drift from a real run. It needs no checkpoint of its
    own, since `skip_to` rebuilds it from the scores on record.

    Args:
        attempt: What is being trained.
        settings: The search file's settings.
        link: The line to the planner.
        usage: Measures the attempt. Its runner says what it is doing.

    Example:
        >>> decision = reporter.report({"accuracy": 0.9}, at, save_weights=write_weights)
        >>> if decision:
        ...     return decision.outcome(at)
    """

    def __init__(self, attempt: Attempt, settings: Settings, link: Link, usage: UsageMeter | None = None) -> None:
        self.usage = usage or UsageMeter()
        self.counts_to_an_end = False  # the code prints how far it has to go, as in `epoch 3/400`
        self.on_checkpoint: Callable[[], None] = lambda: None  # is called before a checkpoint goes on record
        self._settings = settings
        self._link = link
        self._outbox = Outbox(link)
        self._search = settings.search
        self._objective = settings.objective.primary
        self._begin(attempt)

    def _begin(self, attempt: Attempt) -> None:
        settings = self._settings
        self.evaluations = 0
        self.latest_score = math.nan
        self.scored_at = attempt.scored_at
        self.weights_score = attempt.score
        self.weights = attempt.weights
        self.latest_checkpoint = attempt.checkpoint
        self._attempt = attempt
        self._plateau = PlateauDetector(settings.plateau) if settings.plateau and not attempt.runs_to_its_end else None
        self._rung = 0
        self._owes_a_question = False
        self._running = RunningScore()
        self._running.inherit(self._objective, (recorded.score for recorded in attempt.recorded[: attempt.inherited]))
        for recorded in attempt.recorded[attempt.inherited :]:  # a fork earns its own score
            self._running.add(self._objective, recorded.score, recorded.at, is_returned=recorded.is_returned)
        self._curve: list[float] = []  # the finite scores, signed so that higher is better
        self._trained = 0  # the evaluations, less those that came first at step 0
        self._flat_at = 0  # the evaluation at which a flat curve was last looked at

    @property
    def score(self) -> float | None:
        """The repeat's score so far."""
        return self._running.score

    @property
    def decision(self) -> Decision | None:
        """The planner's order to end the attempt, which can come at any time."""
        return self._link.decision

    @property
    def is_replaying(self) -> bool:
        """Whether the next evaluation is already on record, because the checkpoint was older than it."""
        return self.evaluations < len(self._attempt.recorded)

    def skip_to(self, evaluations: int) -> None:
        """Catches up with a checkpoint that was saved after this many evaluations."""
        for score, at, _ in self._attempt.recorded[:evaluations]:
            self._count(at)
            if score is not None:
                self._is_flat(score, at)
                self._reaches_new_rung(at)
        self.evaluations = evaluations

    def report(
        self,
        metrics: Mapping[str, float],
        at: Progress,
        *,
        files: Mapping[str, MediaFile] | None = None,
        save_weights: Callable[[], SavedFile | None] | None = None,
        checkpoint: SavedFile | None = None,
        is_returned: bool = False,
        weights_score: float | None = None,
        rate: float | None = None,
        phase: Phase | None = None,
        asks_later: bool = False,
    ) -> Decision | None:
        """Takes one evaluation.

        Args:
            metrics: Its numbers, the objective among them.
            at: Where training is.
            files: What it gave besides numbers.
            save_weights: Saves the model, if there is one. It is called only if that is to be the trial's result.
            checkpoint: What the trial could resume from after this evaluation, if that has been saved already.
            is_returned: Whether it is a function's result, which stands as the score whatever came before.
            weights_score: What the weights of a returned score earned in their own report, if that differs.
            rate: The learning rate, if that is known.
            phase: Where the schedule stands, if that is known.
            asks_later: Whether the trial can be paused only a little later, at which point `ask` has to be called.

        Returns:
            The decision that ends the attempt, or None if it continues or has reached its length.
        """
        metric = self._objective.metric
        recorded = self._attempt.recorded[self.evaluations] if self.is_replaying else None
        if recorded and recorded.is_returned == is_returned:  # that score stands, since the weights belong to it
            score = math.nan if recorded.score is None else recorded.score
        elif metric in metrics:
            score = metrics[metric]
            fields = {"files": dict(files or {}), "is_returned": is_returned, "rate": rate, "phase": phase}
            self._record_evaluation(metrics, at, save_weights, fields | {"weights_score": weights_score})
        else:
            raise missing_metric(metric, metrics)
        self._count(at)
        self.latest_score = score

        is_finite = math.isfinite(score)
        if not is_finite and (is_returned or self._settings.objective.on_nan == "diverge"):
            return Decision(TrialState.DIVERGED, f"{metric} was {score}")
        if checkpoint:
            self.record(CheckpointSaved, file=checkpoint, at=at)
        if at.is_complete:
            return None
        is_flat = is_finite and self._is_flat(score, at)
        if is_flat and (not self._attempt.has_default_plateau or self._would_never_end(at)):
            return Decision(TrialState.PLATEAUED, f"{metric} stopped changing")
        if is_flat and not self.is_replaying:
            self.wait_for_save()
            self._link.send(Flat())
        self._owes_a_question = self._should_ask(score, at, is_flat=is_flat)
        return None if asks_later else self.ask()

    def ask(self) -> Decision | None:
        """Returns the decision that ends the attempt after its latest evaluation, if there is one."""
        if self._owes_a_question:
            self._owes_a_question = False
            self.wait_for_save()
            self._link.ask()
        return self.decision

    def record(self, kind: type[RepeatEvent], /, **fields: Any) -> None:
        """Records an event of this attempt, such as `record(CheckpointSaved, file=file, at=at)`."""
        if kind is CheckpointSaved:
            self.on_checkpoint()
        attempt = self._attempt
        self._outbox.send(kind(trial=attempt.number, repeat=attempt.repeat, restarts=attempt.restarts, **fields))

    def send(self, message: Message) -> None:
        """Tells the planner of something that concerns more than this attempt."""
        self._outbox.send(message)

    def query(self, question: Question) -> Answer | None:
        """Returns the planner's answer, or None if that needs more time or has set `decision` instead."""
        self.wait_for_save()
        return self._link.query(question)

    def start_over(self, reason: str) -> Attempt:
        """Wipes the repeat's scores while it trains on, and returns the attempt that its new ones belong to."""
        self.record(Restarted, reason=reason, seed=self._attempt.seed, is_rescored=True)
        restarts = self._attempt.restarts + 1
        attempt = replace(self._attempt, restarts=restarts, recorded=(), score=None, scored_at=None, weights=None)
        self._begin(replace(attempt, checkpoint=None, inherited=0))
        return self._attempt

    def record_model(self, file: SavedFile, evaluation: int, score: float) -> None:
        """Makes the files that a script has saved, and the evaluation of this index, the repeat's result."""
        self.weights = file
        self.weights_score = score
        self.record(ModelSaved, file=file, evaluation=evaluation)

    def await_decision(self) -> Decision | None:
        """Returns the planner's order as of now, since `decision` may be a second behind."""
        self.wait_for_save()
        for _ in range(2):  # the driver looks for signals only after it has answered
            self._link.ask()
        return self.decision

    def advance(self, at: Progress) -> None:
        """Notes how far training has come between two evaluations."""
        self._link.at = at
        if self._outbox.has_save_ended:
            self.wait_for_save()

    def claim(self, files: frozenset[SharedFile]) -> None:
        """Returns once the driver knows that it must not delete these shared files."""
        self.wait_for_save()
        self._link.send(Claim(files))

    def hold_until(self, save: Future[SavedFile]) -> None:
        """Holds back all events until this save has ended. Those that name its file get its size and checksum then."""
        self._outbox.hold_until(save)

    def wait_for_save(self) -> None:
        """Returns once no event is held back. Raises the error of a save that has failed."""
        with self.usage.during(Activity.SAVING):
            file = self._outbox.release()
        if file and self.weights and self.weights.path == file.path:
            self.weights = file
        elif file:
            self.latest_checkpoint = file

    def set_up(self, seconds: float) -> None:
        """Notes that training can begin, after this much preparation."""
        self.usage.attribute(seconds, Activity.SETUP)
        self._link.send(SetUp(seconds))

    def can_resume(self) -> None:
        """Notes that code with its own loop reads its checkpoints."""
        self._link.send(CanResume())

    def trained(self, outcome: Outcome, *, wait: bool) -> None:
        """Fixes how training ended, so that a crash in what follows cannot undo it once the planner knows."""
        self.wait_for_save()
        self._link.send(Trained(outcome))
        if wait:
            self._link.ask()

    def _record_evaluation(
        self,
        metrics: Mapping[str, float],
        at: Progress,
        save_weights: Callable[[], SavedFile | None] | None,
        fields: dict[str, Any],
    ) -> None:
        numbers = as_recorded(metrics)
        score = numbers[self._objective.metric]
        weights = None
        leads = self._running.add(self._objective, score, at, is_returned=fields["is_returned"])
        if save_weights and (leads or self.beats_weights(score)):
            with self.usage.during(Activity.SAVING):
                weights = save_weights()
        if weights or (leads and not self.weights):
            self.scored_at = at
            self.weights = weights
            self.weights_score = score
        is_unsaved = leads and self.weights is not None and weights is None
        fields["infinite"] = {name: 1 if value > 0 else -1 for name, value in metrics.items() if math.isinf(value)}
        self.record(Evaluated, score=score, metrics=numbers, at=at, weights=weights, is_unsaved=is_unsaved, **fields)

    def beats_weights(self, score: float | None) -> bool:
        """Returns whether a later model with this score is to replace the one that the trial has."""
        if score is None:
            return False
        if self.weights is None or self.weights_score is None or self._objective.use != "best":
            return True
        return self._objective.is_better(score, than=self.weights_score)

    def _count(self, at: Progress) -> None:
        self.evaluations += 1
        if at.steps or self._trained:
            self._trained += 1

    def _is_flat(self, score: float, at: Progress) -> bool:
        """Takes the next finite score, and returns whether the EWMA rule calls it a plateau."""
        if self._plateau is None:
            return False
        attempt = self._attempt
        if not attempt.has_default_plateau:
            if at.is_open_ended:
                at = replace(at, fraction=at.epochs / (attempt.expected_reports or ASSUMED_REPORTS))
            return self._plateau.ends_trial(score, at)
        self._curve.append(self._objective.signed(score))
        if self._has_no_known_end(at):  # so there is no share of the length to wait for
            at = replace(at, fraction=1.0)
        if not self._plateau.ends_trial(score, at) or self.evaluations < FLAT_SPACING * self._flat_at:
            return False
        self._flat_at = self.evaluations
        return True

    def _has_no_known_end(self, at: Progress) -> bool:
        length = self._attempt.length
        return at.is_open_ended and (not length or not length.has_an_end or at.fraction >= MAX_ESTIMATED_FRACTION)

    def _would_never_end(self, at: Progress) -> bool:
        return not self.counts_to_an_end and self._has_no_known_end(at) and has_stalled(self._curve)

    def _reaches_new_rung(self, at: Progress) -> bool:
        rung = rungs_passed(self._search, self._trained, at, self._attempt.first_share, self._objective.window)
        is_new = rung > self._rung
        self._rung = max(rung, self._rung)
        return is_new

    def _should_ask(self, score: float, at: Progress, *, is_flat: bool) -> bool:
        """Returns whether the planner may have something to say now. Otherwise, training goes right on."""
        is_on_new_rung = math.isfinite(score) and self._reaches_new_rung(at)
        if self.is_replaying:
            return False
        target = self._search.target
        is_on_target = target is not None and self.score is not None and self._objective.reaches(self.score, target)
        always_asks = self._attempt.asks_at_every_result or self._search.budget is not None
        return always_asks or is_on_new_rung or is_on_target or is_flat
