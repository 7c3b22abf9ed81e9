"""Which weights, checkpoints and scripts' files a run lets go of. The recorder deletes them once that is on record."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from tuner.core.files import SharedFile
from tuner.core.states import TrialState
from tuner.record.events import Event, FilesReleased
from tuner.record.retention.script_files import ScriptFiles
from tuner.record.retention.shared_files import shared_by
from tuner.record.state import RunState
from tuner.record.trials import KeptFile, TrialRecord

if TYPE_CHECKING:
    from tuner.core.front import Front

ADAM_CHECKPOINT_FACTOR = 3  # its two moments make a checkpoint three times the size of the weights


def _size(files: Iterable[KeptFile]) -> int:
    return sum(file.size for file in files)


class _Usage:
    """Running totals of the bytes that trials keep, so that no decision has to look at every trial."""

    def __init__(self) -> None:
        self.unfinished = 0
        self.finished = 0
        self.shared = 0  # each shared file counts once
        self._counted: dict[int, tuple[bool, int, frozenset[SharedFile]]] = {}
        self._users: Counter[SharedFile] = Counter()

    def update(self, trial: TrialRecord, *, is_finished: bool) -> None:
        """Counts the trial's files as they are now."""
        was_finished, old_size, old_shared = self._counted.get(trial.number, (False, 0, frozenset()))
        size, shared = _size(trial.files()), shared_by(trial.files())
        self._counted[trial.number] = is_finished, size, shared
        self.finished += size * is_finished - old_size * was_finished
        self.unfinished += size * (not is_finished) - old_size * (not was_finished)
        for file in shared - old_shared:
            if not self._users[file]:
                self.shared += file.size
            self._users[file] += 1
        for file in old_shared - shared:
            self._users[file] -= 1
            if not self._users[file]:
                self.shared -= file.size


class Retention:
    """Releases the files that the `keep` block has no room for.

    Args:
        state: The run.
        write: Records an event.
        best: How many finished trials keep their weights.
        disk: The bytes that weights, checkpoints and scripts' files may take together.
        checkpoints: How many checkpoints each of those trials keeps.
        script_files: What the trials have written by themselves. A simulation has none.
    """

    def __init__(
        self,
        state: RunState,
        write: Callable[[Event], None],
        best: int,
        disk: int,
        checkpoints: int,
        script_files: ScriptFiles | None,
    ) -> None:
        self._state = state
        self._write = write
        self._best = best
        self._disk = disk
        self._checkpoints = checkpoints
        self._script_files = script_files
        self._usage = _Usage()
        self._leader: TrialRecord | None = None  # the best finished trial, with or without weights
        self._finished: dict[int, TrialRecord] = {}  # trials that are over and still have files
        self._top: list[TrialRecord] = []  # the best few of those, in order
        self._front: Front | None = None  # of those too
        self._outranked: set[int] = set()  # the rest of those, which stay only while a confirmation needs them
        self._failed: dict[int, TrialRecord] = {}  # failed trials that a retry could resume
        self._retrainings: dict[int, TrialRecord] = {}  # that are over and still have files
        self._largest_weights = 0
        self._largest_checkpoint = 0
        if state.tradeoffs.also:
            from tuner.core import front  # a search with one objective need not wait for NumPy

            self._front = front.Front(1 + len(state.tradeoffs.also))

    def trim(self, trial: TrialRecord) -> None:
        """Takes note of the trial's files, and releases the checkpoints that it will not resume from."""
        if not trial.state.is_finished:  # it may have been started again
            self._forget(trial)
        self._count(trial)
        weights = _size(repeat.weights for repeat in trial.repeats if repeat.weights)
        self._largest_weights = max(self._largest_weights, weights)
        self._largest_checkpoint = max(self._largest_checkpoint, _size(trial.checkpoints[-1:]))
        count = self._checkpoints
        may_resume = not trial.state.is_finished or trial.state is TrialState.FAILED
        if may_resume and trial.latest_checkpoint(trial.repeat):
            count = max(count, 1)
        older = trial.checkpoints[: max(0, len(trial.checkpoints) - count)]
        if not older:
            return
        in_use_as_weights = {repeat.weights.path for repeat in trial.repeats if repeat.weights}
        self._release(trial, [file for file in older if file.path not in in_use_as_weights])

    def room_for_pauses(self, workers: int) -> float:
        """Returns how many paused trials fit beside the kept weights and the running trials."""
        checkpoint = self._largest_checkpoint or ADAM_CHECKPOINT_FACTOR * self._largest_weights
        trial_size = self._largest_weights + checkpoint * max(1, self._checkpoints)
        if not trial_size:
            return math.inf
        if self._script_files:  # a paused trial keeps them all
            trial_size += self._script_files.largest_trial
        # A running trial holds each file and, for a moment, its successor.
        kept = max(self._best, len(self._finished))
        return (self._disk - self._usage.shared - kept * self._largest_weights) // trial_size - 2 * workers

    def settle(self, trial: TrialRecord, workers: int) -> None:
        """Decides which files stay, now that this trial is over, final evaluation and all.

        Only such trials are ranked here: one that leads while it runs may yet diverge, and then the best of
        these is the winner.
        """
        self._forget(trial)
        if not trial.is_retraining:
            self._leader = min(self._leader or trial, trial, key=self._state.standing)
        if trial.is_retraining:
            self._retrainings[trial.number] = trial
        elif not any(trial.files()):
            return
        elif trial.state is TrialState.DIVERGED:
            self._release(trial, trial.files())
            return
        elif trial.state is TrialState.FAILED:
            self._failed[trial.number] = trial
        else:
            self._rank(trial)
        self._count(trial)
        protected = self._protected()
        for number in sorted((self._retrainings.keys() | self._outranked) - protected):
            self._drop(self._state.trial(number))
        while self._room(workers) < 0 and (least_wanted := self._least_wanted(protected)):
            self._drop(least_wanted)
        self._thin_out_failed(self._room(workers))

    def free_script_files(self, after: TrialRecord | None = None) -> None:
        """Gives up scripts' own files while the run is above its limit. `after` is a trial whose attempt has ended."""
        files = self._script_files
        if files is None:
            return
        if after:
            files.measure(after)
        usage = self._usage
        room = self._disk - usage.shared - usage.finished - usage.unfinished
        if files.size <= room:
            return
        leaders = self._protected() | {trial.number for trial in (self._leader, *self._top[:1]) if trial}

        def is_needed(number: int) -> bool:
            return number in leaders or not self._state.trial(number).state.is_finished

        def is_among_the_best(number: int) -> bool:
            return is_needed(number) or number in self._finished or number in self._failed

        for spared, spares_logged in ((is_among_the_best, True), (is_needed, True), (is_needed, False)):
            # Small files, such as configs, are worth more than the room that they take.
            for deletion in files.free(
                files.size - room, spared, negligible=self._disk / 100, spares_logged=spares_logged
            ):
                self._write(deletion)

    def _count(self, trial: TrialRecord) -> None:
        self._usage.update(trial, is_finished=trial.number in self._finished or trial.number in self._retrainings)

    def _room(self, workers: int) -> int:
        """Returns the bytes that are left beside the finished trials and the running ones."""
        running = workers * 2 * (self._largest_weights + self._largest_checkpoint)
        return self._disk - running - self._usage.shared - self._usage.finished

    def _rank(self, trial: TrialRecord) -> None:
        """Finds the trial's place among the best few and on the front, and notes whom that leaves in neither."""
        self._finished[trial.number] = trial
        ranked = sorted([*self._top, trial], key=self._state.standing)
        self._top = ranked[: self._best]
        displaced = {other.number for other in ranked[self._best :]}
        if self._front is not None:
            if self._state.front([trial]):
                displaced.update(self._front.add(trial.number, self._state.objective_values(trial) or ()))
            displaced = {number for number in displaced if number not in self._front}
        self._outranked |= displaced - {other.number for other in self._top}

    def _forget(self, trial: TrialRecord) -> None:
        """Takes the trial out of every ranking."""
        self._failed.pop(trial.number, None)
        self._retrainings.pop(trial.number, None)
        if not self._finished.pop(trial.number, None):
            return
        self._outranked.discard(trial.number)
        if self._front is not None:
            self._front.discard(trial.number)
        was_leader = self._top[0] is trial
        self._top = [other for other in self._top if other is not trial]
        if was_leader:
            self._top = sorted(self._finished.values(), key=self._state.standing)[: self._best]
            self._outranked -= {other.number for other in self._top}

    def _drop(self, trial: TrialRecord) -> None:
        """Releases all of a trial's files, unless it has been started again since."""
        self._forget(trial)
        if trial.state.is_finished:
            self._release(trial, trial.files())
        self._count(trial)

    def _release(self, trial: TrialRecord, files: Iterable[KeptFile]) -> None:
        if paths := [file.path for file in files]:
            self._write(FilesReleased(trial=trial.number, paths=paths))
            self._count(trial)

    def _protected(self) -> set[int]:
        """Returns the trainings that stand for the confirmed winner, and for each finalist that may yet become it."""
        state = self._state
        finalists = []
        if state.rounds and not (latest := state.results_of(state.rounds[-1])).is_complete:
            finalists += latest.finalists
        if (complete := state.last_complete_round()) and complete.winner:
            finalists.append(complete.winner)
        return {state.model_of(finalist.trial).number for finalist in finalists}

    def _least_wanted(self, protected: set[int]) -> TrialRecord | None:
        """Returns whose weights go next for lack of room: the runners-up from the worst, and then the front's."""
        order = [trial.number for trial in reversed(self._top)]
        if self._front is not None:
            order = [number for number in order if number not in self._front] + self._front.most_crowded_first()
        for number in order:
            if number not in protected and number != self._top[0].number:
                return self._finished[number]
        return None

    def _thin_out_failed(self, room: int) -> None:
        """Keeps the failed trials that were among the best, without letting them displace a finished one."""
        ranked = sorted([*self._top, *self._failed.values()], key=self._standing_before_failure)
        for place, trial in enumerate(ranked):
            if trial.number not in self._failed:
                continue
            room -= _size(trial.files())
            is_leader = place == 0
            if not is_leader and (place >= self._best or room < 0):
                self._drop(trial)

    def _standing_before_failure(self, trial: TrialRecord) -> tuple[float, ...]:
        return *self._state.objective.sort_key(trial.score_so_far), trial.number
