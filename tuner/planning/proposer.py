"""Makes each new trial: the entries of `runs`, under `auto` the base, and then the sampler's."""

from __future__ import annotations

import math
import random
from dataclasses import replace
from typing import TYPE_CHECKING

from tuner.core.seeds import derived_seed
from tuner.errors import InputError
from tuner.methods.base_config import base_candidate
from tuner.methods.history import RANDOM_SOURCE, History
from tuner.methods.plateau import has_default_plateau
from tuner.methods.samplers.base import Sampler
from tuner.record.events import TrialCreated
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord
from tuner.record.values import changes_between, copied, with_changes
from tuner.spec.search_file import SearchFile
from tuner.spec.settings.blocks import EXHAUSTIVE
from tuner.spec.space.configs import Candidate, identity
from tuner.spec.space.dimensions import Point

if TYPE_CHECKING:
    from tuner.methods.optuna.sampler import OptunaSampler


def _untried_runs(runs: list[Candidate], tried: set[tuple[str | None, bytes]]) -> list[Candidate]:
    """Leaves out repeated configs. One config under two names is a replication that the user asked for, so it stays."""
    seen = tried | {(None, key) for _, key in tried}
    untried = []
    for run in runs:
        if (run.name, run.identity) not in seen:
            untried.append(run)
            seen |= {(run.name, run.identity), (None, run.identity)}
    return untried


class Proposer:
    """Finds the config of each new trial, and makes the event that records it.

    Args:
        spec: The search file.
        state: The run's record, which may hold trials already.
        sampler: Suggests configs once the entries of `runs` are used up.
        history: What the sampler learns from.
        study: The sampler, or the one inside it, if that is Optuna's. It may need time, or end the search.
    """

    def __init__(
        self, spec: SearchFile, state: RunState, sampler: Sampler, history: History, study: OptunaSampler | None = None
    ) -> None:
        self.is_exhausted = False
        self._spec = spec
        self._search = spec.settings.search
        self._state = state
        self._sampler = sampler
        self._history = history
        self._study = study
        names = {(trial.name, self._identity(trial)) for trial in state.trials.values()}
        self._tried = {key for _, key in names}
        self._runs = [(run, "runs") for run in _untried_runs(spec.runs, names)]  # each with its source
        base = base_candidate(spec.configs) if self._search.method == "auto" else None
        if base and base.identity not in self._tried.union(run.identity for run in spec.runs):
            self._runs.append((base, "base"))
        self._next: tuple[Candidate, str] | None = None  # with its source
        self._last_tested: Candidate | None = None

    def _identity(self, trial: TrialRecord) -> bytes:
        config = with_changes(self._state.base, trial.origin.changes)
        return identity(config, trial.origin.loop, is_exact=self._spec.configs.is_exact)

    @property
    def max_left(self) -> float:
        """An upper bound on the number of trials that are still to come."""
        if self.is_exhausted or self._search.method == "queue":
            return len(self._runs) + bool(self._next)
        if self._spec.settings.optuna or self._search.sampler:  # which may repeat configs
            return math.inf
        untried = self._spec.configs.space.size - len(self._tried) + len(self._spec.runs)
        return len(self._runs) + max(1, untried)

    @property
    def has_runs_left(self) -> bool:
        return bool(self._runs)

    def has_next(self) -> bool:
        """Returns whether another config is ready to be tried. It is found now, and kept for `take`."""
        if self._next is None and self._runs:
            self._next = self._runs.pop(0)
        if self._next is None and not self.is_exhausted and (self._study is None or self._study.is_ready()):
            self._next = self._sample()
            self.is_exhausted = self._next is None
        return self._next is not None

    def fill_gap(self) -> bool:
        """Returns whether a step from a leader can be the next config, while `tpe` or `gp` is still thinking.

        A sampler that the user has named chooses every config itself, so its workers wait.
        """
        settings = self._spec.settings
        is_own = not (self._search.sampler or settings.optuna or settings.objective.also)
        if self._next or self.is_exhausted or not (is_own and self._study and self._study.is_slow):
            return False
        from tuner.methods.samplers.near_leaders import near_a_leader  # NumPy would slow other methods' start

        if point := near_a_leader(self._spec.configs.space, self._history, self._rng(), self._is_usable):
            self._next = self._candidate_at(point), self._search.method
        return self._next is not None

    def _rng(self) -> random.Random:
        """Is seeded by the trial's number alone, so that a resumed search draws what an undisturbed one would."""
        return random.Random(derived_seed(self._search.seed, "point", self._state.next_number))

    def _is_usable(self, point: Point) -> bool:
        candidate = self._spec.configs.allowed_at(point)
        self._last_tested = candidate
        return candidate is not None and candidate.identity not in self._tried

    def _candidate_at(self, point: Point) -> Candidate:
        """Returns the candidate at a usable point. It is usually the one just tested, which saves building it again."""
        if self._last_tested and self._last_tested.point is point:
            return self._last_tested
        return self._spec.configs.at(point)

    def _sample(self) -> tuple[Candidate, str] | None:
        method = self._search.method
        configs = self._spec.configs
        if method == "queue":
            return None
        rng = self._rng()
        if suggestion := self._sampler.suggest(self._history, rng, self._is_usable):
            return suggestion.candidate or self._candidate_at(suggestion.point), suggestion.source or method
        if method in EXHAUSTIVE or (self._study and self._study.is_stopped):
            return None
        for point in filter(self._is_usable, configs.random_points(rng)):
            return self._candidate_at(point), RANDOM_SOURCE
        return None

    def take(self) -> TrialCreated:
        """Returns the event that records the trial which `has_next` found."""
        assert self._next
        candidate, source = self._next
        self._next = None
        return self._created(candidate, source)

    def add(self, candidate: Candidate) -> TrialCreated:
        """Returns the event that records a trial from `tuner add`, or raises InputError if it would repeat one."""
        for trial in self._state.trials.values():
            if candidate.name is not None and trial.name == candidate.name:
                raise InputError(f"{trial.label} has this name already. Choose another.")
            if candidate.name is None and self._identity(trial) == candidate.identity:
                raise InputError(f"{trial.label} has these values already. To train them again, add name=NAME.")
        if self._next and self._next[0].identity == candidate.identity:
            self._next = None
        self._runs = [(run, source) for run, source in self._runs if run.identity != candidate.identity]
        return self._created(candidate, "added")

    def fork(self, parent: TrialRecord, candidate: Candidate) -> TrialCreated:
        """Returns the event that records a trial which starts from the parent's checkpoint."""
        if not parent.can_fork:
            raise ValueError(f"The scheduler forked {parent.label}, which has no checkpoint or has several repeats.")
        # With the parent's seed, its setup splits the data as the parent's did.
        return replace(self._created(candidate, "fork"), parent=parent.number, seeds=[parent.current.seed])

    def _created(self, candidate: Candidate, source: str) -> TrialCreated:
        self._tried.add(candidate.identity)
        number = self._state.next_number
        seed = candidate.loop["seed"]
        if seed is None:
            seed = derived_seed(self._search.seed, number)
        changes = [[list(path), value] for path, value in changes_between(self._state.base, candidate.config)]
        return TrialCreated(
            trial=number,
            name=candidate.name,
            source=source,
            params=copied(candidate.params),
            point=candidate.point,
            changes=copied(changes),
            loop=candidate.loop,
            seeds=[seed + repeat for repeat in range(self._spec.settings.repeats.count)],
            has_default_plateau=has_default_plateau(self._spec),
        )
