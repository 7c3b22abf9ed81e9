"""Which parameters matter, from a model of the score.

A parameter's importance is its total effect: the share of the model's variance that goes when the parameter is held
fixed. It is taken evenly over the ranges that were tried, so it does not depend on where the sampler spent its trials.
See Saltelli et al. 2010, "Variance based sensitivity analysis of model output", for Jansen's estimator.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np
from threadpoolctl import threadpool_limits

from tuner.record.text import counted
from tuner.views.analysis.final_scores import FinalScore
from tuner.views.analysis.parameters import Parameter

if TYPE_CHECKING:
    from tuner.views.analysis.regression import Regression

MIN_TRIALS = 8
MAX_TRIALS = 200  # the model's cost grows with their cube
MIN_DIVERGED = 3
FOLDS = 5
SAMPLES = 1024
# These two are shares of the variance of scores that the model was not fitted to.
MIN_EXPLAINED = 0.2
WELL_EXPLAINED = 0.5
LUCKY_TRIALS = 5  # a model of pure noise can explain as much as this many trials' share of the variance
MAX_CORRELATION = 0.95
MIN_SHARE = 0.02  # below this, a parameter is not known to matter


class ScoreModel:
    """Predicts the final score of a config. A config is a row with a position for each parameter, or NaN if inactive.

    The position of an unordered choice is the index of its option.

    Attributes:
        rows: The config of each trial, by its number.
        explained: The share of the scores' variance that cross-validation predicted.
    """

    def __init__(self, parameters: list[Parameter], scores: dict[int, FinalScore]) -> None:
        self.parameters = parameters
        self.rows = _rows_of(parameters, list(scores))
        widths = [1 if each.is_ordered else len(each.options or ()) for each in parameters]
        self._groups = np.repeat(np.arange(len(parameters)), widths)

        numbers = list(scores)[:: math.ceil(len(scores) / MAX_TRIALS)]
        self._features = self._encode(np.array([self.rows[number] for number in numbers]))
        self._estimated = np.array([scores[number].estimated_share for number in numbers])
        values = np.array([scores[number].value for number in numbers])
        values /= np.abs(values).max() or 1
        self.explained = self._cross_validate(values)
        if self.explained < WELL_EXPLAINED:  # as when a few exploded losses dwarf all the other differences
            compressed = _compressed(values)
            if (explained := self._cross_validate(compressed)) > self.explained:
                self.explained = explained
                values = compressed
        self._regression = self._fit(values, np.ones(len(values), dtype=bool))

    def predict(self, rows: np.ndarray) -> np.ndarray:
        """Returns the score of each config, on a scale of the model's own on which higher is better."""
        return np.asarray(self._regression.predict(self._encode(rows)))

    def total_effects(self) -> np.ndarray:
        """Returns how much the score changes, as a mean square, when each parameter alone is drawn anew."""
        rng = np.random.default_rng(0)
        rows = self._draw(rng)
        redrawn = self._draw(rng)
        scores = self.predict(self._without_inactive(rows))
        effects = []
        for column in range(len(self.parameters)):
            changed = rows.copy()
            changed[:, column] = redrawn[:, column]
            effects.append(np.mean((self.predict(self._without_inactive(changed)) - scores) ** 2))
        return np.array(effects)

    def _fit(self, values: np.ndarray, is_used: np.ndarray) -> Regression:
        from tuner.views.analysis.regression import Regression  # scipy is slow to import, and small runs need none

        return Regression(self._features[is_used], self._groups, values[is_used], self._estimated[is_used])

    def _cross_validate(self, values: np.ndarray) -> float:
        folds = np.arange(len(values)) % FOLDS
        predicted = np.empty(len(values))
        for fold in range(FOLDS):
            is_held_out = folds == fold
            predicted[is_held_out] = self._fit(values, ~is_held_out).predict(self._features[is_held_out])
        return float(1 - np.mean((predicted - values) ** 2) / (values.var() or math.inf))

    def _encode(self, rows: np.ndarray) -> np.ndarray:
        """Gives an unordered choice a column for each option, and puts an inactive range in its middle."""
        columns = []
        for parameter, positions in zip(self.parameters, rows.T, strict=True):
            if parameter.is_ordered:
                columns.append(np.nan_to_num(positions, nan=0.5)[:, None])
            else:
                columns.append(0.5 * (positions[:, None] == np.arange(len(parameter.options or ()))))
        return np.hstack(columns)

    def _draw(self, rng: np.random.Generator) -> np.ndarray:
        tried = np.array(list(self.rows.values()))
        columns = []
        for parameter, positions in zip(self.parameters, tried.T, strict=True):
            distinct = np.unique(positions[~np.isnan(positions)])
            if parameter.options is None and len(distinct) > 2:
                columns.append(rng.uniform(distinct[0], distinct[-1], SAMPLES))
            else:
                columns.append(rng.choice(distinct, SAMPLES))
        return np.column_stack(columns)

    def _without_inactive(self, rows: np.ndarray) -> np.ndarray:
        columns = {parameter.id: column for column, parameter in enumerate(self.parameters)}
        active = rows.copy()
        for column, parameter in enumerate(self.parameters):
            for choice, branch in parameter.under.items():
                if choice in columns:
                    active[rows[:, columns[choice]] != branch, column] = np.nan
        return active


def _rows_of(parameters: list[Parameter], numbers: list[int]) -> dict[int, np.ndarray]:
    columns = []
    for parameter in parameters:
        values = [float(parameter.values.get(number, math.nan)) for number in numbers]
        columns.append(parameter.positions(values) if parameter.is_ordered else values)
    return dict(zip(numbers, np.column_stack(columns), strict=True))


def _compressed(values: np.ndarray) -> np.ndarray:
    """Returns scores in the same order, with the distance of the worst ones from the best on a logarithmic scale."""
    gaps = values.max() - values
    typical = np.median(gaps[gaps > 0]) if gaps.any() else 1
    return np.asarray(-np.log1p(gaps / typical))


@dataclass(frozen=True)
class Importance:
    """How much each parameter matters.

    Attributes:
        shares: Shares that add up to 1, by the parameter's label and with the largest first. It is empty if the trials
            cannot tell.
        why_unknown: Why they cannot, as a sentence.
        model: The model that the shares come from.
    """

    shares: dict[str, float] = field(default_factory=dict)
    why_unknown: str | None = None
    model: ScoreModel | None = None

    def rises_towards(self, parameter: Parameter, trial: int, *, is_upper: bool, width: float) -> bool:
        """Returns whether the parameter matters, and the model has the score still rising at one end of its range.

        Args:
            parameter: An ordered parameter.
            trial: The number of the trial whose values the other parameters keep.
            is_upper: Which end to look at.
            width: The share of the range over which the rise is taken.
        """
        if self.model is None or self.shares.get(parameter.label, 0) < MIN_SHARE:
            return False
        rows = np.array([self.model.rows[trial]] * 2)
        rows[:, self.model.parameters.index(parameter)] = (1, 1 - width) if is_upper else (0, width)
        at_the_edge, further_in = self.model.predict(rows)
        return bool(at_the_edge > further_in)


def _cannot_tell(why: str) -> Importance:
    return Importance(why_unknown=f"These trials cannot tell which parameters matter: {why}.")


def _confounded_pair(model: ScoreModel, shares: dict[str, float]) -> tuple[str, str] | None:
    """Returns two parameters that always changed together, if either seems to matter."""
    rows = np.array(list(model.rows.values()))
    columns = zip(model.parameters, rows.T, strict=True)
    always_active = [(each.label, positions) for each, positions in columns if not np.isnan(positions).any()]
    for (first, first_positions), (second, second_positions) in combinations(always_active, 2):
        matters = max(shares[first], shares[second]) >= MIN_SHARE
        if matters and abs(np.corrcoef(first_positions, second_positions)[0, 1]) > MAX_CORRELATION:
            return first, second
    return None


def importance_of(parameters: list[Parameter], scores: dict[int, FinalScore]) -> Importance:
    """Ranks a run's parameters, unless the model fails to predict trials that it was not fitted to.

    Args:
        parameters: From `parameters_of`.
        scores: From `final_scores`.
    """
    survivors = {number: score for number, score in scores.items() if not score.has_diverged}
    # Trials that diverge count as the worst, unless they are so few or so scattered that it may have been chance.
    if len(scores) - len(survivors) >= MIN_DIVERGED:
        importance = _rank(parameters, scores)
        if importance.shares:
            return importance
    return _rank(parameters, survivors)


def _rank(parameters: list[Parameter], scores: dict[int, FinalScore]) -> Importance:
    parameters = [each for each in parameters if len({each.values[n] for n in each.values.keys() & scores.keys()}) > 1]
    if len(scores) < MIN_TRIALS:
        return _cannot_tell(f"that takes {MIN_TRIALS} with a score, and the run has {len(scores)}")
    if not parameters:
        return _cannot_tell("they differ in no parameter of the space")
    if len({score.value for score in scores.values()}) == 1:
        return _cannot_tell("they all scored the same")

    with threadpool_limits(1):
        model = ScoreModel(parameters, scores)
        effects = model.total_effects()
    if model.explained < max(MIN_EXPLAINED, LUCKY_TRIALS / len(scores)) or not effects.any():
        return _cannot_tell(
            f"a model of {counted(len(scores), 'trial')} explains only {max(0, model.explained):.0%} of the "
            "differences between their scores. The rest is noise, or takes more trials to find"
        )
    shares = {parameters[index].label: float(effects[index] / effects.sum()) for index in np.argsort(-effects)}
    if pair := _confounded_pair(model, shares):
        return _cannot_tell(f"{pair[0]} and {pair[1]} always changed together")
    return Importance(shares, model=model)
