"""Keeps the files of a script's best score, and says when the script may be stopped."""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from tuner.core.objective import Objective, RunningScore
from tuner.record.code.file_kinds import MAX_FILE_BYTES
from tuner.runners.command.models.kinds import is_named_as_model
from tuner.runners.command.models.packing import Folders, files_of, pack
from tuner.runners.command.models.pairing import Pairer, Pairing, Side
from tuner.runners.command.models.placement import Score, Timeline
from tuner.runners.command.models.restoring import SavedWeights, score_of_final_model
from tuner.runners.command.models.versions import LostVersion, Version
from tuner.runners.command.models.watcher import FileWatcher
from tuner.runners.command.startup.tuner_connection import BURST_SECONDS, Allowance
from tuner.runners.reports.attempt import ReportedAttempt

LOOK_SECONDS = 0.05
QUIET_SECONDS = 0.5  # without a score or a write, after which no save is taken to be under way
STORE_SECONDS = 5.0  # the least time between two models that a running script puts into the run
MAX_SPARE_BYTES = 250_000_000  # of saves that are held for scores which may yet arrive


class ModelKeeper:
    """Watches what one attempt's script saves. Make it just before the command starts, and close it afterwards.

    Args:
        folders: Where the script saves.
        objective: Says which score gives the result.
        reported: Has the recorded scores, and takes the model.
    """

    def __init__(self, folders: Folders, objective: Objective, reported: ReportedAttempt) -> None:
        self._folders = folders
        self._objective = objective
        self._reported = reported
        self._copies = tempfile.TemporaryDirectory(prefix=".tuner-saves-", dir=folders.copy.parent)
        self._files = FileWatcher(folders, Path(self._copies.name))
        self._looking = Allowance()
        self._looking_in_step = Allowance()  # apart, so that a slow start does not use up the looks that matter most
        self._pairing = Allowance()
        self._storing = Allowance()
        self._released_at: dict[float, float] = {}  # by the time at which the score was heard
        self._looked_at = 0.0
        self._stored_at = time.monotonic()
        self._sorted_out = 0  # how many versions there were when those not needed were last let go
        self._scores_seen = 0
        self._writer_waits = False
        self._is_frozen = False
        self._stored: list[Version] = []
        self.saved_weights: list[SavedWeights] = []
        self.unrecorded: Callable[[], list[tuple[float, float]]] = list  # each further score, and when it was heard

    def close(self) -> None:
        self._files.close()
        self._copies.cleanup()

    @property
    def patience(self) -> float:
        """The seconds for which `update` can wait, since a writer may be held up meanwhile."""
        if self._writer_waits:
            return 0
        return 0.01 if self._files.has_leases else math.inf

    def update(self) -> None:
        """Looks at the files if that is due. Call it once all that the script has given so far is read."""
        # What the script gave before it asked for the file is read between these two calls.
        writer_waited, self._writer_waits = self._writer_waits, self._files.has_waiting_writer
        is_due = time.monotonic() - self._looked_at > LOOK_SECONDS or self.count() > self._scores_seen
        if writer_waited or (is_due and self._looking.is_left and not self._writer_waits):
            with self._looking:
                self._look()
        if writer_waited or (len(self._files.versions) != self._sorted_out and self._pairing.is_left):
            self._sort_out(may_release=writer_waited)
        if time.monotonic() - self._stored_at > STORE_SECONDS and self._storing.is_left and not self._is_frozen:
            with self._storing:
                self._store((), has_ended=False, is_quiet=False)
            self._stored_at = time.monotonic()

    @contextmanager
    def in_step(self, *, is_order_known: bool = True) -> Iterator[bool]:
        """Looks at the files of a script that waits during the block, so that their order with its score is known.

        Yields whether it has just given a score. If that came by a log file, it may be late, and the order is unknown.
        """
        times = [at for _, at in self.unrecorded()[-1:]] or [last.heard_at for last in self._reported.evaluations[-1:]]
        is_new = bool(times) and times[0] not in self._released_at and time.time() - times[0] < BURST_SECONDS
        if not (is_new and is_order_known and self._looking_in_step.is_left):
            yield is_new
            return
        self._released_at[times[0]] = time.time()
        with self._looking_in_step:
            self._look()
        yield True
        self._released_at[times[0]] = time.time()

    def is_between_saves(self) -> bool:
        """Returns whether the script has saved all that it will for its recorded scores, and is saving nothing now."""
        if not self._reported.evaluations:
            return True
        self._look()
        if self._files.is_saving(self.count()):
            return False
        latest = max(self._reported.evaluations[-1].heard_at, self._files.changed_at)
        return bool(self.unrecorded()) or time.time() - latest > QUIET_SECONDS

    def freeze(self) -> None:
        """Takes no more saves, since the script is being stopped and any may be cut short."""
        self._is_frozen = True

    def finish(self, last_lines: Sequence[str], *, has_ended: bool, is_quiet: bool) -> None:
        """Puts the model into the run, once the script's processes are gone.

        Args:
            last_lines: The end of its output.
            has_ended: Whether the script ran to its end.
            is_quiet: Whether it was stopped between saves. If neither holds, its last save may be incomplete.
        """
        if has_ended:
            self._look()
        self._store(last_lines, has_ended=has_ended, is_quiet=is_quiet)

    def count(self) -> int:
        """Returns how many scores have come."""
        return len(self._reported.evaluations) + len(self.unrecorded())

    def _scores(self) -> list[Score]:
        heard = [(evaluation.score, evaluation.heard_at) for evaluation in self._reported.evaluations]
        return [Score(value, at, self._released_at.get(at)) for value, at in [*heard, *self.unrecorded()]]

    def _look(self) -> None:
        self._scores_seen = self.count()
        if not self._is_frozen and not self._reported.has_checkpoints:
            self._files.look(self._scores_seen, is_in_step=bool(self._released_at))
        self._looked_at = time.monotonic()

    def _sort_out(self, *, may_release: bool) -> None:
        """Lets go of the versions that cannot turn out to be the result."""
        if self._files.has_waiting_writer and not may_release:
            return
        with self._pairing:
            needed = self._needed() if not self._reported.has_checkpoints else set()
        self._files.hold_only(needed)
        self._sorted_out = len(self._files.versions)
        self._writer_waits = False

    def _needed(self) -> set[Version]:
        scores = self._scores()
        versions = self._files.versions
        pairer = Pairer(versions, Timeline(versions, scores, self._objective, has_ended=False))
        needed = set()
        for side in (None, *Side):
            pairing = pairer.pairing(side)
            for count in {len(scores), len(self._reported.evaluations), len(self._reported.evaluations) - 1}:
                for index in self._ranked([index for index in pairing.saves() if index < count], scores)[:1]:
                    needed.update(files_of(pairing, index))
        # A file's first save looks like a download until there is a second.
        saved_again = {version.family for version in versions if scores and version.began > scores[0].heard_at}
        needed.update(version for version in self._files.current.values() if version.family not in saved_again)
        room = MAX_SPARE_BYTES if not self._released_at else 0
        for version in reversed(versions[-100:]):
            room -= version.size
            if room > 0:
                needed.add(version)
        return needed

    def _ranked(self, indexes: list[int], scores: list[Score]) -> list[int]:
        """Returns those of these scores that would each in turn give the result, with the final one first."""
        evaluations = self._reported.evaluations
        running = RunningScore()
        leaders = []
        for index in indexes:
            value = scores[index].value
            at = evaluations[min(index, len(evaluations) - 1) :][:1]
            if math.isfinite(value) and running.add(self._objective, value, *(known.at for known in at)):
                leaders.append(index)
        return leaders[::-1]

    def _store(self, last_lines: Sequence[str], *, has_ended: bool, is_quiet: bool) -> None:
        """Puts the best model that is whole into the run, unless it is there."""
        recorded = len(self._reported.evaluations)
        if self._reported.has_checkpoints or not recorded:
            return
        scores = self._scores()
        timeline = Timeline(self._files.versions, scores, self._objective, has_ended=has_ended)
        pairing = Pairer(self._files.versions, timeline).pairing()
        indexes = [index for index in _whole(pairing, scores, has_ended or is_quiet, has_ended) if index < recorded]
        if not pairing.is_observed and pairing.models:
            # The first score was the best, the scores were only given afterwards, or the files may be no model.
            best = self._ranked(list(range(recorded)), scores)[:1]
            is_first_save = is_quiet and best == [0] and any(is_named_as_model(file.name) for file in pairing.models)
            indexes = best if has_ended or is_first_save else []
        restored = None
        if has_ended and indexes == [len(scores) - 1]:
            restored = score_of_final_model(timeline, self.saved_weights, last_lines, self._objective.metric)
        logs = []
        if has_ended or self._is_frozen:
            logs = [log for log in self._files.logs if _size(log) <= MAX_FILE_BYTES]
        while ranked := self._ranked(indexes, scores):
            files = files_of(pairing, ranked[0])
            place = ranked[0] if restored is None else restored
            if files == self._stored and not logs and self._reported.has_model_of(place):
                return
            with suppress(LostVersion):
                write = partial(pack, folders=self._folders, files=files, logs=logs, written=self._files.current)
                self._reported.save_model(place, write)
                self._stored = files
                return
            indexes.remove(ranked[0])


def _size(path: str) -> float:
    with suppress(OSError):
        return Path(path).stat().st_size
    return math.inf


def _whole(pairing: Pairing, scores: list[Score], is_quiet: bool, has_ended: bool) -> Iterator[int]:
    """Yields the index of each score with a whole save. One that no score followed may have been under way."""
    always: set[str] | None = None  # the families that every save so far has had
    for index, files in pairing.saves().items():
        families = {file.family for file in files}
        was_followed = all(file.began < scores[-1].heard_at for file in files)
        if was_followed or has_ended or (is_quiet and families >= (always or set())):
            yield index
        always = families if always is None else always & families
