"""Which parameters matter, from a model of the score.

A parameter's importance is its total effect: the share of the model's variance that goes when the parameter is held
fixed. It is taken evenly over the ranges that were tried, so it does not depend on where the sampler spent its trials.
See Saltelli et al. 2010, "Variance based sensitivity analysis of model output", for Jansen's estimator.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np
from threadpoolctl import threadpool_limits

from tuner.record.text import counted
from tuner.views.analysis import MIN_CRASHES, MIN_TRIALS
from tuner.views.analysis.final_scores import FinalScore
from tuner.views.analysis.parameters import Parameter

if TYPE_CHECKING:
    from tuner.views.analysis.score_model import ScoreModel

MIN_EXPLAINED = 0.2  # of the variance of scores that the model was not fitted to
LUCKY_TRIALS = 5  # a model of pure noise can explain as much as this many trials' share of the variance
MAX_CORRELATION = 0.95
MIN_SHARE = 0.02  # below this, a parameter is not known to matter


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
    always_active = [(parameter.label, column) for parameter, column in columns if not np.isnan(column).any()]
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
    if len(scores) - len(survivors) >= MIN_CRASHES:
        importance = _rank(parameters, scores)
        if importance.shares:
            return importance
    return _rank(parameters, survivors)


def _rank(parameters: list[Parameter], scores: dict[int, FinalScore]) -> Importance:
    parameters = [parameter for parameter in parameters if parameter.varies_among(scores)]
    if len(scores) < MIN_TRIALS:
        return _cannot_tell(f"that takes {MIN_TRIALS} with a score, and the run has {len(scores)}")
    if not parameters:
        return _cannot_tell("they differ in no parameter of the space")
    if len({score.value for score in scores.values()}) == 1:
        return _cannot_tell("they all scored the same")

    from tuner.views.analysis.score_model import ScoreModel  # SciPy is slow to import, and small runs need none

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
