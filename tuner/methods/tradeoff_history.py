"""What samplers learn from where the objective has conditions or further objectives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tuner.core.front import Front
from tuner.methods.history import History, Observation
from tuner.record.state import RunState
from tuner.spec.space.configs import Configs

LATEST_TRIALS = 150
OLDER_TRIALS = 50


class Window:
    """Picks the latest trials and an even cover of the older ones' front, so that a suggestion's cost stops growing.

    Args:
        state: The run's record.
    """

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._front = Front(1 + len(state.tradeoffs.also))
        self._passed = 0  # how many trials have dropped out of the latest
        self._unfinished: list[int] = []  # the places of those that may still improve

    def places(self, numbers: Sequence[int] | np.ndarray) -> list[int]:
        """Returns the places of the trials to learn from, in a list of trials' numbers that grows only at its end."""
        first_latest = max(0, len(numbers) - LATEST_TRIALS)
        older = [*self._unfinished, *range(self._passed, first_latest)]
        self._passed = first_latest
        self._unfinished = []
        for place in older:
            trial = self._state.trials[numbers[place]]
            if not trial.state.is_finished:
                self._unfinished.append(place)
            elif self._state.front([trial]):
                self._front.add(place, self._state.objective_values(trial) or ())
                if len(self._front) > OLDER_TRIALS:
                    self._front.discard(self._front.most_crowded_first()[0])
        return [*sorted(self._front.members + self._unfinished), *range(first_latest, len(numbers))]


class TradeoffHistory(History):
    """Folds the trade-offs into one value, so that `tpe` and `gp` can follow them.

    A trial that breaks a condition has no value, like one that crashed. With further objectives, a trial's value falls
    with the number of trials that dominate it (Fonseca and Fleming 1993).
    """

    def __init__(self, configs: Configs, state: RunState) -> None:
        super().__init__(configs, state)
        self._window = Window(state)

    def __iter__(self) -> Iterator[Observation]:
        state = self._state
        observations = list(super().__iter__())
        if state.tradeoffs.also:
            observations = [observations[place] for place in self._window.places(list(self._observations))]
        points = {}
        for observation in observations:
            trial = state.trials[observation.number]
            if (values := state.objective_values(trial)) and not state.unmet(trial):
                points[observation.number] = np.array(values)
        rivals = np.array(list(points.values()))
        for observation in observations:
            point = points.get(observation.number)
            if point is None:
                yield replace(observation, value=None)
            elif state.tradeoffs.also:
                dominators = ((rivals >= point).all(axis=1) & (rivals > point).any(axis=1)).sum()
                yield replace(observation, value=-float(np.log1p(dominators)))
            else:
                yield observation
