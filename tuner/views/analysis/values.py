"""The value that a trial has for a key, whether it was tuned or came from the base."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from tuner.record.events import DriverStarted
from tuner.record.state import RunState
from tuner.record.text import without_empty_groups
from tuner.record.trials import TrialRecord
from tuner.spec.files.references import MISSING
from tuner.spec.space.injection import LOOP, InjectionTarget, TargetIndex


class TrialValues:
    """Looks keys up in the configs of a run's trials.

    Example:
        >>> TrialValues(state).shown(baseline)
        {'lr': 0.001, 'dropout': 0.1}
    """

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._targets: dict[str, InjectionTarget | None] = {}
        self._configs: dict[int, dict[str, Any]] = {}

    @cached_property
    def keys(self) -> list[str]:
        """Every key that any trial has set. Of keys that set the same places, it has one."""
        return list(dict.fromkeys(self._shown_keys.values()))

    def get(self, trial: TrialRecord, key: str) -> Any:
        """Returns the trial's value for a key of `allocate|KEY`, or MISSING if its config has no such key."""
        if key in trial.params:
            return trial.params[key]
        return self._in_config(trial, key)

    def _in_config(self, trial: TrialRecord, key: str) -> Any:
        target = self._target(key)
        if target is None:
            return MISSING
        if trial.number not in self._configs:
            self._configs[trial.number] = self._state.config(trial)
        return target.value_in(self._configs[trial.number], trial.origin.loop)

    def shown(self, trial: TrialRecord) -> dict[str, Any]:
        """Returns the trial's tuned values, with the base's for the keys that it left alone.

        A key that a sampled trial left alone because it took another branch is left out.
        """
        keys = self.keys
        if list(trial.params) == keys:  # as it is for most trials
            return without_empty_groups(trial.params)
        own = self._own_values(trial)
        if not trial.may_be_baseline and trial.origin.source != "added":
            keys = [key for key in keys if key in own or key not in self._conditional_keys]
        has_base_values = any(key not in own for key in keys)
        if has_base_values and self._state.drivers and (driver := self._state.last_trainer(trial)).command:
            keys = self._given_to_command(driver, trial, keys)
        values = {key: own[key] if key in own else self.get(trial, key) for key in keys}
        known = {key: value for key, value in values.items() if value is not MISSING}
        return without_empty_groups(known | own)

    def _own_values(self, trial: TrialRecord) -> dict[str, Any]:
        """Returns the values that the trial has set, each under the key that is shown for it."""
        own: dict[str, Any] = {}
        for key, value in trial.params.items():
            shown = self._shown_keys.get(key, key)
            # Where it has set a place twice, its config tells which key has won.
            own[shown] = self._in_config(trial, shown) if shown in own else value
        return own

    def _given_to_command(self, driver: DriverStarted, trial: TrialRecord, keys: list[str]) -> list[str]:
        """Returns the keys without those whose value in the base the command was never given."""
        # Here, since showing a task's run needs none of what it imports.
        from tuner.spec.commands.passing import Passing, passed_params

        passed = passed_params(driver, trial.params, self._state.config(trial))
        named = Passing.of(driver).named_paths
        given = []
        for key in keys:
            target = self._target(key)
            is_named = target is not None and target.overlaps_any(named)
            if key in passed or is_named or key.startswith(f"{LOOP}."):
                given.append(key)
        return given

    @cached_property
    def _shown_keys(self) -> dict[str, str]:
        """The key that is shown for each that was set. `lr` and `/lr` may set the same places, and the space's wins."""
        state = self._state
        keys = dict.fromkeys(key for trial in state.trials.values() for key in trial.params)
        if not state.drivers or state.has_optuna_objective:
            return {key: key for key in keys}
        tuned = {dimension["label"] for dimension in state.space.values()}
        places = {key: self._places(key) for key in keys}
        first: dict[object, str] = {}
        for key in sorted(keys, key=lambda key: key not in tuned):
            first.setdefault(places[key], key)
        return {key: first[places[key]] for key in keys}

    def _places(self, key: str) -> object:
        # A setting of the loop has only one key, and looking it up takes a slow import.
        target = None if key.startswith(f"{LOOP}.") else self._target(key)
        return target.paths if target else key

    @cached_property
    def _conditional_keys(self) -> set[str]:
        """The keys that only a branch sets, in the latest space that has them."""
        is_conditional: dict[str, bool] = {}
        for driver in self._state.drivers:
            dimensions = driver.space.values()
            is_conditional |= {dimension["label"]: True for dimension in dimensions}
            is_conditional |= {dimension["label"]: False for dimension in dimensions if not dimension["under"]}
        return {self._shown_keys.get(key, key) for key in is_conditional if is_conditional[key]}

    @cached_property
    def _index(self) -> TargetIndex:
        return TargetIndex(self._state.base)

    def _target(self, key: str) -> InjectionTarget | None:
        if key not in self._targets:
            try:
                self._targets[key] = self._index.find(key)
            except ValueError:
                self._targets[key] = None
        return self._targets[key]
