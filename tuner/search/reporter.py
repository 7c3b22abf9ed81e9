"""The rules that apply to each evaluation of a trial, whatever trains it: best so far, replay, plateau and rungs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from tuner.core.decisions import Decision, Outcome
from tuner.core.files import MediaFile, SavedFile, SharedFile
from tuner.core.progress import Progress
from tuner.core.states import TrialState
from tuner.errors import missing_metric
from tuner.record.events import CheckpointSaved, Evaluated, Numbers, RepeatEvent, Restarted
from tuner.search.attempts import Attempt
from tuner.search.messages import CanResume, Claim, Link, SetUp, Trained
from tuner.search.outbox import Outbox
from tuner.search.plateau import PlateauDetector
from tuner.search.schedulers.rungs import rungs_passed
from tuner.spec.settings import Settings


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

    Example:
        >>> decision = reporter.report({"accuracy": 0.9}, at, save_weights=write_weights)
        >>> if decision:
        ...     return decision.outcome(at)
    """

    def __init__(self, attempt: Attempt, settings: Settings, link: Link) -> None:
        self.evaluations = 0
        self.latest_score = math.nan
        self.score = attempt.score
        self.scored_at = attempt.scored_at
        self.weights = attempt.weights
        self.latest_checkpoint = attempt.checkpoint
        self._attempt = attempt
        self._settings = settings
        self._link = link
        self._outbox = Outbox(link)
        self._search = settings.search
        self._objective = settings.objective.primary
        self._plateau = PlateauDetector(settings.plateau) if settings.plateau else None
        self._rung = 0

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
        for score, at in self._attempt.recorded[:evaluations]:
            self.evaluations += 1
            if score is not None:
                self._has_plateaued(score, at)
                self._reaches_new_rung(at)
        self.evaluations = evaluations

    def report(
        self,
        metrics: Mapping[str, float],
        at: Progress,
        *,
        files: Mapping[str, MediaFile] | None = None,
        save_weights: Callable[[], SavedFile | None] = lambda: None,
        checkpoint: SavedFile | None = None,
    ) -> Decision | None:
        """Takes one evaluation.

        Args:
            metrics: Its numbers, the objective among them.
            at: Where training is.
            files: What it gave besides numbers.
            save_weights: Saves the model. It is called only if this evaluation gives the trial its score.
            checkpoint: What the trial could resume from after this evaluation, if that has been saved already.

        Returns:
            The decision that ends the attempt, or None if it continues or has reached its length.
        """
        metric = self._objective.metric
        if self.is_replaying:  # the recorded score stands, since the recorded weights belong to it
            recorded = self._attempt.recorded[self.evaluations].score
            score = math.nan if recorded is None else recorded
        elif metric in metrics:
            score = metrics[metric]
            self._record_evaluation(metrics, at, files or {}, save_weights)
        else:
            raise missing_metric(metric, metrics)
        self.evaluations += 1
        self.latest_score = score

        if not math.isfinite(score):
            return Decision(TrialState.DIVERGED, f"{metric} was {score}")
        if checkpoint:
            self.record(CheckpointSaved, file=checkpoint, at=at)
        if at.is_complete:
            return None
        if self._has_plateaued(score, at):
            return Decision(TrialState.PLATEAUED, f"{metric} stopped changing")
        if self._should_ask(score, at):
            self.wait_for_save()
            self._link.ask()
        return self.decision

    def record(self, kind: type[RepeatEvent], /, **fields: Any) -> None:
        """Records an event of this attempt, such as `record(CheckpointSaved, file=file, at=at)`."""
        attempt = self._attempt
        self._outbox.send(kind(trial=attempt.number, repeat=attempt.repeat, restarts=attempt.restarts, **fields))

    def start_over(self, reason: str) -> tuple[Attempt, Reporter]:
        """Wipes the repeat's scores while it trains on, and returns the attempt and the reporter for its new ones."""
        self.record(Restarted, reason=reason, seed=self._attempt.seed, is_rescored=True)
        restarts = self._attempt.restarts + 1
        attempt = replace(self._attempt, restarts=restarts, recorded=(), score=None, scored_at=None, weights=None)
        return attempt, Reporter(attempt, self._settings, self._link)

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
        file = self._outbox.release()
        if file and self.weights and self.weights.path == file.path:
            self.weights = file
        elif file:
            self.latest_checkpoint = file

    def set_up(self, seconds: float) -> None:
        """Notes that training can begin, after this much preparation."""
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
        files: Mapping[str, MediaFile],
        save_weights: Callable[[], SavedFile | None],
    ) -> None:
        numbers = as_recorded(metrics)
        score = numbers[self._objective.metric]
        weights = None
        if score is not None and self._objective.replaces(score, self.score):
            weights = save_weights()
            self.score = score
            self.scored_at = at
            self.weights = weights
        self.record(Evaluated, score=score, metrics=numbers, files=dict(files), at=at, weights=weights)

    def _has_plateaued(self, score: float, at: Progress) -> bool:
        return self._plateau is not None and self._plateau.ends_trial(score, at)

    def _reaches_new_rung(self, at: Progress) -> bool:
        rung = rungs_passed(self._search, self.evaluations, at)
        is_new = rung > self._rung
        self._rung = max(rung, self._rung)
        return is_new

    def _should_ask(self, score: float, at: Progress) -> bool:
        """Returns whether the planner may have something to say now. Otherwise, training goes right on."""
        is_on_new_rung = self._reaches_new_rung(at)
        if self.is_replaying:
            return False
        target = self._search.target
        is_on_target = target is not None and self._objective.reaches(score, target)
        return is_on_new_rung or is_on_target or self._search.budget is not None
