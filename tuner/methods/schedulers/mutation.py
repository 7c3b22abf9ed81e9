"""How population-based training changes a parent's values, and which of them it may change."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any

from tuner.core.progress import START, Progress
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord
from tuner.spec.space.configs import Candidate, Configs
from tuner.spec.space.dimensions import Dimension, Point
from tuner.spec.space.distributions import Choice, Distribution
from tuner.spec.space.injection import Assignment, TargetIndex

STEP = 0.07  # the spread of a mutation, as a share of the key's range on its own scale
REDRAW_CHANCE = 0.25  # that a key takes any value of its range instead, which small steps would take too long to reach
MAX_TRIES = 50  # to find values that are new and meet the constraints
LINEAGE_KEYS = ("length", "evaluate_every", "seed")  # the loop settings that a fork has to share with its parent


def _moved(distribution: Distribution, position: float | None, rng: random.Random) -> float:
    """Returns a position near this one, or sometimes any. The value may stay the same if it is one of few."""
    if position is None or rng.random() < REDRAW_CHANCE:
        return distribution.random_position(rng.random())
    if isinstance(distribution, Choice) and not distribution.is_ordered:
        return position
    moved = rng.gauss(position, max(STEP, 0.5 / distribution.size))
    return abs(1 - abs(1 - moved) % 2)  # reflected at the ends, where values would otherwise pile up


class Mutator:
    """Makes variants of a trial's config. The branch of a `nested|` choice always stays.

    Args:
        configs: The base config and the search space.
        state: The run, which knows what probes have shown of each key.
    """

    def __init__(self, configs: Configs, state: RunState) -> None:
        self._configs = configs
        self._state = state
        self._index = TargetIndex(configs.base)
        self._dimensions: dict[int, list[Dimension]] = {}  # by trial

    def unprobed(self, trial: TrialRecord, at: Progress | None = None) -> list[Dimension]:
        """Returns the dimensions of which it is not known whether a fork may change them, at the latest checkpoint."""
        state = self._state
        at = at or (trial.checkpoints[-1].at if trial.checkpoints else START)
        return [
            dimension
            for dimension in self._tuned(trial)
            if dimension.id not in state.why_fixed or at.comes_after(state.probed_until.get(dimension.id, at))
        ]

    def mutable(self, trial: TrialRecord) -> list[Dimension]:
        """Returns the trial's dimensions whose new values are known to take effect in a fork."""
        unknown = {dimension.id for dimension in self.unprobed(trial)}
        known = (dimension for dimension in self._tuned(trial) if dimension.id not in unknown)
        return [dimension for dimension in known if self._state.why_fixed[dimension.id] is None]

    def mutated(self, parent: TrialRecord, rng: random.Random) -> Candidate | None:
        """Returns a config near the parent's, or None if none is allowed."""
        for _ in range(MAX_TRIES):
            moves = {
                dimension.id: _moved(dimension.distribution, self._position(parent, dimension), rng)
                for dimension in self.mutable(parent)
            }
            if candidate := self._variant(parent, moves):
                return candidate
        return None

    def far_variants(self, trial: TrialRecord, dimension: Dimension) -> list[Candidate]:
        """Returns configs that differ from the trial's in one key, by enough to show what that key does."""
        distribution = dimension.distribution
        if isinstance(distribution, Choice):
            groups = [[position] for position in distribution.positions()]
        else:
            # The first that the constraints allow, from each end. A step may reach zero, which can leave a layer out.
            rising = [share / 100 for share in range(1, 100, 7)]
            groups = [rising, rising[::-1]]
            if not distribution.step:
                groups = [rising if (self._position(trial, dimension) or 0) > 0.5 else rising[::-1]]
        found = []
        for positions in groups:
            variants = (self._variant(trial, {dimension.id: position}) for position in positions)
            if variant := next(filter(None, variants), None):
                found.append(variant)
        return found

    def _variant(self, trial: TrialRecord, moves: Point) -> Candidate | None:
        """Returns the trial's config with some dimensions moved, or None if that is the same or is not allowed."""
        values = {}
        for name, position in moves.items():
            dimension = self._configs.space.dimensions[name]
            values[dimension.label] = dimension.distribution.value_at(position)
        candidate = self._with_values(trial, values, trial.origin.point and trial.origin.point | moves)
        if not self._configs.allows(candidate) or candidate.identity == self._with_values(trial, {}).identity:
            return None
        if any(candidate.loop[key] != trial.origin.loop[key] for key in LINEAGE_KEYS):
            return None
        return candidate

    def _with_values(self, trial: TrialRecord, values: Mapping[str, Any], point: Point | None = None) -> Candidate:
        """Goes by the trial's values and not by its point, since an entry of `runs` may set keys outside the space."""
        params = {**trial.params, **values}
        return self._configs.assign([Assignment(self._index.find(key), value) for key, value in params.items()], point)

    def _position(self, trial: TrialRecord, dimension: Dimension) -> float | None:
        assert dimension.target
        return dimension.distribution.position_of(self._with_values(trial, {}).value_at(dimension.target))

    def _tuned(self, trial: TrialRecord) -> list[Dimension]:
        """Returns the dimensions with several values that are active in the trial's branches."""
        if trial.number not in self._dimensions:
            space = self._configs.space
            known = trial.origin.point or space.locate(self._with_values(trial, {}).value_at) or {}
            active = [space.dimensions[name] for name in space.draw(lambda dimension: known.get(dimension.id, 0.5))]
            by_key = {}
            for dimension in sorted(active, key=lambda dimension: dimension.depth):  # the deepest entry sets a key
                if dimension.target and dimension.under.keys() <= known.keys():
                    by_key[dimension.label] = dimension
            self._dimensions[trial.number] = [entry for entry in by_key.values() if entry.distribution.size > 1]
        return self._dimensions[trial.number]
