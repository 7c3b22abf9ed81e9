"""Which of the checkpoints that an attempt reports are stored: those that it may resume from, or that are its model."""

from __future__ import annotations

import math
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tuner.core.files import SavedFile
from tuner.core.objective import Objective
from tuner.core.progress import Progress
from tuner.errors import TunerError
from tuner.planning.attempts import Attempt
from tuner.record.events import CheckpointSaved
from tuner.runners.base import WorkerContext
from tuner.runners.reporter import Reporter
from tuner.runners.reports.checkpoints import store_checkpoint, unpack_checkpoint
from tuner.runners.resume.state import ResumeState, is_exact, store_resume_state, unpack_resume_state
from tuner.secrets.saved_files import fill_in

MAX_BYTES = 1_000_000_000


def is_same_score(one: float, other: float | None) -> bool:
    """Returns whether two scores differ by no more than a second evaluation of one model may."""
    return other is not None and math.isclose(one, other, rel_tol=1e-6)


def _size(source: Path) -> int:
    return sum(file.stat().st_size for file in (source, *source.rglob("*")) if file.is_file())


def is_too_large(source: Path) -> bool:
    """Returns whether a checkpoint is too large for a spare copy at every report."""
    return _size(source) > MAX_BYTES / 10


@dataclass(frozen=True)
class Spare:
    """The copy of a checkpoint, and the score of its report."""

    score: float
    path: Path
    size: int


class SpareCheckpoints:
    """Local copies of the best checkpoints that there is room for, in case a function returns the score of one."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._spares: list[Spare] = []
        self._folder = tempfile.TemporaryDirectory(prefix="tuner-spares-", ignore_cleanup_errors=True)

    def add(self, score: float, source: Path) -> None:
        """Copies a checkpoint, unless it is too large."""
        with suppress(OSError):  # there is no room, or it holds a pipe
            size = _size(source)
            if not math.isfinite(score) or is_too_large(source):
                return
            while self._spares and size + sum(spare.size for spare in self._spares) > MAX_BYTES:
                worst = min(self._spares, key=lambda spare: self._objective.signed(spare.score))
                self._spares.remove(worst)
                shutil.rmtree(worst.path.parent)
            path = Path(tempfile.mkdtemp(dir=self._folder.name), source.name)
            if source.is_dir():
                shutil.copytree(source, path, ignore_dangling_symlinks=True)
            else:
                shutil.copy2(source, path)
            self._spares.append(Spare(score, path, size))

    def with_score(self, score: float) -> Spare | None:
        """Returns the latest checkpoint that has this score."""
        return next((spare for spare in reversed(self._spares) if is_same_score(score, spare.score)), None)

    def better_than(self, score: float | None) -> Spare | None:
        """Returns the best checkpoint, if it beats this score."""
        best = max(self._spares, key=lambda spare: self._objective.signed(spare.score), default=None)
        return best if best and (score is None or self._objective.is_better(best.score, than=score)) else None

    def close(self) -> None:
        self._folder.cleanup()


class CheckpointKeeper:
    """Holds the checkpoint that an attempt has resumed from, and that of its latest report.

    Args:
        context: The worker.
        attempt: What is being trained.
        reporter: Records checkpoints, and knows the trial's model.
        may_return: Whether the code may end by returning a score, as a function can.

    Attributes:
        folder: Where the attempt's own checkpoint lies, once the code has resumed from it.
        is_read: Whether the code has asked for a checkpoint.
        latest: That of the latest report, if it is stored as a place to resume.
        is_pending: Whether that counts only once the loop has come round to its next pass.
    """

    def __init__(self, context: WorkerContext, attempt: Attempt, reporter: Reporter, *, may_return: bool) -> None:
        self.folder: Path | None = None
        self.is_read = False
        self.latest: SavedFile | None = None
        self.is_pending = False
        self._store = context.store
        self._keeps_last = bool(context.settings.keep.checkpoints)
        self._attempt = attempt
        self._reporter = reporter
        self._unpacked: tempfile.TemporaryDirectory[str] | None = None
        self._spares = SpareCheckpoints(context.settings.objective.primary) if may_return else None

    def unpack(self, checkpoint: SavedFile) -> None:
        """Makes a checkpoint's files available in `folder`."""
        self._unpacked = tempfile.TemporaryDirectory(prefix="tuner-checkpoint-", ignore_cleanup_errors=True)
        folder = Path(self._unpacked.name, "checkpoint")
        unpack_checkpoint(self._store, checkpoint, folder)
        unpack_resume_state(
            self._store, checkpoint, folder, is_forked=self._attempt.is_forked, is_checked=self._attempt.checks_restore
        )
        fill_in(folder)
        self.folder = folder
        self.latest = checkpoint

    def on_report(self, source: Path | None, at: Progress, resume_state: ResumeState) -> None:
        """Stores a report's checkpoint, if the trial may resume from it."""
        self.latest = None
        if not source or not is_exact(resume_state):
            return
        # Code that never asks for its checkpoint starts over, so only what may become its model is stored.
        if self.is_read or self._keeps_last or (self._spares and is_too_large(source)):
            self.latest = self.stored(source, at)
            if resume_state.get("awaits_next_pass"):
                self.is_pending = not at.is_complete
            else:
                store_resume_state(self._store, self.latest, resume_state)

    def stored(self, source: Path, at: Progress) -> SavedFile:
        """Returns the latest report's checkpoint, and stores it unless that is done."""
        return self.latest or store_checkpoint(self._store, self._attempt, int(at.epochs), source)

    def add_spare(self, score: float, source: Path) -> None:
        """Copies a checkpoint, if the code may yet return its score."""
        if self._spares:
            self._spares.add(score, source)

    def on_next_pass(self, at: Progress, resume_state: ResumeState) -> None:
        """Records the pending checkpoint with what a resume needs besides, or drops it if there is no such state."""
        assert self.latest
        if not is_exact(resume_state):
            self._drop_pending()
            return
        store_resume_state(self._store, self.latest, resume_state)
        self.is_pending = False
        self._reporter.record(CheckpointSaved, file=self.latest, at=at)

    def on_end(self, at: Progress) -> None:
        """Records the checkpoint of the loop's last pass, if `keep.checkpoints` asks for it."""
        if self.is_pending and self._keeps_last:
            self.on_next_pass(at, {})

    def for_returned(
        self, returned: float, latest_score: float | None, at: Progress
    ) -> tuple[SavedFile | None, float | None]:
        """Returns the checkpoint of a report with the returned score or else the best, and that report's score."""
        reporter = self._reporter
        if self.latest and (is_same_score(returned, latest_score) or not reporter.weights):
            return self.latest, latest_score
        if self._spares and reporter.weights and not is_same_score(returned, reporter.weights_score):
            spare = self._spares.with_score(returned) or self._spares.better_than(reporter.weights_score)
            if spare:
                return store_checkpoint(self._store, self._attempt, int(at.epochs) + 1, spare.path), spare.score
        return reporter.weights, reporter.weights_score

    def close(self) -> None:
        """Deletes the local copies, and a checkpoint that is still pending."""
        self._drop_pending()
        if self._unpacked:
            self._unpacked.cleanup()
        if self._spares:
            self._spares.close()

    def _drop_pending(self) -> None:
        if self.is_pending and self.latest and self.latest != self._reporter.weights:
            with suppress(OSError, TunerError):  # the next driver deletes what the record does not name
                self._store.delete(self.latest.path)
            self.latest = None
        self.is_pending = False
