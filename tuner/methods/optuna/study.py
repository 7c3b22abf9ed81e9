"""An in-memory study that is filled from the record, and notes what a sampler or a pruner writes into it."""

from __future__ import annotations

import copy
import logging
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

import optuna
from optuna.pruners import BasePruner, NopPruner
from optuna.samplers import BaseSampler, RandomSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from tuner.record.study import CONSTRAINTS, recordable

STUDY = 0  # the id of a storage's one study
SKIPPED = "tuner:skipped"  # a system attribute of the study's trials that tell nothing new
Attributes = dict[str, dict[str, Any]]  # under `user_attrs` and `system_attrs`


class Storage(optuna.storages.InMemoryStorage):
    """The storage of one study, in which a trial's id is its number."""

    def __init__(self, name: str, directions: Sequence[str]) -> None:
        super().__init__()
        self.name = name
        self._changes: dict[int | None, Attributes] = {}  # by the trial's number; None is the study
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(logging.WARNING)  # or it would announce the study
        self.create_new_study([StudyDirection[direction.upper()] for direction in directions], name)
        optuna.logging.set_verbosity(verbosity)

    @property
    def size(self) -> int:
        """The number of trials."""
        return self._max_trial_id + 1

    def restore(self, user_attrs: dict[str, Any], system_attrs: dict[str, Any]) -> None:
        """Sets attributes of the study that are on record already."""
        for key, value in user_attrs.items():
            super().set_study_user_attr(STUDY, key, value)
        for key, value in system_attrs.items():
            super().set_study_system_attr(STUDY, key, value)

    def append(self, trial: FrozenTrial, number: int) -> int:
        """Adds a trial under this number or, if that is taken, under the next. Empty failed trials fill any gap."""
        with self._lock:
            while self.size < number:
                self.create_new_trial(STUDY, optuna.create_trial(state=TrialState.FAIL, system_attrs={SKIPPED: True}))
            return self.create_new_trial(STUDY, trial)

    def update(self, number: int, recorded: FrozenTrial) -> None:
        """Gives a trial what the record has learned of it, short of its ending."""
        with self._lock:
            trial = copy.copy(self.get_trial(number))  # others may be reading the original
            constraints = {key: value for key, value in recorded.system_attrs.items() if key.startswith(CONSTRAINTS)}
            trial.system_attrs = recorded.system_attrs | trial.system_attrs | constraints
            trial.user_attrs = trial.user_attrs | recorded.user_attrs
            trial.params = trial.params | recorded.params
            trial.distributions = trial.distributions | recorded.distributions
            trial.intermediate_values = recorded.intermediate_values
            self._set_trial(number, trial)

    def take_changes(self, numbers: Container[int | None]) -> dict[int | None, Attributes]:
        """Returns the attributes that have been set since they were last taken, of these trials or of the study."""
        with self._lock:
            return {number: self._changes.pop(number) for number in list(self._changes) if number in numbers}

    def check_trial_is_updatable(self, trial_id: int, trial_state: TrialState) -> None:
        """Lets a finished trial change, since a run may train one again."""

    def set_trial_system_attr(self, trial_id: int, key: str, value: Any) -> None:
        super().set_trial_system_attr(trial_id, key, value)
        self._note(trial_id, "system_attrs", key, value)

    def set_trial_user_attr(self, trial_id: int, key: str, value: Any) -> None:
        super().set_trial_user_attr(trial_id, key, value)
        self._note(trial_id, "user_attrs", key, value)

    def set_study_system_attr(self, study_id: int, key: str, value: Any) -> None:
        super().set_study_system_attr(study_id, key, value)
        self._note(None, "system_attrs", key, value)

    def set_study_user_attr(self, study_id: int, key: str, value: Any) -> None:
        super().set_study_user_attr(study_id, key, value)
        self._note(None, "user_attrs", key, value)

    def _note(self, number: int | None, kind: str, key: str, value: Any) -> None:
        with self._lock:
            self._changes.setdefault(number, defaultdict(dict))[kind][key] = recordable(value)


class Study(optuna.Study):
    """A study that a sampler can stop although no `optimize` is running."""

    def __init__(self, storage: Storage, sampler: BaseSampler | None = None, pruner: BasePruner | None = None) -> None:
        super().__init__(storage.name, storage, sampler or RandomSampler(), pruner or NopPruner())
        self.is_stopped = False

    def stop(self) -> None:
        self.is_stopped = True

    def _get_trials(
        self, deepcopy: bool = True, states: Container[TrialState] | None = None, use_cache: bool = False
    ) -> list[FrozenTrial]:
        # Only `ask` and `tell` clear the cache, and trials change here in other ways too.
        return super()._get_trials(deepcopy, states, use_cache=False)
