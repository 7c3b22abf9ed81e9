"""Runs a task's `start_epoch`, and runs it again on a resume just as it ran the first time."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from tuner.training.counters import Counters
from tuner.training.intervals import IntervalTriggers
from tuner.training.randomness import random_state, restore_random_state
from tuner.training.state.registry import StateRegistry
from tuner.training.state.serializer import StateSerializer

EpochStart = dict[str, Any]  # the counters, plain values and random states that one call of `start_epoch` saw


class EpochHook:
    """Remembers what is needed to start the current epoch a second time.

    Args:
        start_epoch: Calls the task's `start_epoch`.
        is_overridden: Returns whether the task has a `start_epoch` of its own.
        registry: The task's state.
        serializer: Saves and restores that.
        counters: The trial's counters, which show their earlier values during a replay.
        triggers: The state of `trial.every`, likewise.
    """

    def __init__(
        self,
        *,
        start_epoch: Callable[[], None],
        is_overridden: Callable[[], bool],
        registry: StateRegistry,
        serializer: StateSerializer,
        counters: Counters,
        triggers: IntervalTriggers,
    ) -> None:
        self.is_overridden = is_overridden
        self._start_epoch = start_epoch
        self._registry = registry
        self._serializer = serializer
        self._counters = counters
        self._triggers = triggers
        self._latest: EpochStart | None = None
        self._loaders_made: dict[str, EpochStart] = {}  # by the loader's name
        self._generators_at_open: dict[str, Any] = {}  # the task's own, which a sampler or a stream may draw from
        self._values_at_open: dict[str, Any] = {}  # such as a stream's own count of its passes

    def start(self) -> None:
        """Prepares a new epoch, whose iterator is made next."""
        self._run()
        self._note_opening()

    def replay(self, state: dict[str, Any]) -> None:
        """Runs `start_epoch` again for each epoch in which it made something that a checkpoint does not hold."""
        # A loader is never saved, so that includes an earlier epoch in which it made one.
        starts = {start["epochs"]: start for start in state["loaders_made"].values()}
        if state["is_open"] and state["start"]:
            starts[state["epochs"]] = state["start"]
        for epoch in sorted(starts):
            self._run_again(starts[epoch])

    def rewind(self, state: dict[str, Any]) -> None:
        """Gives generators and data sets the state that they had when the current epoch's iterator was made."""
        self._registry.load_states(state["generators_at_open"])
        self._serializer.outer_values.restore(state["values_at_open"])
        self._note_opening()

    def state_dict(self) -> dict[str, Any]:
        return {
            "start": self._latest,
            "loaders_made": dict(self._loaders_made),
            "generators_at_open": self._generators_at_open,
            "values_at_open": self._values_at_open,
        }

    def _note_opening(self) -> None:
        self._generators_at_open = self._registry.generator_states()
        self._values_at_open = self._serializer.outer_values.save()

    def _run(self) -> None:
        if not self.is_overridden():
            return
        registry = self._registry
        self._latest = {
            "epochs": self._counters.epochs,
            "steps": self._counters.steps,
            "random": random_state(),
            "generators": registry.generator_states(),
            "gates": dict(self._triggers.by_call),
            "plain_values": self._serializer.plain_values(),
        }
        loaders_before = set(registry.loaders)
        names_before = registry.late_names()
        self._start_epoch()
        self._latest["removed"] = sorted(names_before - registry.late_names())[:1]
        for loader in set(registry.loaders) - loaders_before:
            if name := registry.names.get(id(loader)):
                self._loaders_made[name] = self._latest

    def _run_again(self, start: EpochStart) -> None:
        """Runs `start_epoch` with the counters, values and random numbers that it had. The caller does the rest."""
        steps = self._counters.steps
        self._counters.epochs = start["epochs"]
        self._counters.steps = start["steps"]
        self._triggers.by_call = dict(start["gates"])
        self._registry.load_states(start["generators"])
        if start["plain_values"]:
            self._serializer.load_plain_values(start["plain_values"])
        if start["random"]:
            restore_random_state(start["random"])
        try:
            self._run()
        except (AttributeError, LookupError, TypeError) as error:
            if not start.get("removed"):
                raise
            self._latest = start
            self._registry.discover()
            warnings.warn(
                f"start_epoch ran again on a resume, and stopped with {error!r}, since its first run had removed "
                f"self.{start['removed'][0]}. The saved state is restored, but the rest of start_epoch did not run.",
                stacklevel=1,
            )
        self._counters.steps = steps
