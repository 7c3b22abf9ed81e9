"""The safety net's part in one attempt."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tuner.core.decisions import COMPLETED, Outcome
from tuner.core.files import SavedFile
from tuner.core.states import CheckKind
from tuner.planning.attempts import Attempt
from tuner.record.events import Checked
from tuner.runners.reporter import Reporter
from tuner.runners.task.artifacts import TrialArtifacts
from tuner.runners.task.context import TaskContext
from tuner.runners.task.verification.findings import Finding, Fingerprint, SavedAttributes, loss_of, take_fingerprint
from tuner.runners.task.verification.resume import check_resume, files_put_back, probe
from tuner.runners.task.verification.winner import check_winner
from tuner.training.task import Task
from tuner.training.trainer import Trainer


class AttemptChecks:
    """Fingerprints what an attempt saves, runs the checks that it is asked for, and records their results.

    Args:
        context: What all attempts on this worker share.
        attempt: What is being trained or checked.
        reporter: Takes the results.
        artifacts: The trial's files.
    """

    def __init__(self, context: TaskContext, attempt: Attempt, reporter: Reporter, artifacts: TrialArtifacts) -> None:
        self._context = context
        self._ranks = context.ranks
        self._attempt = attempt
        self._reporter = reporter
        self._artifacts = artifacts
        self._after_setup: Fingerprint | None = None
        self._unsaved: list[str] = []  # what the checkpoint that this attempt resumed from could not hold

    def note_setup(self, task: Task) -> None:
        """Notes the values that `setup` has made, unless the safety net is off."""
        if self._context.settings.search.verify:
            self._after_setup = take_fingerprint(task)

    def with_fingerprint(self, state: dict[str, Any], task: Task) -> dict[str, Any]:
        """Returns a state that is about to be saved, with what a later check compares it to."""
        if self._after_setup is None:
            return state
        return {**state, "attributes": vars(self._attributes(task))}

    def has_lost_state(self, trainer: Trainer, checkpoint: SavedFile, saved: dict[str, Any]) -> bool:
        """Returns whether a restored task has lost its place in an iterator, and reports it."""
        if not self._attempt.checks_restore:
            return False
        made_again = trainer.components.registry.late_names()  # by `start_epoch`
        self._unsaved = [f"self.{name}" for name in saved["unsaved"] if name not in made_again]
        if not saved["iterators"]:
            return False
        if trainer.components.training_state.epoch_hook.is_overridden() and not saved["ranks"][0]["feed"]["is_open"]:
            return False  # `start_epoch` comes next, which is where iterators are made
        lost = [f"self.{name}" for name in saved["iterators"]]
        self._record(CheckKind.RESUME, checkpoint, loss_of(lost, "A resumed trial loses its place in an iterator."))
        return True

    def explains(self, error: BaseException) -> bool:
        """Returns whether a resumed task may have stumbled over what its checkpoint could not hold, and reports it."""
        checkpoint = self._attempt.checkpoint
        is_about_a_gap = isinstance(error, AttributeError | LookupError | TypeError)
        if not (checkpoint and self._unsaved and is_about_a_gap) or self._ranks.size > 1:
            return False
        symptom = f"A resumed trial raises {type(error).__name__}: {str(error)[:200].rstrip('.')}."
        self._record(CheckKind.RESUME, checkpoint, loss_of(self._unsaved, symptom))
        return True

    @contextmanager
    def checking_resume(self, trainer: Trainer, checkpoint: SavedFile) -> Iterator[Trainer]:
        """Resumes from the checkpoint twice, off the record: with the trainer as it is, and then with a fresh one.

        The block is given the fresh one before that is set up. It has to drop its own references to the original,
        so that the two models need not fit into memory together.
        """
        attributes = self._attributes(trainer.task)
        folder = self._artifacts.folder_in_use if self._ranks.rank == 0 else None
        with files_put_back(folder):
            original = probe(trainer)
            trainer.close()
            trainer = self._context.trainer_for(self._attempt, self._artifacts)
            yield trainer
            finding = check_resume(
                original, attributes, trainer, lambda: trainer.load_state_dict(self._artifacts.read_weights(checkpoint))
            )
        self._record(CheckKind.RESUME, checkpoint, finding)

    def check_winner(self) -> Outcome:
        """Loads the attempt's weights in a fresh process, and compares their score with the recorded one."""
        reporter = self._reporter
        if self._ranks.rank != 0:
            return COMPLETED
        location = self._context.store.location
        finding = check_winner(location, self._attempt, self._context.device, lambda: reporter.decision is not None)
        if finding and reporter.weights:
            self._record(CheckKind.WINNER, reporter.weights, finding)
        if reporter.decision:
            return reporter.decision.outcome()
        return COMPLETED

    def _attributes(self, task: Task) -> SavedAttributes:
        assert self._after_setup is not None
        return SavedAttributes.of(take_fingerprint(task), self._after_setup)

    def _record(self, kind: CheckKind, file: SavedFile, finding: Finding) -> None:
        self._reporter.record(Checked, kind=kind, of=file.path, **vars(finding))
