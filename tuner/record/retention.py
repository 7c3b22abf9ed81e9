"""Which weights and checkpoints a run lets go of. The recorder deletes them once that is on record."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tuner.core.files import SharedFile
from tuner.core.pareto import spread_order
from tuner.core.states import TrialState
from tuner.record.events import Event, FilesReleased
from tuner.record.shared_files import missing_part, shared_by
from tuner.record.state import RunState
from tuner.record.storage import Store
from tuner.record.trials import KeptFile, TrialRecord

ADAM_CHECKPOINT_FACTOR = 3  # its two moments make a checkpoint three times the size of the weights


def _size(files: Iterable[KeptFile]) -> int:
    return sum(file.size for file in files)


def _files_of(trials: Iterable[TrialRecord]) -> list[KeptFile]:
    return [file for trial in trials for file in trial.files()]


class _Room(NamedTuple):
    """The bytes that are left of `keep.disk`. A shared file counts for the first trial that needs it."""

    left: int
    counted: frozenset[SharedFile] = frozenset()

    def without_shared(self, files: list[KeptFile]) -> _Room:
        """Returns what is left beside the shared files that these files need."""
        new = shared_by(files) - self.counted
        if not new:
            return self
        return _Room(self.left - sum(shared.size for shared in new), self.counted | new)

    def without(self, *trials: TrialRecord) -> _Room:
        """Returns what is left beside all that these trials keep."""
        if not trials:
            return self
        files = _files_of(trials)
        return _Room(self.left - _size(files), self.counted).without_shared(files)


def may_delete(state: RunState, store: Store) -> bool:
    """Returns whether released files may be deleted now, which is only while the leader's weights are in storage.

    Every deletion of saved state asks this first. So whichever weights led before are deleted only after better
    ones have been seen whole, and not merely reported by a worker.
    """
    leader = state.winner()
    if leader is None:
        return True
    model = state.model_of(leader)
    repeat = model.repeats[state.best_repeat(model)]
    if repeat.weights is None:
        return not repeat.has_lost_weights
    return missing_part(store, repeat.weights.saved) is None


class Retention:
    """Releases the files that the `keep` block has no room for.

    Args:
        state: The run.
        write: Records an event.
        best: How many finished trials keep their weights.
        disk: The bytes that weights and checkpoints may take together.
        checkpoints: How many checkpoints each of those trials keeps.
    """

    def __init__(self, state: RunState, write: Callable[[Event], None], best: int, disk: int, checkpoints: int) -> None:
        self.slots = 1  # how many trials run at once
        self.may_pause = True
        self._state = state
        self._write = write
        self._best = best
        self._disk = disk
        self._checkpoints = checkpoints
        self._finished: dict[int, TrialRecord] = {}  # trials that are over and still have files
        self._failed: dict[int, TrialRecord] = {}  # failed trials that a retry could resume
        self._retrainings: dict[int, TrialRecord] = {}  # that are over and still have files
        self._sharing: dict[int, TrialRecord] = {}  # trials with files that need shared files
        self._largest_weights = 0
        self._largest_checkpoint = 0

    def trim(self, trial: TrialRecord) -> None:
        """Releases the checkpoints that the trial will not resume from."""
        weights = _size(repeat.weights for repeat in trial.repeats if repeat.weights)
        self._largest_weights = max(self._largest_weights, weights)
        self._largest_checkpoint = max(self._largest_checkpoint, _size(trial.checkpoints[-1:]))
        if shared_by(trial.files()):
            self._sharing[trial.number] = trial
        count = self._checkpoints
        may_resume = not trial.state.is_finished or trial.state is TrialState.FAILED
        if may_resume and trial.latest_checkpoint(trial.repeat):
            count = max(count, 1)
        older = trial.checkpoints[: max(0, len(trial.checkpoints) - count)]
        if not older:
            return
        in_use_as_weights = {repeat.weights.path for repeat in trial.repeats if repeat.weights}
        self._release(trial, [file for file in older if file.path not in in_use_as_weights])

    def room_for_pauses(self) -> float:
        """Returns how many paused trials fit beside the kept weights and the running trials."""
        if not self.may_pause:
            return 0
        checkpoint = self._largest_checkpoint or ADAM_CHECKPOINT_FACTOR * self._largest_weights
        trial_size = self._largest_weights + checkpoint * max(1, self._checkpoints)
        if not trial_size:
            return math.inf
        # A running trial holds each file and, for a moment, its successor.
        kept = max(self._best, len(self._finished))
        room = _Room(self._disk).without_shared(_files_of(self._sharing.values()))
        return (room.left - kept * self._largest_weights) // trial_size - 2 * self.slots

    def settle(self, trial: TrialRecord) -> None:
        """Decides which files stay, now that this trial is over, final evaluation and all.

        Only such trials are ranked here: one that leads while it runs may yet diverge, and then the best of
        these is the winner.
        """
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
            self._finished[trial.number] = trial
        room = _Room(self._disk - self.slots * 2 * (self._largest_weights + self._largest_checkpoint))
        room = room.without_shared(_files_of(each for each in self._sharing.values() if not each.state.is_finished))
        protected = self._protected()
        self._thin_out_retrainings(protected)
        self._thin_out_finished(room.without(*self._retrainings.values()), protected)
        if self._failed:
            self._thin_out_failed(room.without(*self._finished.values()))

    def _release(self, trial: TrialRecord, files: Iterable[KeptFile]) -> None:
        if paths := [file.path for file in files]:
            self._write(FilesReleased(trial=trial.number, paths=paths))
            if not any(trial.files()):
                self._sharing.pop(trial.number, None)

    def _protected(self) -> set[int]:
        """Returns the trainings that stand for the confirmed winner, and for each finalist that may yet become it."""
        state = self._state
        finalists = []
        if state.rounds and not (latest := state.results_of(state.rounds[-1])).is_complete:
            finalists += latest.finalists
        if (complete := state.last_complete_round()) and complete.winner:
            finalists.append(complete.winner)
        return {state.model_of(finalist.trial).number for finalist in finalists}

    def _thin_out_retrainings(self, protected: set[int]) -> None:
        for number in self._retrainings.keys() - protected:
            retraining = self._retrainings.pop(number)
            if retraining.state.is_finished:  # it may have been restarted since
                self._release(retraining, retraining.files())

    def _most_wanted_first(self) -> list[TrialRecord]:
        """Returns the finished trials whose weights are worth keeping: the leader, the Pareto front, the best few."""
        state = self._state
        wanted = sorted(self._finished.values(), key=state.standing)[: self._best]
        if state.tradeoffs.also:
            front = {each.number: state.objective_values(each) or () for each in state.front(self._finished.values())}
            numbers = [each.number for each in wanted]
            wanted = [self._finished[each] for each in dict.fromkeys([*numbers[:1], *spread_order(front), *numbers])]
        return wanted

    def _thin_out_finished(self, room: _Room, protected: set[int]) -> None:
        room = room.without(*(trial for trial in self._finished.values() if trial.number in protected))
        kept = set(protected)
        for place, trial in enumerate(self._most_wanted_first()):
            if trial.number not in protected:
                room = room.without(trial)
            if place == 0 or room.left >= 0:
                kept.add(trial.number)
        for number in sorted(self._finished.keys() - kept):
            trial = self._finished.pop(number)
            self._release(trial, trial.files())

    def _thin_out_failed(self, room: _Room) -> None:
        """Keeps the failed trials that were among the best, without letting them displace a finished one."""
        ranked = sorted([*self._finished.values(), *self._failed.values()], key=self._standing_before_failure)
        for place, trial in enumerate(ranked):
            if trial.number not in self._failed:
                continue
            room = room.without(trial)
            is_leader = place == 0
            if not is_leader and (place >= self._best or room.left < 0):
                del self._failed[trial.number]
                self._release(trial, trial.files())

    def _standing_before_failure(self, trial: TrialRecord) -> tuple[float, ...]:
        return *self._state.objective.sort_key(trial.score_so_far), trial.number
