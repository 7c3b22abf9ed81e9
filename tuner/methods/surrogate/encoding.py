"""Points of a space as arrays: rows of positions, with a column for each dimension, and features for the models."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from tuner.spec.space.dimensions import Dimension, Point, Space
from tuner.spec.space.distributions import Choice, Range

STEP_WIDTHS = (0.03, 0.09, 0.18)  # standard deviations, as shares of a range
REDRAW_CHANCES = (0.05, 0.15, 0.3)  # for an unordered choice, beside each of those
MOVED_SHARE = 0.7  # of the dimensions, in a step
PRIOR_MARGIN = 0.02
MAX_SNAPPED_VALUES = 100  # later values of a stepped range lie so close together that it is as good as continuous
OVERSHOOT = 0.3  # puts many global candidates on an edge, which is where a trend leads


def is_unordered(dimension: Dimension) -> bool:
    """Returns whether the dimension is a choice in which neighbours are no more alike than others."""
    distribution = dimension.distribution
    return isinstance(distribution, Choice) and (bool(dimension.branches) or not distribution.is_ordered)


def margin(dimension: Dimension) -> float:
    """Returns how far to keep from a range's ends. They are worth trying, unless a prior calls them unlikely."""
    return PRIOR_MARGIN if getattr(dimension.distribution, "prior", None) else 0.0


class Encoding:
    """Converts points to and from arrays, and draws many at once. Dimensions with a single value are left out."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.dimensions = [dimension for dimension in space.dimensions.values() if dimension.distribution.size > 1]
        self._column = {dimension.id: column for column, dimension in enumerate(self.dimensions)}
        self._sizes = np.array([dimension.distribution.size for dimension in self.dimensions], dtype=float)
        self._is_unordered = np.array([is_unordered(dimension) for dimension in self.dimensions], dtype=bool)
        self._margins = np.array([margin(dimension) for dimension in self.dimensions])
        widths = np.where(self._is_unordered, self._sizes, 1).astype(int)
        self.groups = np.repeat(np.arange(len(widths)), widths)  # the dimension of each feature

    def row(self, point: Point) -> np.ndarray:
        """Returns the point's positions, with NaN for each dimension that it lacks."""
        return np.array([point.get(dimension.id, np.nan) for dimension in self.dimensions])

    def point(self, row: np.ndarray) -> Point:
        """Returns the positions of those dimensions that the row's branches make active."""
        return self.space.draw(lambda dimension: float(row[self._column[dimension.id]]))

    def anywhere(self, count: int, rng: np.random.Generator, overshoot: float = 0) -> np.ndarray:
        """Draws rows evenly. Draws reach `overshoot` beyond each end of a range, and are then moved onto that end."""
        reach = np.where(self._is_unordered | (self._margins > 0), 0, overshoot)
        return self.clip(rng.uniform(-reach, 1 + reach, (count, len(self.dimensions))))

    def near(self, centres: np.ndarray, count: int, rng: np.random.Generator, share: float = MOVED_SHARE) -> np.ndarray:
        """Draws variations of the centres. Each steps in about `share` of the dimensions, and in at least one."""
        rows = centres[rng.integers(len(centres), size=count)]
        size = rng.integers(len(STEP_WIDTHS), size=(count, 1))
        lots = rng.random(rows.shape)
        moves = (lots < share) | (lots == lots.min(axis=1, keepdims=True))
        widths = np.maximum(np.take(STEP_WIDTHS, size), 0.5 / self._sizes)  # enough to reach an integer's neighbour
        steps = rng.standard_normal(rows.shape) * widths * (moves & ~self._is_unordered)
        is_redrawn = np.isnan(rows) | (self._is_unordered & (rng.random(rows.shape) < np.take(REDRAW_CHANCES, size)))
        return self.clip(np.where(is_redrawn, rng.random(rows.shape), rows + steps))

    def cross(self, own: np.ndarray, others: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draws rows that take each position from one of two parents, of which one is from each set."""
        first = own[rng.integers(len(own), size=count)]
        second = others[rng.integers(len(others), size=count)]
        rows = np.where(rng.random(first.shape) < 0.5, first, second)
        return self.clip(np.where(np.isnan(rows), rng.random(rows.shape), rows))

    def clip(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(np.clip(rows, self._margins, 1 - self._margins))

    def snap(self, rows: np.ndarray) -> np.ndarray:
        """Moves all the positions that give one value of a stepped range, such as an integer, onto a single one."""
        rows = rows.copy()
        for column, (centres, ends) in self._steps.items():
            positions = rows[:, column]
            is_inside = (positions >= 0) & (positions <= ends[-1])
            rows[is_inside, column] = centres[ends[:-1].searchsorted(positions[is_inside])]
        return rows

    @cached_property
    def _steps(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """For the column of each stepped range, the positions of its values, and where each one's share ends."""
        steps = {}
        for column, dimension in enumerate(self.dimensions):
            span = dimension.distribution
            if isinstance(span, Range) and span.step:
                values = span.low + span.step * np.arange(min(span.size, MAX_SNAPPED_VALUES))
                position_of = np.vectorize(span.extrapolated_position)
                steps[column] = position_of(values), position_of(values + span.step / 2)
        return steps

    def features(self, rows: np.ndarray) -> np.ndarray:
        """Returns the models' inputs. An unordered choice takes a column for each option."""
        columns = [np.empty((len(rows), 0))]
        for column, dimension in enumerate(self.dimensions):
            is_active = self._is_active(rows, dimension)
            size = self._sizes[column]
            if self._is_unordered[column]:
                is_chosen = self._index(rows, column)[:, None] == np.arange(size)
                columns.append(0.5 * (is_chosen & is_active[:, None]))
                continue
            position = rows[:, column]
            if isinstance(dimension.distribution, Choice):  # all positions that give one value are one config
                position = (self._index(rows, column) + 0.5) / size
            columns.append(np.where(is_active, position, 0.5)[:, None])
        return np.hstack(columns)

    def _is_active(self, rows: np.ndarray, dimension: Dimension) -> np.ndarray:
        is_active = np.ones(len(rows), dtype=bool)
        for name, branch in dimension.under.items():
            if name in self._column:
                is_active &= self._index(rows, self._column[name]) == branch
        return is_active

    def _index(self, rows: np.ndarray, column: int) -> np.ndarray:
        size = self._sizes[column]
        return np.asarray(np.minimum(np.floor(rows[:, column] * size), size - 1))
