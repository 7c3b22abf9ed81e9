"""One of Optuna's samplers (Akiba et al. 2019), on a study that goes through `ask` and `tell` as in `optimize`.

The study holds the run's trials, and also the suggestions that were not trained, so its numbers may be higher than the
run's. The ledger has both, with the attributes that the sampler has set, so a new driver rebuilds the same study.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from optuna.distributions import BaseDistribution, check_distribution_compatibility
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from tuner.methods.history import History
from tuner.methods.optuna.asker import Asker, Proposal
from tuner.methods.optuna.background import QUICK_SECONDS, Background
from tuner.methods.optuna.frozen import Params, directions_of, distribution_of, frozen_trial, suggested_params
from tuner.methods.optuna.generators import Generators
from tuner.methods.optuna.host import Host, failure
from tuner.methods.optuna.space import OptunaSpace
from tuner.methods.optuna.study import SKIPPED, Storage, Study
from tuner.methods.samplers.base import IsUsable, Suggestion
from tuner.record.events import DriverStarted, ParamSuggested, StudyAttributesSet, StudyTrialAdded, TrialAttributesSet
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord
from tuner.record.values import fingerprint
from tuner.spec.search_file import SearchFile

NEGLIGIBLE_SHARE = 0.005  # of a trial's time


class OptunaSampler:
    """Asks a sampler for whole configs or, under an Optuna objective, for each value as its trial needs it.

    Args:
        sampler: The sampler.
        pruner: The search's pruner, if it has one. Under Hyperband, a sampler sees only its trial's bracket.
        spec: The search file.
        state: The run's record.
        space: Translates configs.
        host: The planner.
    """

    def __init__(
        self,
        sampler: BaseSampler,
        pruner: BasePruner | None,
        spec: SearchFile,
        state: RunState,
        space: OptunaSpace,
        host: Host,
    ) -> None:
        self._spec = spec
        self._state = state
        self._space = space
        self._host = host
        self._storage = Storage(spec.name, directions_of(state))
        self._storage.restore(state.study.user_attrs, state.study.system_attrs)
        self._study = Study(self._storage, sampler, pruner)
        self._background = Background()
        self._numbers: dict[int, int] = {}  # in the study, by the run's
        self._trials: dict[int | None, int | None] = {None: None}  # the reverse, with None for the study itself
        generators = Generators(self._study, self._storage, spec, is_resumed=bool(state.trials))
        self._asker = Asker(
            self._study, self._storage, spec, space, generators, lambda: self.is_stopped, self._trials.__contains__
        )
        self._told: dict[int, tuple[TrialState, list[float] | None]] = {}  # by the run's number
        self._changed: dict[int, TrialRecord] = {}
        self._proposal: Future[Proposal | None] | None = None
        self._offered: Proposal | None = None  # to become the run's next trial
        self._lapsed_stop: DriverStarted | None = None
        self._trial_seconds = 0.0
        # Under an Optuna objective:
        self._asked: dict[tuple[int, str], Future[Any]] = {}  # by the run's number and the parameter
        self._distributions: dict[str, BaseDistribution] = {}
        self._rebuild()

    @property
    def is_stopped(self) -> bool:
        """Whether `study.stop` has been called. That lapses when the file's `search` or `space` is changed."""
        return self._study.is_stopped or self._state.study.stopped_under is not self._lapsed_stop

    @property
    def is_slow(self) -> bool:
        """Whether a free worker would lose enough by waiting that suggestions are better made one trial ahead."""
        # The call under way counts too. The GP's first one imports torch, and comes after ten that took no time.
        seconds = max(self._asker.ask_seconds, self._background.seconds_busy)
        return seconds > max(QUICK_SECONDS, NEGLIGIBLE_SHARE * self._trial_seconds)

    def observe(self, trial: TrialRecord) -> None:
        """Takes note of a trial that is new or has changed."""
        self._changed[trial.number] = trial

    def sync(self, waiting: int | None = None) -> None:
        """Tells the sampler of the trials that have ended, and records what it has written into the study.

        Args:
            waiting: The trial whose worker is waiting for the sampler, if one is.
        """
        self._catch_up(waiting)
        self._record()

    def is_ready(self) -> bool:
        """Starts on the next suggestion, and returns whether `suggest` can be called. A failed sampler never is."""
        self._catch_up(None)
        may_wait = self._host.may_wait(None)
        if self._proposal is None:
            self._proposal = self._background.run(self._asker.propose, may_wait=may_wait, is_slow=self.is_slow)
        if may_wait:
            self._background.finish()
        is_done = self._proposal.done()
        if self._study.is_stopped or self._background.error:
            self._record()
        return is_done and self._background.error is None

    def suggest(self, history: History, rng: random.Random, is_usable: IsUsable) -> Suggestion | None:
        source = type(self._study.sampler).__name__ if self._spec.settings.search.sampler else None
        assert self._proposal
        proposal = self._proposal.result()
        self._proposal = None
        if proposal is None:
            return None
        assert proposal.candidate.point is not None
        # Other values may have given the same config. An objective's is empty, and always the same.
        if not (self._state.has_optuna_objective or proposal.is_repeat or is_usable(proposal.candidate.point)):
            self._background.run(partial(self._asker.skip, proposal.number), may_wait=self._host.may_wait(None))
            return None
        self._record()  # first, or after a crash the generators would give the trial's values again
        self._offered = proposal
        return Suggestion(proposal.candidate.point, source, proposal.candidate)

    def suggest_value(self, trial: TrialRecord, name: str, dimension: dict[str, Any]) -> None:
        """Starts on a value for an Optuna objective, or records it if it is ready. Call it until the trial has it.

        Raises:
            ValueError: If the objective asks for something that Optuna would refuse.
        """
        key = trial.number, name
        if key not in self._asked:
            distribution = distribution_of(dimension)
            with _with_hint(name, "If you have edited its `suggest` call, add --name NEW."):
                check_distribution_compatibility(self._distributions.setdefault(name, distribution), distribution)
            if name in trial.origin.params:
                with _with_hint(name, "Correct the value that `runs` or `tuner add` gives it."):
                    distribution.to_internal_repr(trial.origin.params[name])
            self._catch_up(trial.number)
            call = partial(self._asker.next_value, self._numbers[trial.number], name, distribution)
            self._asked[key] = self._background.run(call, may_wait=self._host.may_wait(trial.number))
        is_done = self._asked[key].done()
        self._record()
        if is_done and self._background.error is None:
            value = self._asked.pop(key).result()
            self._host.write(ParamSuggested(trial=trial.number, repeat=0, name=name, value=value, dimension=dimension))

    def _rebuild(self) -> None:
        record = self._state.study
        written_space = self._spec.document.data.get("space") or {}
        search = self._spec.settings.search.model_dump(mode="json")
        stop = record.stopped_under
        if stop and (stop.settings["search"], stop.written_space) != (search, written_space):
            self._lapsed_stop = stop
        for number, (added, driver) in sorted(record.trials.items()):
            params = None
            if added.params and driver.written_space == written_space:
                params = self._space.with_distributions(added.params)
            if added.trial in self._state.trials:
                trial = self._state.trials[added.trial]
                self._add(trial, params or self._space.params_of(trial), number)
            elif params:
                self._storage.append(self._asker.skipped(params, added.system_attrs, added.repeats), number)

    def _add(self, trial: TrialRecord, params: Params, number: int) -> int:
        """Adds one of the run's trials to the study. It counts as running until the sampler has been told of it."""
        recorded = self._frozen(trial, params)
        if trial.was_told and recorded.state.is_finished():
            self._told[trial.number] = recorded.state, recorded.values
        else:
            recorded.state = TrialState.RUNNING
            recorded.values = None
            recorded.datetime_complete = None
        if self._state.has_optuna_objective and trial.origin.params:
            recorded.system_attrs["fixed_params"] = trial.origin.params  # as `enqueue_trial` does
        number = self._storage.append(recorded, number)
        self._link(trial, number)
        self._asker.by_params.setdefault(fingerprint(params.values), number)
        self._distributions |= params.distributions
        return number

    def _link(self, trial: TrialRecord, number: int) -> None:
        self._numbers[trial.number] = number
        self._trials[number] = trial.number

    def _frozen(self, trial: TrialRecord, params: Params) -> FrozenTrial:
        recorded = frozen_trial(self._state, trial, params)
        if not self._space.holds(trial):  # with none of the parameters, it would leave samplers no shared ones
            recorded.system_attrs[SKIPPED] = True
            if recorded.state.is_finished():
                recorded.state = TrialState.FAIL
                recorded.values = None
        return recorded

    def _catch_up(self, waiting: int | None) -> None:
        changed = self._changed
        self._changed = {}
        for trial in changed.values():
            if trial.number not in self._numbers:
                self._on_new_trial(trial)
            number = self._numbers[trial.number]
            recorded = self._frozen(trial, suggested_params(trial))
            self._storage.update(number, recorded)
            ending = recorded.state, recorded.values
            if recorded.state.is_finished() and self._told.get(trial.number) != ending:
                self._told[trial.number] = ending
                self._trial_seconds = trial.seconds_held
                call = partial(self._asker.tell_of, trial.number, number, *ending)
                self._background.run(call, may_wait=self._host.may_wait(waiting))

    def _on_new_trial(self, trial: TrialRecord) -> None:
        offered = self._offered
        if offered and offered.candidate.params == trial.origin.params:
            self._offered = None
            number = offered.number
            self._link(trial, number)
        else:
            number = self._add(trial, self._space.params_of(trial), trial.number)
        params = {} if self._state.has_optuna_objective else self._storage.get_trial(number).params
        self._asker.unrecorded.append(StudyTrialAdded(number=number, trial=trial.number, params=params))

    def _record(self) -> None:
        # Taken first, so that a trial is never on record as told without what the sampler wrote on hearing of it.
        events = [self._asker.unrecorded.popleft() for _ in range(len(self._asker.unrecorded))]
        for number, attributes in self._storage.take_changes(self._trials).items():
            if (trial := self._trials[number]) is None:
                self._host.write(StudyAttributesSet(**attributes))  # type: ignore[arg-type]
            else:
                self._host.write(TrialAttributesSet(trial=trial, repeat=0, **attributes))  # type: ignore[arg-type]
        for event in events:
            self._host.write(event)
        if self._study.is_stopped and self._state.study.stopped_under is self._lapsed_stop:
            self._host.write(StudyAttributesSet(stops=True))
        if self._background.error:
            self._host.halt(failure(self._study.sampler, self._background.error))


@contextmanager
def _with_hint(name: str, hint: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {str(error).removesuffix('.')}. {hint}") from None
