"""A trial's result: a score, with the whole files that earned it.

Ranking, retention, the report and the export all go by `Standings.result`. A `Repeat` holds the evaluation that gives
its result, which `move_result` changes as events arrive. Its curve is another matter, and has every score.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tuner.record.events import Evaluated
from tuner.record.trials import KeptFile, Repeat, TrialRecord


@dataclass(frozen=True, slots=True)
class Result:
    """The model that stands for a trial.

    Attributes:
        training: The trial that trained it, which may be a retraining.
        repeat: The index of its fold or seed.
        score: What this very model scored. The trial's may be a mean over several, or what a function returned.
        evaluation: The evaluation that gave the score.
        weights: Its files, if the run has them whole.
    """

    training: TrialRecord
    repeat: int
    score: float | None
    evaluation: Evaluated | None
    weights: KeptFile | None


def result_of(training: TrialRecord, repeat: int) -> Result:
    """Returns the result of one of a training's repeats."""
    own = training.repeats[repeat]
    evaluation = own.scored
    if evaluation is None or evaluation.weights is None:
        return Result(training, repeat, own.score, evaluation, None)
    if evaluation.weights_score is not None:
        reports = [report for report in own.evaluations if report.score == evaluation.weights_score]
        evaluation = replace(reports[-1], weights=evaluation.weights) if reports else evaluation
    return Result(training, repeat, evaluation.score, evaluation, own.weights)


def move_result(repeat: Repeat, evaluation: Evaluated, weights: KeptFile | None) -> KeptFile | None:
    """Makes an evaluation and its files the repeat's result, and returns the files that this displaces."""
    displaced = repeat.weights
    repeat.scored = evaluation
    if displaced and weights and displaced.saved == weights.saved:  # a returned score keeps a report's checkpoint
        return None
    repeat.weights = weights
    return displaced
