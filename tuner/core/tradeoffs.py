"""What a search weighs besides its objective: further objectives, and conditions on metrics."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tuner.core.conditions import Condition, Metrics, parse_conditions
from tuner.core.objective import Objective


@dataclass(frozen=True, slots=True)
class Tradeoffs:
    """The `also` and `subject_to` of a search's objective. It is false if there are neither."""

    also: tuple[Objective, ...] = ()
    conditions: tuple[Condition, ...] = ()

    @classmethod
    def of(cls, objective: Mapping[str, Any]) -> Tradeoffs:
        """Reads them from the `objective` block of validated settings, as the record holds it."""
        also = [Objective(further["metric"], further["mode"]) for further in objective.get("also", ())]
        conditions = [condition for text in objective.get("subject_to", ()) for condition in parse_conditions(text)]
        return cls(tuple(also), tuple(conditions))

    def __bool__(self) -> bool:
        return bool(self.also or self.conditions)

    @property
    def metrics(self) -> list[str]:
        """The names of the metrics that they depend on."""
        names = [objective.metric for objective in self.also]
        names += [name for condition in self.conditions for name in condition.metrics]
        return list(dict.fromkeys(names))

    def unmet(self, metrics: Metrics) -> list[Condition]:
        """Returns the conditions that the metrics break, or do not show to hold."""
        return [condition for condition in self.conditions if not condition.holds(metrics)]

    def further_values(self, metrics: Metrics) -> tuple[float, ...] | None:
        """Returns the further objectives, signed so that higher is better, or None if any is unknown."""
        values = []
        for objective in self.also:
            value = metrics.get(objective.metric)
            if value is None:
                return None
            values.append(objective.signed(value))
        return tuple(values)
