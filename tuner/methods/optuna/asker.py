"""Makes the calls to an Optuna sampler, and checks what it suggests. It may run in another thread than the driver."""

from __future__ import annotations

import copy
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from tuner.methods.optuna.frozen import Params
from tuner.methods.optuna.generators import Generators
from tuner.methods.optuna.host import OutsideTheSpace
from tuner.methods.optuna.space import OptunaSpace
from tuner.methods.optuna.study import SKIPPED, Storage, Study
from tuner.record.events import Event, StudyTrialAdded, TrialAttributesSet
from tuner.record.study import CONSTRAINTS, recordable
from tuner.record.values import fingerprint
from tuner.spec.search_file import SearchFile
from tuner.spec.space.configs import Candidate

# After this many suggestions of either kind, a random draw gives the trial its config.
MAX_REPEATS = 8
MAX_REFUSED = 64


class Proposal(NamedTuple):
    """A suggestion that can be trained, with its number in the study."""

    number: int
    candidate: Candidate
    is_repeat: bool = False


class Asker:
    """Takes a study through `ask` and `tell`.

    Args:
        study: The study, with the sampler.
        storage: Its storage.
        spec: The search file.
        space: Translates configs.
        generators: The sampler's, whose state is noted after each suggestion.
        is_stopped: Says whether `study.stop` has been called.
        is_trained: Says whether the study's trial of this number is one of the run's.

    Attributes:
        by_params: The number of the first trial of the study to have each set of values.
        unrecorded: Events that the driver's thread is still to write.
        ask_seconds: How long the latest suggestion took.
    """

    def __init__(
        self,
        study: Study,
        storage: Storage,
        spec: SearchFile,
        space: OptunaSpace,
        generators: Generators,
        is_stopped: Callable[[], bool],
        is_trained: Callable[[int], bool],
    ) -> None:
        self.by_params: dict[str, int] = {}
        self.unrecorded: deque[Event] = deque()
        self.ask_seconds = 0.0
        self._study = study
        self._storage = storage
        self._spec = spec
        self._space = space
        self._generators = generators
        self._is_stopped = is_stopped
        self._is_trained = is_trained
        self._has_objective = bool(spec.settings.optuna)
        self._live: dict[int, optuna.Trial] = {}  # an Optuna objective's trials, by the study's number

    def propose(self) -> Proposal | None:
        """Returns the next suggestion that can be trained, if the sampler has one."""
        started = time.perf_counter()
        proposal = self._open_trial() if self._has_objective else self._whole_config()
        self._generators.note()
        self.ask_seconds = time.perf_counter() - started
        return proposal

    def _open_trial(self) -> Proposal | None:
        """Starts a trial for an objective, and has the sampler do the part of its work that needs no `suggest` call."""
        if self._is_stopped():
            return None
        trial = self._study.ask()
        _ = trial.relative_params
        self._live[trial.number] = trial
        return Proposal(trial.number, self._spec.configs.at({}))

    def _whole_config(self) -> Proposal | None:
        proposal = None
        repeats = 0
        refused: list[int] = []  # they run on meanwhile, which pushes the next suggestions elsewhere
        while not (proposal or self._is_stopped() or repeats == MAX_REPEATS or len(refused) == MAX_REFUSED):
            trial = self._study.ask()
            candidate = self._space.draw(partial(self._value, trial))
            first = self.by_params.setdefault(fingerprint(trial.params), trial.number)
            if first != trial.number and self._trains_again(first):
                proposal = Proposal(trial.number, candidate, is_repeat=True)
            elif first != trial.number:
                repeats += 1
                self.skip(trial.number, first)
            elif self._space.allows(candidate):
                proposal = Proposal(trial.number, candidate)
            else:
                refused.append(trial.number)
        for number in refused:
            self.skip(number)
        return proposal

    def _trains_again(self, number: int) -> bool:
        """Returns whether a trial's values get a second trial, as in a study. NSGA-II, for one, clones parents."""
        is_named = bool(self._spec.settings.search.sampler)
        has_ended = self._is_trained(number) and self._storage.get_trial(number).state.is_finished()
        return is_named and has_ended and len(self.by_params) < self._spec.configs.space.size

    def skipped(self, params: Params, system_attrs: dict[str, Any], repeats: int | None) -> FrozenTrial:
        """Returns a suggestion that is not trained. It is pruned, or ends as the trial did whose values it repeats.

        The repeat of a trial that is still running fails, which samplers take as no news.
        """
        skipped = optuna.create_trial(state=TrialState.PRUNED)
        if repeats is not None:
            skipped = optuna.create_trial(state=TrialState.FAIL)
            if repeats < self._storage.size and self._storage.get_trial(repeats).state.is_finished():
                skipped = copy.copy(self._storage.get_trial(repeats))
        constraints = {key: value for key, value in skipped.system_attrs.items() if key.startswith(CONSTRAINTS)}
        skipped.system_attrs = system_attrs | constraints | {SKIPPED: True}
        skipped.params, skipped.distributions = params
        return skipped

    def skip(self, number: int, repeats: int | None = None) -> None:
        """Ends a suggestion that is not trained."""
        skipped = self.skipped(Params({}, {}), {}, repeats)
        self._storage.update(number, skipped)
        self._tell(number, skipped.state, skipped.values)
        if skipped.state is TrialState.FAIL:
            repeats = number  # which has no ending to copy either, whatever becomes of the trial that was running
        own = self._storage.take_changes({number}).get(number, {}).get("system_attrs", {})
        params = recordable(self._storage.get_trial(number).params)
        self.unrecorded.append(StudyTrialAdded(number=number, params=params, system_attrs=own, repeats=repeats))

    def _tell(self, number: int, state: TrialState, values: list[float] | None) -> None:
        if self._storage.get_trial(number).state.is_finished():  # it has been trained again
            self._storage.set_trial_state_values(number, state, values)
        else:
            self._study.tell(number, values if state is TrialState.COMPLETE else None, state)

    def tell_of(self, trial: int, number: int, state: TrialState, values: list[float] | None) -> None:
        """Tells the sampler how the run's `trial` has ended, which has this number in the study."""
        self._live.pop(number, None)
        self._tell(number, state, values)
        self.unrecorded.append(TrialAttributesSet(trial=trial, repeat=0, was_told=True))

    def next_value(self, number: int, name: str, distribution: BaseDistribution) -> Any:
        """Returns the value that an Optuna objective is asking for."""
        if number not in self._live:
            self._live[number] = optuna.Trial(self._study, number)
        value = self._value(self._live[number], name, distribution)
        self._generators.note()
        return value

    def _value(self, trial: optuna.Trial, name: str, distribution: BaseDistribution) -> Any:
        """Returns the sampler's value. Optuna would let one outside the distribution pass, or silently draw another."""
        value = trial._suggest(name, distribution)
        if not distribution.single() and name not in trial._fixed_params:
            _check_within(name, value, distribution)
            if name in trial.relative_params:
                # An objective's range may differ from one trial to the next, which a sampler cannot know.
                known = trial.relative_search_space if self._has_objective else None
                _check_within(name, trial.relative_params[name], known[name] if known else distribution)
        return distribution.to_external_repr(distribution.to_internal_repr(value))


def _check_within(name: str, value: Any, distribution: BaseDistribution) -> None:
    if not distribution._contains(distribution.to_internal_repr(value)):
        raise OutsideTheSpace(f"suggested {value!r} for {name}, which is outside {distribution}")
